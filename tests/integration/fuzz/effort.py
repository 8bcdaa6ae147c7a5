"""How many examples a property gets: the same few in `./run test`, and many new ones in `./run fuzz`."""

import functools
import os
from collections import Counter

from hypothesis import HealthCheck, given, settings

TIMES = int(os.environ.get("FUZZ_TIMES", 0))
tried = Counter()


def for_all(examples, **strategies):
    def decorate(test):
        @functools.wraps(test)
        def counted(*args, **kwargs):
            tried[test.__module__.rpartition("test_")[2]] += 1
            test(*args, **kwargs)

        return settings(
            max_examples=examples * (TIMES or 1),
            derandomize=not TIMES,
            database=None,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        )(given(**strategies)(counted))

    return decorate
