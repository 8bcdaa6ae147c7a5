"""Sizes the fleet's streams so that they keep history for the promised time, and warns where they cannot.

`needs.py`, `sizes.py` and `warnings.py` decide, with no I/O. `sizer.py` is the shell around them.
`allowance.py` decides how much of a stream one machine may take, and `relay.py` is its shell.
"""
