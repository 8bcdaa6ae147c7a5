"""What the agent and the keeper tell each other: one JSON document a line, on a Unix socket.

The agent sends `TaskOrder`s, and each may be repeated. The keeper sends lists of `Task`s: first all that
it knows, then those that changed. Both ignore unknown keys, so an agent can be upgraded under a keeper.

A second socket takes one `ExecOrder` a connection, and answers with an `Exec` or `{"refused": [code, why]}`.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NotRequired, TypedDict

from gpufleet.edge_agent.storage.state_dir import keeper_address

MAX_LINE_BYTES = 64 * 2**20
EXEC_JOURNAL = "exec.journal"


class Container(TypedDict):
    image: str
    devices: list[str]  # by their CDI names
    env: dict[str, str]  # wins over the task's
    shared_memory_bytes: int
    dataset: NotRequired[str | None]  # where the agent has staged it


class SentScript(TypedDict):
    """See `schemas.messages.link.SentScript`."""

    argument: int
    sha256: str
    content: str | None  # base64


class Launch(TypedDict):
    argv: list[str]
    env: dict[str, str]
    workdir: str | None  # default: a scratch directory
    account: str | None  # default: the keeper's own
    log_dir: str
    attempt: int
    owner: str  # who may read the logs
    notice: NotRequired[str | None]  # a line of ours that opens its standard error
    port: NotRequired[int | None]  # must be free
    fixed_port: NotRequired[bool]  # another port would not do
    container: NotRequired[Container | None]
    window: NotRequired[list[int] | None]  # gives it a terminal with these rows and columns
    piped: NotRequired[bool]  # gives it a pipe as its standard input
    umask: NotRequired[int | None]
    ulimits: NotRequired[dict[str, int]]  # soft ones; -1 is unlimited
    script: NotRequired[SentScript | None]
    # Paths that were made for it, and that become the account's, in order.
    handed_over: NotRequired[list[str]]
    # The keeper adds the rest.
    input_fd: NotRequired[int]  # the command's end of the terminal or the pipe
    cgroup_doors: NotRequired[list[str]]  # see `cgroups.doors`
    temporary: NotRequired[str]  # a private folder, for when its TMPDIR or its script's folder is no use
    oom_score_adj: NotRequired[int]


class UnixAccount(TypedDict):
    name: str
    uid: int
    gid: int
    home: str


class ParentOrder(Launch):
    """What the keeper gives a task's parent."""

    mark: int
    marks: list[tuple[int, str, int]]  # a resource limit, its flag in `ulimit`, and its value: see `trees`
    cores: list[int]
    own_account: UnixAccount  # the keeper's


class TaskLimits(TypedDict):
    memory: int  # 0 for none
    cpus: float | None
    denied_minors: list[int]  # of GPUs' device nodes


class TaskOrder(TypedDict):
    # `find` is for a task that once started and that the keeper has no record of.
    op: Literal["start", "stop", "forget", "find"]
    key: str
    grace_s: NotRequired[float]
    note: NotRequired[str]
    mark: NotRequired[int]
    incarnation: NotRequired[str]  # whose task is to be found; default: the keeper's own
    time_limit_s: NotRequired[float | None]
    cores: NotRequired[list[int]]
    whole_cores: NotRequired[list[int]]
    launch: NotRequired[Launch]  # with `find`: how it was started, if the agent still knows
    limits: NotRequired[TaskLimits | None]  # without them it gets no cgroup


class ProcessEnd(TypedDict):
    cause: Literal[
        "exited",
        "signalled",
        "interrupted",
        "time_limit",
        "out_of_memory",
        "start_failed",
        "refused",
        "unknown",
    ]
    exit_code: int | None
    reason: str


@dataclass(kw_only=True)
class Task:
    """The keeper's record of one attempt. It is on disk before the attempt's process exists."""

    key: str
    incarnation: str  # whose it is: a keeper of another only watches it, until it is told to stop it
    note: str  # the agent's, kept so that it can rebuild a record that it lost
    mark: int  # see `trees`
    grace_s: float
    cores: list[int] = field(default_factory=list)  # the real ones that it is pinned to, if any
    whole_cores: list[int] = field(default_factory=list)  # those of them that unpinned tasks stay off
    time_limit_s: float | None = None
    began_s: float = 0.0  # since boot, as is the next
    timed_out_s: float | None = None  # when it was told to stop for its time limit
    scratch: str | None = None
    temporary: str | None = None
    limits: TaskLimits | None = None
    cgroup: dict[str, str] = field(default_factory=dict)  # see `cgroups`; empty if it has none
    holdup: str | None = None  # what keeps it from starting, or from ending
    launch: Launch | None = None  # while it lives, for commands inside it; the agent is not sent this
    pid: int | None = None
    start_ticks: int = 0  # with the pid, names the main process for as long as the machine is up
    parent_pid: int | None = None  # while its parent is there: see `parent/`
    parent_cpu_before_s: float = 0.0  # used by the tasks that its parent had before it
    started_at: float | None = None
    reaped_cpu_s: float = 0.0  # used by the commands inside it that have ended
    outcome: ProcessEnd | None = None  # of the main process
    ended_at: float | None = None  # when the last process was gone


class ExecOrder(TypedDict):
    op: Literal["start", "look", "stop"]
    key: str
    user: str
    admin: NotRequired[bool]
    log_dir: NotRequired[str]  # names the instance, whichever of its attempts runs
    argv: NotRequired[list[str]]
    time_limit_s: NotRequired[float]
    discard: NotRequired[bool]
    window: NotRequired[list[int]]
    term: NotRequired[str]
    piped: NotRequired[bool]


class TerminalOrder(TypedDict):
    """Comes on the socket for `ExecOrder`s, and is answered as the agent's verb is."""

    op: Literal["read", "write", "hang_up"]
    log_dir: str
    attempt: int
    user: str
    admin: bool
    wait_s: float
    offset: NotRequired[int]
    data: NotRequired[str]  # base64
    last: NotRequired[bool]
    window: NotRequired[list[int]]
    patience_s: NotRequired[float]


class ExecRefused(Exception):
    """Its arguments are an error code and a reason."""


@dataclass(kw_only=True)
class Exec:
    """The keeper's record of a command inside an attempt. It is on disk before the command's process."""

    key: str
    user: str
    incarnation: str
    inside: str = ""  # the attempt's key
    mark: int = 0
    began_s: float = 0.0
    time_limit_s: float = 0.0
    pid: int | None = None
    start_ticks: int = 0
    has_output: bool = False
    has_input: bool = False  # a terminal or a pipe, which ends with this keeper
    discard: bool = False  # the output, once it has ended
    stopped_as: ProcessEnd | None = None
    outcome: ProcessEnd | None = None
    ended_at: float | None = None


def exec_dir(state_dir: Path, key: str) -> Path:
    """Holds a command's output, as the logs of an attempt 0."""
    return state_dir / "exec" / key


@contextlib.contextmanager
def exec_address(state_dir: Path) -> Iterator[str]:
    with keeper_address(state_dir) as address:
        yield str(Path(address).with_name("exec.sock"))
