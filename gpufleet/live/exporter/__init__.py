"""`gpufleet exporter`: the metrics of a picture, and the server that Prometheus scrapes."""
