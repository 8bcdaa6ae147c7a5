"""The agent on each machine: it runs what the leader assigns, and reports back. Start at `agent.py`.

It may import `bus` and `schemas`, and never talks to etcd.
"""
