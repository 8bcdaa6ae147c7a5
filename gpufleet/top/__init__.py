"""`gpufleet top`. The fleet's state becomes a `board`, and that a `frame` of lines.

Only `display` does I/O. It may import `client` and `console`.
"""
