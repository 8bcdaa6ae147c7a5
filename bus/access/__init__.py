"""Who may connect to NATS, and what each identity may publish and read.

It may import the rest of `bus`, and `schemas`.
"""
