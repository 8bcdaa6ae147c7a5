"""The agent's decisions: events and the time come in, and effects go out. Start at `reconcile.py`.

It does no I/O, and imports only `schemas` and the names of files from `storage`.
"""
