"""The limits that a task is held to: cgroups, devices and cores.

It may import `storage`, and the keeper's `processes` and `protocol`.
"""
