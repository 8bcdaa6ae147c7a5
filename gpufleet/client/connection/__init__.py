"""Finds the fleet to connect to, and keeps a connection's subscriptions and its thread.

It may import `bus` and `schemas`.
"""
