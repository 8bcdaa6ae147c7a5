"""gpufleet runs tasks and services on a fleet of GPU machines.

`bus`, `schemas`, `coordinator` and `edge_agent` are links to the folders at the top of the repository.
"""
