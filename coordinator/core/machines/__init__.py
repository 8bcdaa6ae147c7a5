"""The leader's side of each machine: its reports, its desired set, its health and its silence.

It may import all of the core except `api`.
"""
