"""Who may connect to a local fleet's bus, and the contexts and server settings that follow from that."""

from typing import Any

from msgspec import Struct, field

from gpufleet.bus.access import accounts, identities
from gpufleet.bus.access.identities import new_password as new_password
from gpufleet.bus.context import Context
from gpufleet.schemas.inputs.config import Role, UsersFile
from gpufleet.schemas.units import GIB, MIB

HOST = "127.0.0.1"
# By default nats-server allows a share of the free disk, and will not restore its streams once that
# shrinks below their limits. The streams' own limits are what bounds the store.
MAX_STORE_BYTES = 1024 * GIB


class User(Struct, frozen=True):
    role: Role
    password: str = field(default_factory=new_password)


class Roster(Struct, kw_only=True):
    port: int
    coordinator: str = field(default_factory=new_password)
    machines: dict[str, str] = {}  # name to password
    users: dict[str, User] = field(default_factory=lambda: {"admin": User("admin")})

    def admins(self) -> list[str]:
        """Oldest first. The first is the user of `context.json`."""
        return [name for name, user in self.users.items() if user.role == "admin"]

    def coordinator_context(self) -> Context:
        return identities.coordinator().context(self._url(), self.coordinator)

    def machine_context(self, name: str) -> Context:
        return identities.machine(name).context(self._url(), self.machines[name])

    def user_context(self, name: str) -> Context:
        user = self.users[name]
        return identities.user(name, user.role).context(self._url(), user.password)

    def _url(self) -> str:
        return f"nats://{HOST}:{self.port}"

    def users_file(self) -> UsersFile:
        return UsersFile(users={name: user.role for name, user in self.users.items()})

    def nats_config(self) -> dict[str, Any]:
        """nats-server reads JSON, and reads it again on SIGHUP."""
        admitted = [
            (identities.coordinator(), self.coordinator),
            *((identities.machine(name), password) for name, password in self.machines.items()),
            *((identities.user(name, user.role), user.password) for name, user in self.users.items()),
        ]
        return {
            "server_name": "gpufleet-local",
            "listen": f"{HOST}:{self.port}",
            "max_payload": 8 * MIB,
            "ping_interval": "5s",
            "ping_max": 3,
            "jetstream": {"store_dir": ".", "max_memory_store": 64 * MIB, "max_file_store": MAX_STORE_BYTES},
            **accounts.server_settings(admitted),
        }
