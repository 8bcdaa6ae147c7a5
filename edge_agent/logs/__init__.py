"""Tasks' output on disk: reading it, capping it, copying its end to JetStream, and removing it.

It may import `core` and `storage`. The keeper loads `cap.py`, which may use only the standard library.
"""
