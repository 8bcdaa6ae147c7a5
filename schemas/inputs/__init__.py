"""What people write: requests, job files and settings, and how they are read and checked.

It may import the rest of `schemas`.
"""
