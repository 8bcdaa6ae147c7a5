"""The coordinator: election, storage and the API, around the pure `core`. Start at `daemon.py`.

It may import `bus` and `schemas`.
"""
