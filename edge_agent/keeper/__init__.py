"""The keeper: it starts, stops and records all tasks. It imports only the standard library, to stay small."""
