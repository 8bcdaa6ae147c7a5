"""The handlers of the API's verbs. `api/core.py` has the table that names them.

They may import all of the core.
"""
