"""The leader's dealings with agents: their reports, their desired sets, their health and their silence.

It may import all of the core except `api`.
"""
