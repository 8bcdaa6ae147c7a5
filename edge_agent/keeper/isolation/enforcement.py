"""What a keeper can enforce, found by trying it on a child, and the cgroup that each attempt then gets."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from gpufleet.edge_agent.keeper.isolation import ceilings, cgroups, hierarchy
from gpufleet.edge_agent.keeper.isolation.cgroups import UNIFIED, Group
from gpufleet.edge_agent.keeper.isolation.hierarchy import CgroupParent
from gpufleet.edge_agent.keeper.processes import trees
from gpufleet.edge_agent.keeper.protocol import ProcessEnd, Task, TaskLimits
from gpufleet.schemas.units import MIB, format_size

SUPPORT_FILE = "isolation.json"
FEATURES = ("memory", "cpu", "cores", "devices", "processes", "forks")
WITHOUT_CGROUPS = "subreaper"
_CONTROLLERS = {"memory": "memory", "cpu": "cpu", "cores": "cpuset", "devices": "devices", "forks": "pids"}
_TRIAL_DEVICE = "/dev/full"
_TRIAL_BYTES = MIB
_OWN_UNIT = "run `gpufleet keeper` as root, in a systemd unit of its own with Delegate=yes"


class IsolationSupport(NamedTuple):
    """Has the fields of `schemas.messages.link.Isolation`, which the keeper is too small to import."""

    mechanism: str
    enforced: tuple[str, ...]
    lacking: str | None


class Confinement:
    """Makes attempts' cgroups, with the controllers that passed the probe."""

    def __init__(self, base: CgroupParent) -> None:
        faults = _try_all(base)
        self.support = _support(base, faults)
        failed = {_CONTROLLERS.get(feature) for feature in faults}
        usable = {} if "processes" in faults else base.parent
        self._parent = {name: path for name, path in usable.items() if name not in failed and _is_ours(path)}
        hierarchy.sweep(self._parent)

    def plan(self, task: Task) -> Group:
        """Even without a cap, `cpu` keeps a task of many processes from starving the others."""
        if task.limits is None:
            return {}
        denies = bool(task.limits["denied_minors"])
        return {name: path for name, path in self._group(task).items() if denies or name != "devices"}

    def find(self, task: Task) -> Group:
        """The cgroup of a task whose record was lost."""
        return {name: path for name, path in self._group(task).items() if os.path.isdir(path)}

    def _group(self, task: Task) -> Group:
        return hierarchy.child(self._parent, f"{task.key}-{task.mark:x}")


@contextlib.contextmanager
def confinement(state_dir: Path) -> Iterator[Confinement]:
    """Also leaves the finding where the agent reads it."""
    with hierarchy.prepared_parent() as base:
        found = Confinement(base)
        with contextlib.suppress(OSError):  # a full disk must not stop the keeper
            (state_dir / SUPPORT_FILE).write_text(json.dumps(found.support._asdict()))
        yield found


def probe() -> IsolationSupport:
    """What a keeper would enforce if it ran as this process does. See also `recorded`."""
    with hierarchy.prepared_parent() as base:
        return _support(base, _try_all(base))


def recorded(state_dir: Path) -> IsolationSupport | None:
    """What the latest keeper of that directory found, in its own unit and with its own privileges."""
    try:
        fields = json.loads((state_dir / SUPPORT_FILE).read_bytes())
        return IsolationSupport(fields["mechanism"], tuple(fields["enforced"]), fields["lacking"])
    except (OSError, ValueError, KeyError):
        return None


def build(group: Group, limits: TaskLimits, cores: set[int]) -> None:
    cgroups.make(group)
    restrict(group, limits, cores)
    if "devices" in group and limits["denied_minors"]:
        cgroups.deny_devices(group, cgroups.NVIDIA_MAJOR, limits["denied_minors"])


def restrict(group: Group, limits: TaskLimits | None, cores: set[int]) -> None:
    """May be repeated, as it must be on v2 if the controllers were taken away between two keepers."""
    if "cpuset" in group:
        cgroups.limit_cores(group, cores)
    if "memory" in group and limits:
        cgroups.limit_memory(
            group, limits["memory"] or ceilings.default_memory(os.path.dirname(group["memory"]))
        )
    if "pids" in group:
        cgroups.limit_forks(group, ceilings.default_forks(os.path.dirname(group["pids"])))
    if "cpu" in group and limits and limits["cpus"]:
        cgroups.limit_cpu(group, limits["cpus"])


