"""Moving files over NATS: uploads into buckets, and results out of agents.

It may import the rest of `bus`, and `schemas`.
"""
