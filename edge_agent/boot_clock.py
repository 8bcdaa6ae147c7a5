"""Seconds since boot: the same in every process, never set back or forward, and counting through suspend."""

import time


def since_boot_s() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)
