"""Every message, stored record and file format, each defined once. `json/` is generated from them.

It imports nothing else of gpufleet.
"""
