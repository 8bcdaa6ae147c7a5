"""The `gpufleet service` commands.

They may import `client` and `console`.
"""
