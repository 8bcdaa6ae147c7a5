"""Answers usage queries from JetStream, apart from the leader's own loop.

It may import `jetstream`, `core`, `bus` and `schemas`.
"""
