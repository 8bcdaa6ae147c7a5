"""Tab completion, with click's scripts. `shells` talks to the shell, and `candidates` decides what to offer.

It may import the catalog, the parser and the client.
"""
