"""What the agent knows, the effects that its decisions have, and the form in which it is saved."""

from collections.abc import Mapping

import msgspec
from msgspec import Struct, field

from gpufleet.schemas.messages.link import (
    Assignment,
    Ending,
    Gpu,
    GpuFault,
    Refusal,
    Spec,
    Stamp,
    attempt_key,
)

MEMBERSHIP = "membership"
ATTEMPT = "attempt/"
SPEC = "spec/"


class Membership(Struct, kw_only=True):
    """Whose orders the agent follows, and how far it has followed them."""

    incarnation: str = ""
    fleet: str = ""
    stamp: Stamp = Stamp()
    admins: tuple[str, ...] = ()
    # The fleet that it last left, so that a late set of that fleet is still known to be old.
    former_fleet: str = ""
    former_stamp: Stamp = Stamp()
    unaccepted_copy: bool = False  # the state directory is a copy, and no leader has sent it a set
    address: str = ""  # the machine's, as last known: readiness checks need it with no uplink too


class Staged(Struct, frozen=True):
    """Where an attempt's files lie."""

    workdir: str | None = None
    dataset: str | None = None
    is_new: bool = False  # the working directory is empty, and is not yet the account's
    notice: str | None = None  # for its user, such as why it starts without the last attempt's files


class _Named:
    """The names that follow from an assignment and the count of its restarts."""

    __slots__ = ()
    assignment: Assignment
    restarts: int

    @property
    def instance(self) -> str:
        return f"{self.assignment.job}-{self.assignment.index}"

    @property
    def number(self) -> int:
        return self.assignment.attempt + self.restarts

    @property
    def run_key(self) -> str:
        """The keeper's key for the attempt that runs, or is next."""
        return attempt_key(self.assignment.job, self.assignment.index, self.number)


class Attempt(Struct, _Named, kw_only=True, omit_defaults=True):
    """An entry of the desired set, and what has come of it. A service's describes its latest attempt."""

    assignment: Assignment
    user: str = ""  # empty until its spec is here
    grace_s: float = 0.0
    inherited_from: str = ""  # the incarnation that started it, if that is not ours
    listed: bool = True  # in the latest set
    stopping: bool = False
    launched: bool = False  # the intent: the keeper may have started it
    # What it was launched with, for a keeper that has to find it again.
    gpus: tuple[Gpu, ...] = ()
    interface: str = ""
    files: Staged | None = None
    mark: int | None = None  # the keeper has a record of it, with this mark
    pid: int | None = None
    started_at: float | None = None
    ending: Ending | None = None
    unready: str | None = None  # why it waits, or fails its check
    holdup: str | None = None  # what the keeper says keeps it from starting, or from ending
    # The rest is for services.
    service: bool = False
    restarts: int = 0
    last_ending: Ending | None = None
    backoff_s: float = 0.0  # the latest
    resting: bool = False  # that backoff has yet to pass
    since_s: float | None = None  # when, since boot, it began to rest or to run
    exited: bool = False  # its main process is gone, though others may remain
    ready: bool = False
    misses: int = 0  # checks that failed in a row
    loaded: bool = False  # it has been ready, or has had its time: the next sharer may start

    @property
    def serving(self) -> bool:
        return self.live and self.started_at is not None and not (self.exited or self.stopping)

    @property
    def live(self) -> bool:
        return self.launched and self.ending is None


class Note(Struct, _Named, frozen=True, kw_only=True):
    """Left with the keeper at each start: enough to take the attempt back if our own journal is damaged."""

    incarnation: str
    fleet: str
    stamp: Stamp
    assignment: Assignment
    user: str
    grace_s: float
    service: bool = False
    restarts: int = 0


class Sighting(Struct, frozen=True, kw_only=True):
    """What the keeper says of an attempt."""

    key: str
    note: Note
    mark: int
    pid: int | None = None
    started_at: float | None = None
    exited: bool = False  # its main process is gone
    holdup: str | None = None
    ending: Ending | None = None


class Start(Struct, frozen=True):
    note: Note
    spec: Spec
    gpus: tuple[Gpu, ...]
    interface: str
    files: Staged = Staged()


