"""The leader's use of JetStream: the archive of ended jobs, upload buckets and log tails.

It may import `core`, `bus` and `schemas`.
"""
