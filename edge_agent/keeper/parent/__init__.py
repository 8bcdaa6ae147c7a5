"""The small process that stands above each task: it starts the command, copies its output, and notes its end.

It needs neither the keeper nor the agent, so a task's output and exit code outlast both. Every start forks
it, and a fork costs more for each module that is loaded. So this folder imports only the lightest modules
of the standard library: no typing, json, re, enum or pathlib.
"""
