"""Everything about NATS: subjects, connections, requests, streams and permissions.

It may import `schemas`.
"""
