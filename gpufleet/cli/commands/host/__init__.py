"""The commands that act on this host: the local fleet, the daemons, backups and the shell.

They may import `client`, `console`, `local`, `coordinator` and `edge_agent`.
"""
