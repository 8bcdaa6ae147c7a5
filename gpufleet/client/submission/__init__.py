"""Turns a request and the caller's surroundings into what is sent: environment, script and uploads.

It may import the rest of `client`.
"""
