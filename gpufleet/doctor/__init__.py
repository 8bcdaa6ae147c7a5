"""What `gpufleet doctor` checks. Each check gives findings, and prints nothing.

It may import `client`, `console`, `local`, and the daemons' parts that it checks.
"""
