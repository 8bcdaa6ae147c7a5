"""What every client must know of the API. It imports nothing, as the schemas are slow to load."""

MAX_REQUEST_BYTES = 256 * 1024
ENDED = frozenset({"succeeded", "failed", "stopped", "skipped"})  # the final states of a job
