"""What tasks make in their own directories: kept, served to `fetch`, and passed to the next attempt.

It may import `files`, `logs`, `core` and `storage`.
"""
