"""Shell completion. A shell's script passes the line to `gpufleet __complete`, which is `answering`."""
