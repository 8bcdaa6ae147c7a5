"""`gpufleet report`: `ledger` asks the fleet, and `sums` does the arithmetic.

It may import `client`.
"""
