"""Turns the launch of a container task into a launch of podman, which the keeper runs like any command.

So podman has the task's account, cgroup and cores, and no more. It makes no cgroup of its own, and hands
the task's output pipes to the container. The task's variables reach it in a file, as they must neither
steer podman nor show in a process list.
"""

import contextlib
import os
import re
import resource
from pathlib import Path

from gpufleet.edge_agent.keeper import scratch
from gpufleet.edge_agent.keeper.parent.child import ULIMITS, capped
from gpufleet.edge_agent.keeper.parent.failure import StartFailed
from gpufleet.edge_agent.keeper.processes.trees import ProcessStat
from gpufleet.edge_agent.keeper.protocol import Container, Launch, ProcessEnd, Task
from gpufleet.edge_agent.storage.disk import remove_tree
from gpufleet.edge_agent.storage.state_dir import log_file

PODMAN = ["podman", "--cgroup-manager=cgroupfs", "--events-backend=none", "--runtime=crun"]
MAX_VARIABLE_BYTES = 65_000  # podman reads no longer line
MAX_REASON_CHARS = 280
REMOVAL_LIMIT_S = 120
REMOVAL_TRIES = 5
_TERMINAL = ["--interactive", "--tty", "--detach-keys="]
_ALWAYS = [
    "--rm",
    "--init",  # a process 1 would ignore SIGTERM
    "--cgroups=disabled",
    "--network=host",
    "--uts=host",
    "--entrypoint=",
    "--user=0:0",  # which, in rootless podman, is the account
    "--group-add=keep-groups",
    "--security-opt=no-new-privileges",
    "--security-opt=label=disable",  # or SELinux would want the user's directories relabelled
    "--no-healthcheck",
]


def task_launch(task: Task, launch: Launch) -> Launch:
    """What to spawn for a task. Raises StartFailed or OSError."""
    if (container := launch.get("container")) is None:
        return launch
    folder = _folder(task)
    options = [
        *_ALWAYS,
        *_limits(launch, container),
        *_mounts(launch["workdir"], container.get("dataset")),
        f"--name={folder.name}",
    ]
    options += [f"--env-file={folder / 'env'}", f"--pidfile={folder / 'pid'}"]
    options += [f"--device={device}" for device in container["devices"]]
    options += [*_TERMINAL, "--log-driver=none"] if launch.get("window") else ["--log-driver=passthrough"]
    _write_variables(folder, launch["env"] | container["env"])
    podman = _podman(launch, "run", *options, "--", container["image"], *launch["argv"])
    # The folder last: from then on its paths are the user's.
    podman["handed_over"] = [*launch.get("handed_over", []), str(folder / "env"), str(folder)]
    return podman


def exec_launch(task: Task, launch: Launch) -> Launch:
    """What to spawn for a command inside a task."""
    if not launch.get("container"):
        return launch
    options = ["--interactive"] if launch.get("piped") else []
    if launch.get("window"):
        options = [*_TERMINAL, f"--env=TERM={launch['env'].get('TERM', 'xterm')}"]
    return _podman(launch, "exec", *options, "--", _folder(task).name, *launch["argv"])


def sigterm_targets(task: Task, tree: list[ProcessStat]) -> list[ProcessStat]:
    """Only the container's process 1, which passes SIGTERM on. Rootless podman would answer it by leaving."""
    if not (task.launch and task.launch.get("container")) or task.outcome or not _was_created(task):
        return tree
    depth = len(_pids_of(os.getpid())) + 1
    return [process for process in tree if _pids_of(process.pid)[depth - 1 :] == [b"1"]]


def explain(task: Task, outcome: ProcessEnd) -> ProcessEnd:
    """An exit code is podman's own, not the command's, if no container came to be."""
    if not (task.launch and (container := task.launch.get("container"))) or outcome["cause"] != "exited":
        return outcome
    if _was_created(task):
        return outcome
    reason = f"cannot start the image {container['image']}: {_last_error(task.launch)}"
    return ProcessEnd(cause="start_failed", exit_code=None, reason=reason[:MAX_REASON_CHARS])


