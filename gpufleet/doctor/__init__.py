"""What `gpufleet doctor` checks. Each check gives findings, and prints nothing.

It may import `client`, `local`, and the daemons' parts that it checks.
"""
