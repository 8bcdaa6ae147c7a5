"""Seconds since boot, which all processes of one boot count alike, through a suspend, and never jump."""

import time


def since_boot_s() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)
