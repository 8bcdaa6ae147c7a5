"""Who may connect to a local fleet's bus, and the contexts and server settings that follow from that."""

from typing import Any

from msgspec import Struct, field

from gpufleet.bus.access import accounts, identities
from gpufleet.bus.access.identities import new_password
from gpufleet.bus.context import Context
from gpufleet.schemas.inputs.config import Role, UsersFile
from gpufleet.schemas.units import GIB, MIB

HOST = "127.0.0.1"
# nats-server's default is a share of the free disk, and it refuses to load its streams once that falls
# below the sum of their limits. So this is huge, and the streams' own limits bound the store.
MAX_STORE_BYTES = 1024 * GIB


class LocalUser(Struct, frozen=True):
    role: Role
    password: str = field(default_factory=new_password)


class Roster(Struct, kw_only=True):
    port: int
    coordinator: str = field(default_factory=new_password)  # the password that all coordinators share
    machines: dict[str, str] = {}  # name to password
    users: dict[str, LocalUser] = field(default_factory=lambda: {"admin": LocalUser("admin")})

    def admins(self) -> list[str]:
        """The admins' names, oldest first. `context.json` holds the credentials of the first."""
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
        """The content of nats.conf. nats-server accepts JSON there, and reloads it on SIGHUP."""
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
