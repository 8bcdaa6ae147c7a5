"""`gpufleet report`: the ledger asks the fleet, and accounting does the sums."""
