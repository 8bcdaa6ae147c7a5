"""Removes the names that a root agent publishes for users' own uids."""

import contextlib

from gpufleet.edge_agent.host.accounts import USERDB


@contextlib.contextmanager
def fleet_accounts(*users):
    """Names are the whole host's, so a test that looks one up needs users that no other test has."""
    try:
        yield
    finally:
        names = {f"fleet-{user}" for user in users or ["admin"]}
        for path in [path for path in USERDB.glob("*") if path.resolve().stem in names]:
            path.unlink(missing_ok=True)