def out_of_memory(failure: ProcessEnd, limit: int, peak: int | None) -> ProcessEnd:
    """The end of an attempt that failed after the kernel had killed one of its processes."""
    at_peak = "" if peak is None else f", with a peak of {format_size(peak)}"
    if limit and (peak is None or peak >= 0.9 * limit):
        reason = f"out of memory: it reached its limit of {format_size(limit)}{at_peak}"
    else:
        own = f"it was under its limit of {format_size(limit)}" if limit else "it had no limit"
        reason = f"out of memory: the machine ran short; {own}{at_peak}"
    if failure["cause"] == "unknown":  # it may have gone on, and succeeded
        return ProcessEnd(
            cause="unknown", exit_code=None, reason=f"{failure['reason']}; earlier it was {reason}"
        )
    if failure["reason"] != "killed by SIGKILL":
        reason += f"; one of its processes was killed, and the main one then ended ({failure['reason']})"
    return ProcessEnd(cause="out_of_memory", exit_code=failure["exit_code"], reason=reason)


def with_refused_forks(outcome: ProcessEnd, group: Group) -> ProcessEnd:
    """Adds a likely cause to the reason of a failure."""
    if outcome["exit_code"] == 0 or (limit := cgroups.fork_limit_hit(group)) is None:
        return outcome
    reason = f"{outcome['reason']}; it had reached its limit of {limit} processes and threads"
    return ProcessEnd(cause=outcome["cause"], exit_code=outcome["exit_code"], reason=reason)


def _is_ours(directory: str) -> bool:
    return os.access(directory, os.W_OK)


def _support(base: CgroupParent, faults: dict[str, str]) -> IsolationSupport:
    enforced = tuple(feature for feature in FEATURES if feature not in faults)
    mechanism = "cgroup v2" if UNIFIED in base.parent else "cgroup v1"
    by_cause: dict[str, list[str]] = {}
    for feature in FEATURES:
        if feature in faults:
            by_cause.setdefault(faults[feature], []).append(feature)
    parts = [f"{', '.join(features)}: {cause}" for cause, features in by_cause.items()]
    lacking = "; ".join([*parts, _OWN_UNIT]) if parts else None
    return IsolationSupport(mechanism if enforced else WITHOUT_CGROUPS, enforced, lacking)


def _try_all(base: CgroupParent) -> dict[str, str]:
    """Why not, for each feature that does not work."""
    parent = {name: path for name, path in base.parent.items() if _is_ours(path)}
    if not parent:
        cause = "the keeper may not write to its cgroup" if base.parent else "no cgroups are mounted"
        return dict.fromkeys(FEATURES, cause)
    if fault := _try(parent, _joins):
        return dict.fromkeys(FEATURES, fault)
    faults = {}
    for feature, controller in _CONTROLLERS.items():
        if controller not in parent:
            shared = "other processes share the keeper's cgroup"
            faults[feature] = shared if base.shared else "the keeper's cgroup has no such controller"
        elif fault := _try({n: parent[n] for n in (controller, UNIFIED) if n in parent}, _TRIALS[feature]):
            faults[feature] = fault
    return faults


def _try(parent: Group, trial: Callable[[Group], bool]) -> str | None:
    """Runs a trial in a child, with a cgroup of its own. Returns why it failed."""
    group = hierarchy.child(parent, f"probe.0-{trees.new_mark():x}")
    reader, writer = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            cgroups.make(group)
            cgroups.enter(cgroups.join_files(group))
            os.write(writer, b"ok" if trial(group) else b"the limit is accepted, and has no effect")
        except OSError as error:
            os.write(writer, f"the kernel refuses it ({error.strerror})".encode())
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        verdict = pipe.read().decode()
    os.waitpid(pid, 0)
    cgroups.remove(group)
    return None if verdict == "ok" else verdict or "the probe was killed"


def _joins(group: Group) -> bool:
    return all(str(os.getpid()) in cgroups.read(door).split() for door in cgroups.join_files(group))


def _counts_memory(group: Group) -> bool:
    """What is counted is limited. Passing the limit would put an alarm in the kernel's log at each start."""
    cgroups.limit_memory(group, 64 * _TRIAL_BYTES)
    held = b"x" * (2 * _TRIAL_BYTES)
    return (cgroups.memory_bytes(group) or 0) >= len(held) // 2


def _caps_cpu(group: Group) -> bool:
    cgroups.limit_cpu(group, 1)
    return "nr_throttled" in cgroups.read(f"{group['cpu']}/cpu.stat")


def _counts_forks(group: Group) -> bool:
    cgroups.limit_forks(group, 2)
    return cgroups.read(f"{group['pids']}/pids.current").strip() == "1"


def _holds_cores(group: Group) -> bool:
    cores = os.sched_getaffinity(0)
    cgroups.limit_cores(group, [min(cores)])
    os.sched_setaffinity(0, cores)
    return os.sched_getaffinity(0) == {min(cores)}


def _denies_devices(group: Group) -> bool:
    device = os.stat(_TRIAL_DEVICE).st_rdev
    cgroups.deny_devices(group, os.major(device), [os.minor(device)])
    try:
        os.close(os.open(_TRIAL_DEVICE, os.O_RDONLY))
    except PermissionError:
        return True
    return False


_TRIALS = {
    "memory": _counts_memory,
    "cpu": _caps_cpu,
    "cores": _holds_cores,
    "devices": _denies_devices,
    "forks": _counts_forks,
}
