"""Default limits on memory and processes, so that one task cannot starve the others or the daemons."""

import functools
import os

from gpufleet.edge_agent.keeper.isolation import cgroups

MAX_RESERVE_BYTES = 2 * 2**30
MIN_FORKS = 8192
FORKS_PER_CORE = 512  # libraries start a thread for each core, in each data loader of each rank


def memory_ceiling(total_bytes: int) -> int:
    return total_bytes - min(total_bytes // 8, MAX_RESERVE_BYTES)


def fork_ceiling(total: int, cores: int) -> int:
    return min(max(FORKS_PER_CORE * cores, MIN_FORKS), total // 2)


@functools.cache
def default_memory(parent: str) -> int:
    """The memory limit of a task that asked for none. `parent` is the cgroup directory above the task's."""
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return memory_ceiling(
        min([installed, *cgroups.limits_above(parent, "memory.max", "memory.limit_in_bytes")])
    )


@functools.cache
def default_forks(parent: str) -> int:
    kernels = [cgroups.read(f"/proc/sys/kernel/{name}") for name in ("pid_max", "threads-max")]
    totals = [*map(int, filter(None, kernels)), *cgroups.limits_above(parent, "pids.max")]
    return fork_ceiling(min(totals, default=2**22), os.cpu_count() or 1)
