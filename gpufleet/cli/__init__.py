"""The command line. `catalog.py` lists the commands, and `app.py` runs one.

It may import everything, and nothing imports it.
"""
