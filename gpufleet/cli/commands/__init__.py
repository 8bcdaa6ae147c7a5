"""One function for each command, in a file for each group of commands.

A command reads its flags, calls `client`, and prints with `console`.
"""
