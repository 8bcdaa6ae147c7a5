"""This machine's GPUs, read through NVML or simulated, and their faults.

It may import `keeper` and `storage`.
"""