class Find(Struct, frozen=True):
    note: Note
    mark: int
    start: Start | None  # as it was given; None if its spec is lost


class Stop(Struct, frozen=True):
    key: str


class Forget(Struct, frozen=True):
    key: str
    ran: bool = True  # if not, the key may be started again


Order = Start | Find | Stop | Forget


class Effects(Struct):
    """The caller saves first, then gives the keeper what `after_saving` returns, then reports."""

    unsaved: set[str] = field(default_factory=set)  # see `records`
    sync: bool = False  # what is saved must outlast a power cut
    orders: list[Order] = field(default_factory=list)
    report: bool = False


class AgentState(Struct, kw_only=True):
    membership: Membership = field(default_factory=Membership)
    attempts: dict[str, Attempt] = field(default_factory=dict)
    specs: dict[str, Spec] = field(default_factory=dict)
    # The rest is not saved.
    keeper_up: bool = False
    gpus: tuple[Gpu, ...] | None = None  # None until the first look
    gpu_problem: str | None = None
    gpu_faults: tuple[GpuFault, ...] = ()
    interface: str | None = None  # None until the machine's address is known; empty if none holds it
    leader_inventory: str = ""  # the digest that the leader last gave back
    refusal: Refusal | None = None
    unreadable: tuple[str, ...] = ()  # the keys of entries that could not be decoded
    unreadable_specs: set[str] = field(default_factory=set)
    staged: dict[str, Staged] = field(default_factory=dict)  # by run key, until the start
    fetching: dict[str, str] = field(default_factory=dict)  # by run key: how far its files are
    datasets: tuple[str, ...] = ()  # those in the cache
    results_dir: str = ""  # see `places`
    disk_problem: str | None = None  # why the machine should get no new work
    behind: bool = False  # the last save failed; this and the next four are kept by `after_saving`
    saved_stamp: Stamp = Stamp()
    postponed: list[Forget] = field(default_factory=list)
    newcomers: set[str] = field(default_factory=set)  # attempts of which nothing is saved
    revivable: set[str] = field(default_factory=set)  # ended, but what is saved would start them again
    effects: Effects = field(default_factory=Effects)


def save(state: AgentState, attempt: Attempt) -> None:
    state.effects.unsaved.add(ATTEMPT + attempt.assignment.key)


def take_effects(state: AgentState) -> Effects:
    effects, state.effects = state.effects, Effects()
    effects.sync |= state.behind  # a save that failed may have needed it
    return effects


def after_saving(state: AgentState, orders: list[Order], *, saved: bool) -> list[Order]:
    """The orders to give. While we cannot save, only the keeper's records guard against a second run."""
    state.behind = not saved
    if saved:
        state.saved_stamp = state.membership.stamp
        state.newcomers.clear()
        state.revivable.clear()
        postponed, state.postponed = state.postponed, []
        return [*postponed, *orders]
    state.postponed += [order for order in orders if isinstance(order, Forget) and order.ran]
    return [order for order in orders if not (isinstance(order, Forget) and order.ran)]


def records(state: AgentState, names: set[str]) -> dict[str, bytes | None]:
    """The named records as they now are, to be saved as one batch. None is one that is gone."""

    def find(name: str) -> Struct | None:
        if name.startswith(ATTEMPT):
            return state.attempts.get(name.removeprefix(ATTEMPT))
        if name.startswith(SPEC):
            return state.specs.get(name.removeprefix(SPEC))
        return state.membership

    return {name: msgspec.json.encode(record) if (record := find(name)) else None for name in sorted(names)}


def load(saved: Mapping[str, bytes]) -> AgentState:
    state = AgentState()
    for name, record in saved.items():
        if name.startswith(ATTEMPT):
            state.attempts[name.removeprefix(ATTEMPT)] = msgspec.json.decode(record, type=Attempt)
        elif name.startswith(SPEC):
            state.specs[name.removeprefix(SPEC)] = msgspec.json.decode(record, type=Spec)
        elif name == MEMBERSHIP:
            state.membership = msgspec.json.decode(record, type=Membership)
    state.saved_stamp = state.membership.stamp
    return state
