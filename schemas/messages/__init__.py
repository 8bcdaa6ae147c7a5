"""What travels on the bus: requests, replies, reports and telemetry.

It may import the rest of `schemas`.
"""
