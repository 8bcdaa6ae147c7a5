"""The plugin behind `submitit.AutoExecutor(cluster="gpufleet")`.

`executor` submits a job whose command is `node`, which starts one `task` for each local rank.
Every program that uses submitit loads `executor` and `environment`, so they import the client only when used.
"""
