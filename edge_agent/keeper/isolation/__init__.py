"""The limits that a task is held to: cgroups, devices and cores.

It may import `processes` and the keeper's `protocol`.
"""
