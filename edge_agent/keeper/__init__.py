"""The keeper: a process apart from the agent that starts, stops and records tasks. Start at `main.py`.

To stay small it imports only the standard library, `storage`, `boot_clock`, `logs.cap`, `atomic_file` and
`schemas.units`.
"""
