"""Turns records into the documents that users see.

It may import all of the core except `machines` and `api`.
"""
