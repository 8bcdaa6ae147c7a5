"""Every decision that the leader makes, with no I/O, clock or randomness. Start at `api/core.py`.

Each folder imports only those after it: api, machines, views, services, scheduling, jobs, model, placement.
"""
