"""`gpufleet exporter`: the fleet's metrics, and the server that Prometheus scrapes.

It may import `client` and `http_server`.
"""
