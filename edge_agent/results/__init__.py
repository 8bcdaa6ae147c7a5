"""The files that tasks write to their own directories: kept, served to `fetch`, passed to the next attempt.

It may import `files`, `logs`, `core` and `storage`.
"""
