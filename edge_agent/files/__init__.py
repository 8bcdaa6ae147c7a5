"""Uploads and datasets on a machine: downloading, unpacking and caching them.

It may import `storage`.
"""
