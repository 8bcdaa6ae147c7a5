"""Reading from and writing to a terminal: tables, sentences about jobs, progress and exit statuses.

It may import `client` and `schemas`.
"""
