"""Tasks' output on disk: reading it, capping it, copying its end to JetStream, and removing it.

It may import `core` and `storage`. The keeper loads `cap.py`, so that file must import nothing heavy.
"""
