"""Other schedulers, to measure beside gpufleet. Each module has `install()`, which does its work once."""
