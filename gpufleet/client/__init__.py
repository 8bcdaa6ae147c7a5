"""The one way to talk to a fleet. The command line and every view use it.

It may import `bus` and `schemas`.
"""