def clean_up(task: Task) -> Launch | None:
    """Once a task's processes are gone. If podman was killed, returns what removes its container."""
    if not (task.launch and task.launch.get("container")):
        return None
    folder = _folder(task)
    remove_tree(folder)
    cause = task.outcome["cause"] if task.outcome else None
    if cause == "exited" or (task.pid is None and cause != "unknown"):
        return None
    remove = ["rm", "--force", "--time=0", "--ignore", "--volumes", folder.name]
    launch = _podman(task.launch, *remove)
    # podman can refuse while the dead processes of an earlier keeper's container wait for init to reap them.
    once = f'timeout {REMOVAL_LIMIT_S} "$@" && break; sleep 1'
    quietly = f"for _ in $(seq {REMOVAL_TRIES}); do {once}; done >/dev/null 2>&1"
    launch["argv"], launch["cgroup_doors"] = ["sh", "-c", quietly, "sh", *launch["argv"]], []
    launch["notice"], launch["handed_over"] = None, []
    return launch


def _podman(launch: Launch, *arguments: str) -> Launch:
    podman = launch.copy()
    podman["argv"], podman["workdir"] = [*PODMAN, *arguments], "/"
    # If it found the account's own systemd, podman would have that take it out of the attempt's cgroup.
    podman["env"] = {"DBUS_SESSION_BUS_ADDRESS": "disabled:"}
    # The caller's are for the container. Its script's path means nothing outside of that.
    podman["umask"], podman["ulimits"], podman["script"] = None, {}, None
    return podman


def _folder(task: Task) -> Path:
    """Its name is also the container's. The mark is random, so nobody can be there first."""
    return Path(scratch.parent(), f"gpufleet-{task.key}-{task.mark:x}")


def _was_created(task: Task) -> bool:
    return os.path.lexists(_folder(task) / "pid")


def _pids_of(pid: int) -> list[bytes]:
    """One for each pid namespace that it is in, outermost first."""
    with contextlib.suppress(OSError):
        if found := re.search(rb"^NSpid:(.*)", Path(f"/proc/{pid}/status").read_bytes(), re.MULTILINE):
            return found[1].split()
    return []


def _write_variables(folder: Path, env: dict[str, str]) -> None:
    lines = {name: os.fsencode(f"{name}={value}") for name, value in env.items()}
    for name, line in lines.items():
        if re.search(r"^#|\s", name) or re.search(rb"[\r\n]", line) or len(line) > MAX_VARIABLE_BYTES:
            raise StartFailed(
                f"a container cannot be given the variable {name[:80]!r}: "
                f"it needs a plain name, and a value of one line within {MAX_VARIABLE_BYTES} bytes"
            )
    folder.mkdir(0o700)
    (folder / "env").write_bytes(b"".join(line + b"\n" for line in lines.values()))


def _limits(launch: Launch, container: Container) -> list[str]:
    """Those of any other task. podman's defaults may be more than it is allowed to set."""
    most = int(Path("/proc/sys/kernel/pid_max").read_text())  # podman lowers its own limit to this
    processes = resource.getrlimit(resource.RLIMIT_NPROC)[1]
    processes = most if processes == resource.RLIM_INFINITY else min(processes, most)
    wanted = {"nofile": resource.RLIM_INFINITY} | launch.get("ulimits", {})
    umask = launch.get("umask")
    return [
        *(
            "--ulimit={}={}:{}".format(name, *capped(name, wanted[name]))
            for name in ULIMITS
            if name in wanted
        ),
        *([] if umask is None else [f"--umask={umask:04o}"]),
        f"--oom-score-adj={launch['oom_score_adj']}",
        f"--ulimit=nproc={processes}:{processes}",
        f"--shm-size={container['shared_memory_bytes']}b",  # only what is used counts, against its limit
    ]


def _mounts(workdir: str | None, dataset: str | None) -> list[str]:
    """Each directory has the same path inside."""
    options = [f"--workdir={workdir}"] if workdir else []
    for path, mode in [(workdir, "rw"), (dataset, "ro")]:
        if path and (":" in path or not path.startswith("/") or not path.strip("/")):
            raise StartFailed(
                f"a container cannot be given {path[:160]!r}: name a directory below /, with no colon"
            )
        if path:
            options.append(f"--volume={path}:{path}:{mode}")
    return options


def _last_error(launch: Launch) -> str:
    with (
        contextlib.suppress(OSError),
        log_file(Path(launch["log_dir"]), launch["attempt"], "stderr").open("rb") as log,
    ):
        log.seek(max(log.seek(0, os.SEEK_END) - 4096, 0))
        if said := log.read(4096).decode(errors="replace").rpartition("Error: ")[2].strip():
            return "".join(char if char.isprintable() else " " for char in said)
    return "podman ended first; see the logs"
