"""Starting a task's process: its account, directory, environment, log files and command.

Where it is safe, the keeper steps into the task's cgroup and directory for one posix_spawn. Otherwise it
forks, which is slower, so that only the child drops privileges, meets a limit, or waits for a mount or
for a directory service such as LDAP.
"""

import contextlib
import fcntl
import functools
import json
import os
import pwd
import signal
import termios
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

from edge_agent.keeper import cgroups, paths
from edge_agent.keeper.protocol import Launch, Outcome
from edge_agent.state_dir import LOG_OWNER, STREAMS, log_name

STANDARD_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
NOT_EXECUTABLE = 126
NOT_FOUND = 127
_MAX_NAME_CHARS = 160


class StartFailed(Exception):
    def __init__(self, reason: str, exit_code: int | None = None) -> None:
        self.outcome = Outcome(cause="start_failed", exit_code=exit_code, reason=reason)


class Account(NamedTuple):
    name: str
    uid: int
    gid: int
    home: str


class Spawned(NamedTuple):
    pid: int
    verdict_fd: int | None = None  # if set, the command is not running yet: see `read_verdict`


def spawn(launch: Launch, scratch: str | None, way_back: list[str] | None = None) -> Spawned:
    """Raises StartFailed for what the task asked for, and OSError for the machine's own trouble.

    `way_back` lets the keeper visit the task's cgroup: it is the doors of its own.
    """
    workdir = launch["workdir"] or scratch or "/"
    with _standard_streams(launch) as streams:
        doors = launch.get("cgroup_doors", [])
        if launch["account"] is None and (way_back or not doors):
            env = _environment(launch, own_account(), workdir)
            if paths.start_is_local(launch["workdir"], launch["argv"][0], env["PATH"]):
                with cgroups.visiting(doors, way_back or []):
                    return _spawn_as_keeper(launch["argv"], env, workdir, streams)
        return _fork(launch, scratch, workdir, streams)


def failure(error: Exception, lead: str = "cannot start it") -> Outcome:
    return (error if isinstance(error, StartFailed) else StartFailed(f"{lead}: {error}")).outcome


def read_verdict(fd: int) -> Outcome | None:
    """Once `fd` is readable: why the forked child could not run the command, or None if it did."""
    with open(fd, "rb", buffering=0) as pipe:
        data = pipe.read(65536)
    outcome: Outcome | None = json.loads(data) if data else None
    return outcome


def _spawn_as_keeper(argv: list[str], env: dict[str, str], workdir: str, streams: list[int]) -> Spawned:
    _enter(workdir)  # Python's posix_spawn has no action for this
    try:
        program = _find(argv[0], env["PATH"])
        actions: list[tuple[Any, ...]] = [
            (os.POSIX_SPAWN_DUP2, fd, target) for target, fd in enumerate(streams)
        ]
        if os.isatty(streams[0]):  # a new session that opens a terminal is controlled by it
            actions.append((os.POSIX_SPAWN_OPEN, 0, os.ttyname(streams[0]), os.O_RDWR, 0))
        with _executing(program):
            pid = os.posix_spawn(
                program,
                argv,
                env,
                file_actions=actions,
                setsid=True,
                setsigmask=(),
                setsigdef=_altered_signals(),
            )
        return Spawned(pid)
    finally:
        os.chdir("/")


def _fork(launch: Launch, scratch: str | None, workdir: str, streams: list[int]) -> Spawned:
    verdict_fd, child_fd = os.pipe()
    # The child must never run our handlers.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _altered_signals())
    try:
        if pid := os.fork():
            return Spawned(pid, verdict_fd)
        _become_task(launch, scratch, workdir, streams, child_fd)
    except OSError:
        os.close(verdict_fd)
        raise
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.close(child_fd)


def _become_task(
    launch: Launch, scratch: str | None, workdir: str, streams: list[int], verdict_fd: int
) -> NoReturn:
    try:
        os.setsid()
        for target, fd in enumerate(streams):
            os.dup2(fd, target)
        if os.isatty(0):
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        # Now, not at exec: a directory that hangs must not hold the keeper's lock and socket.
        os.closerange(3, verdict_fd)
        os.closerange(verdict_fd + 1, os.sysconf("SC_OPEN_MAX"))
        cgroups.enter(launch.get("cgroup_doors", []))
        for number in _altered_signals():
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())  # before the lookups, so that a stop ends them
        account = own_account() if launch["account"] is None else _account(launch["account"])
        if account.uid != os.geteuid():
            _become(account, launch, scratch)
        argv, env = launch["argv"], _environment(launch, account, workdir)
        _enter(workdir)
        program = _find(argv[0], env["PATH"])
        with _executing(program):
            os.execve(program, argv, env)
    except Exception as error:
        outcome = failure(error, f"cannot start as {launch['account'] or own_account().name}")
        os.write(verdict_fd, json.dumps(outcome).encode())
    finally:
        os._exit(NOT_FOUND)


