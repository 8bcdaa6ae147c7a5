"""The agent's decisions, as pure functions: events and the time in, effects out. Start at `reconcile.py`.

It does no I/O. It imports only `schemas`, and `storage.state_dir` to compare incarnations.
"""
