"""The local fleet of `gpufleet up`: real servers and daemons on one machine, kept in one directory.

It may import `bus`, `schemas`, `console` and the daemons.
"""