def _become(account: Account, launch: Launch, scratch: str | None) -> None:
    os.setgroups(os.getgrouplist(account.name, account.gid))
    # Its own, so that it can open /dev/stdout. The directory above them stays closed to it.
    for fd in (0, 1, 2) if "input_fd" in launch else (1, 2):
        os.fchown(fd, account.uid, account.gid)
    for path in filter(None, [*launch.get("handed_over", []), scratch]):
        os.chown(path, account.uid, account.gid)
    os.setgid(account.gid)
    os.setuid(account.uid)


def _environment(launch: Launch, account: Account, workdir: str) -> dict[str, str]:
    env = {"PATH": STANDARD_PATH, "HOME": account.home, "USER": account.name, "LOGNAME": account.name}
    return env | launch["env"] | {"PWD": workdir}


def _enter(workdir: str) -> None:
    try:
        os.chdir(workdir)
    except FileNotFoundError:
        raise StartFailed(
            f"the working directory {_quoted(workdir)} does not exist on this machine"
        ) from None
    except OSError as error:
        raise StartFailed(
            f"cannot enter the working directory {_quoted(workdir)}: {error.strerror}"
        ) from None


def _find(command: str, search_path: str) -> str:
    """As a shell does: the first executable file, else the first file, which then fails to run."""
    if "/" in command:
        if os.path.isdir(command):
            raise StartFailed(f"cannot run {_quoted(command)}: it is a directory", NOT_EXECUTABLE)
        return command
    fallback = None
    for directory in search_path.split(":"):
        if os.path.isfile(candidate := os.path.join(directory or ".", command)):
            if os.access(candidate, os.X_OK):
                return candidate
            fallback = fallback or candidate
    if fallback is None:
        hint = "; no shell splits a command into words" if " " in command else ""
        raise StartFailed(f"command not found: {_quoted(command)} is not on the task's PATH{hint}", NOT_FOUND)
    return fallback


@contextlib.contextmanager
def _executing(program: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        if os.path.exists(program):
            reason = f"cannot run {_quoted(program)}: the interpreter that it names does not exist"
            raise StartFailed(reason, NOT_EXECUTABLE) from None
        raise StartFailed(f"command not found: {_quoted(program)} does not exist", NOT_FOUND) from None
    except PermissionError:
        raise StartFailed(f"cannot run {_quoted(program)}: it is not executable", NOT_EXECUTABLE) from None
    except OSError as error:
        raise StartFailed(f"cannot run {_quoted(program)}: {error.strerror}", NOT_EXECUTABLE) from None


@contextlib.contextmanager
def _standard_streams(launch: Launch) -> Iterator[list[int]]:
    directory = launch["log_dir"]
    _claim_folder(directory, launch["owner"])
    fds = [os.dup(launch["input_fd"]) if "input_fd" in launch else os.open(os.devnull, os.O_RDONLY)]
    try:
        for stream in STREAMS:
            path = f"{directory}/{log_name(launch['attempt'], stream)}"
            fds.append(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600))
        yield [fds[0]] * 3 if os.isatty(fds[0]) else fds
    finally:
        for fd in fds:
            os.close(fd)


def _claim_folder(directory: str, owner: str) -> None:
    os.makedirs(directory, exist_ok=True)
    fd = os.open(f"{directory}/{LOG_OWNER}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
    try:
        os.write(fd, owner.encode())
    finally:
        os.close(fd)


def _account(name: str) -> Account:
    try:
        entry = pwd.getpwnam(name)
    except KeyError:
        reason = f"this machine has no account {_quoted(name)}; see `accounts` in its agent's settings"
        raise StartFailed(reason) from None
    return Account(entry.pw_name, entry.pw_uid, entry.pw_gid, entry.pw_dir)


@functools.cache
def own_account() -> Account:
    """Looked up once, before the keeper's loop begins."""
    uid = os.geteuid()
    try:
        return _account(pwd.getpwuid(uid).pw_name)._replace(uid=uid)
    except KeyError:  # as is common in a container
        return Account(str(uid), uid, os.getegid(), os.environ.get("HOME", "/"))


@functools.cache
def _altered_signals() -> list[int]:
    """Those that the keeper catches or ignores, which it settles before its loop begins."""
    return [int(each) for each in signal.valid_signals() if signal.getsignal(each) != signal.SIG_DFL]


def _quoted(text: str) -> str:
    """A user's text for a reason: short, and with control characters spelt out."""
    return repr(text if len(text) <= _MAX_NAME_CHARS else text[:_MAX_NAME_CHARS] + "...")
