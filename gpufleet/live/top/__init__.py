"""`gpufleet top`. A picture becomes a `board`, and a `frame` of lines; only `display` does I/O."""
