"""This machine's GPUs, read through NVML or simulated: their readings, their faults, and who uses them.

It may import `keeper` and `storage`.
"""
