"""Tasks' output on disk: reading it, capping it, copying its end to JetStream, and removing it.

It may import `core` and `storage`.
"""
