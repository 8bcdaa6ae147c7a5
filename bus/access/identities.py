"""Who may connect to the bus: each one's login, inbox, permissions and context."""

import secrets
from typing import NamedTuple

from gpufleet.bus import subjects
from gpufleet.bus.access import permissions
from gpufleet.bus.context import Context
from gpufleet.schemas.inputs.config import Role


def new_password() -> str:
    return secrets.token_hex(24)


class BusIdentity(NamedTuple):
    # `coordinator[.<token>]`, `machine.<token>` or `user.<token>`. So a user and a machine may share a name,
    # and no name needs quoting in nats-server's file.
    login: str
    inbox: str
    allowed: permissions.Permissions
    apart: bool = False  # whether it gets an account of its own; see accounts.py

    def context(self, url: str, password: str, ca: str = "") -> Context:
        return Context(url=url, user=self.login, password=password, inbox_prefix=self.inbox, ca=ca)


def coordinator(name: str | None = None) -> BusIdentity:
    login = "coordinator" if name is None else f"coordinator.{subjects.token(name)}"
    return BusIdentity(login, subjects.COORDINATOR_INBOX, permissions.for_coordinator())


def machine(name: str) -> BusIdentity:
    return BusIdentity(
        f"machine.{subjects.token(name)}", subjects.machine_inbox(name), permissions.for_machine(name)
    )


def user(name: str, role: Role) -> BusIdentity:
    allowed = permissions.for_user(name, role)
    return BusIdentity(f"user.{subjects.token(name)}", subjects.user_inbox(name), allowed, role == "reader")


def watcher(name: str) -> BusIdentity:
    return user(name, "user")._replace(allowed=permissions.for_watcher(name))
