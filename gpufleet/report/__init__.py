"""`gpufleet report`: `reading` takes each attempt once from the fleet's ledger, and `sums` adds them up.

It may import `client`.
"""
