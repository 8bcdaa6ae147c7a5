"""Everything that one leader knows during its epoch. The core's functions all work on this."""

from collections import deque
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from gpufleet.coordinator.core.model.effects import Effect
from gpufleet.coordinator.core.model.offers import Holdings, Offers
from gpufleet.coordinator.core.model.presence import Attendance
from gpufleet.coordinator.core.model.queue import Queue
from gpufleet.coordinator.core.model.state import Changes, State
from gpufleet.coordinator.core.model.wants import Want
from gpufleet.coordinator.core.placement.model import Room
from gpufleet.schemas.inputs.config import Limits, Role
from gpufleet.schemas.messages.link import Spec
from gpufleet.schemas.messages.views import Endpoint, Event, WarningView
from gpufleet.schemas.records import Instance, Job, Machine, Record, Stored


class Now(NamedTuple):
    wall: float  # Unix seconds, for what is stored and shown
    mono: float  # for judging silence and timeouts


@dataclass(frozen=True)
class Settings:
    silent_after_s: float = 5.0
    replace_after_s: float = 60.0
    leave_delay_s: float = 2.0
    request_id_age_s: float = 86400.0
    limits: Limits = field(default_factory=Limits)


class Load(NamedTuple):
    """A service's GPU utilization at one moment, summed over its instances."""

    at: float
    total: float
    complete: bool  # every instance had a reading


@dataclass
class ServiceWatch:
    """Which services need a look, and when. The dictionaries are ordered sets of jobs."""

    due: dict[int, None] = field(default_factory=dict)  # now
    restless: dict[int, None] = field(default_factory=dict)  # at every tick
    unplaced: dict[int, None] = field(default_factory=dict)  # whenever a machine changes
    standing: dict[int, None] = field(default_factory=dict)  # for each machine that changes
    changed_machines: dict[str, None] = field(default_factory=dict)
    endpoints: dict[int, dict[int, Endpoint]] = field(default_factory=dict)  # as last announced
    loads: dict[int, deque[Load]] = field(default_factory=dict)


class Reservation(Struct, frozen=True):
    """Room that is kept for a blocked job: see `reservations`."""

    want: Want
    patience_s: float
    move_at: float  # when it gives up on these machines, if no time limit promises them
    tried: frozenset[str] = frozenset()
    starts_by: float = 0.0  # infinite if it waits for a task with no time limit
    left_over: dict[str, Room] = {}  # on its machines, for others
    seen: dict[str, Room] = {}  # their free rooms when it was worked out
    review_at: float = 0.0


class Fleet:
    """A write marks the jobs and machines that it touches, and `settle` derives what follows from it.

    So no handler has to remember the queue, free capacity or desired sets.
    """

    def __init__(self, state: State, epoch: int, settings: Settings, now: Now) -> None:
        self.state = state
        self.epoch = epoch
        self.revision = 0  # counts the desired sets of this epoch
        self.settings = settings
        self.now = now
        self.roles: Mapping[str, Role] = {}
        self.admins: tuple[str, ...] = ()
        self.store_problem: str | None = None  # why no new job can be stored
        self.attendance = Attendance(state.machines, now.mono)
        self.offers = Offers()
        self.holdings = Holdings()
        self.queue = Queue()
        self.reservations: dict[int, Reservation] = {}  # by job
        self.dependents: dict[int, dict[int, None]] = {}  # the jobs that wait for each job
        self.services = ServiceWatch()
        self.fell_silent: dict[str, float] = {}  # when, for machines that have not been given up yet
        self.distrust_bus_until = 0.0
        self.adopting_until = 0.0  # a machine that is adopted over several reports still counts as at it
        self.warnings: dict[str, dict[str, WarningView]] = {}  # by machine and attempt key
        self.draining: set[str] = set()
        self.short_of_disk: set[str] = set()
        self.unsaved_gpu_hours: dict[str, float] = {}
        self.overdue_turn_at = self.accrued_at = self.accounts_saved_at = now.mono
        self.resting: dict[str, float] = {}  # machines that get no new work until then
        self.specs: dict[int, dict[Hashable, tuple[str, Spec]]] = {}  # by job and variant, with digests

        # Ordered sets, so that the same input gives the same decisions.
        self.touched_jobs = dict.fromkeys(state.live_jobs)
        self.touched_machines = dict.fromkeys(state.machines)
        self.stale_sets: dict[str, None] = {}
        self.just_ended: list[int] = []
        self.worth_a_pass = False  # a machine or a lane's head has changed since nothing could be placed
        self.unsettled = False

        self.changes: Changes = {}
        self.effects: list[Effect] = []
        self.writes = 0

    def put(self, record: Record) -> None:
        self._write(record.key, record)
        self.state.put(record)

    def put_quietly(self, record: Record) -> None:
        """For a change from which nothing follows for any job or machine."""
        self.writes += 1
        self.changes[record.key] = record
        self.state.put(record)

    def delete(self, record: Stored) -> None:
        self._write(record.key, None)
        self.state.delete(record.key)

    def announce(
        self, kind: Literal["job", "machine", "gpu", "leader"], name: object, change: str, /, **data: Any
    ) -> None:
        self.effects.append(Event(kind=kind, id=str(name), change=change, time=self.now.wall, data=data))

    def is_given_up(self, machine: str) -> bool:
        """Whether it has been silent for so long that `on_silence: replace` acts."""
        return machine in self.attendance.silent and machine not in self.fell_silent

    def touch_with_jobs(self, machine: str) -> None:
        """For a change in a machine that its instances share, such as falling silent."""
        self.touched_machines[machine] = None
        self.touched_jobs |= dict.fromkeys(each.job for each in self.state.booked_on(machine).values())

    def outlook(self, machine: str) -> Room | None:
        """What a machine can give once its tasks have ended, or None while it takes no work.

        One that has yet to report to a new leader counts, until it is found silent.
        """
        if machine in self.draining or machine in self.short_of_disk or machine in self.attendance.silent:
            return None
        return self.offers.lasting.by_machine.get(machine) or self.offers.empty.by_machine.get(machine)

    def is_admin(self, user: str) -> bool:
        return self.roles.get(user) == "admin"

    def _write(self, key: str, new: Record | None) -> None:
        self.writes += 1
        self.changes[key] = new
        for record in (self.state.records.get(key), new):
            if type(record) is Instance:
                self.touched_jobs[record.job] = None
                if record.machine is not None:
                    self.touched_machines[record.machine] = None
            elif type(record) is Job:
                self.touched_jobs[record.id] = None
            elif type(record) is Machine:
                self.touched_machines[record.name] = None
