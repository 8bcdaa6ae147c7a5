"""What this machine has and can do: CPUs, memory, an address, containers and isolation.

It may import `keeper` and `core`.
"""
