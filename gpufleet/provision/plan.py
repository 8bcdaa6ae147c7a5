"""What the inventory says about a fleet, as the playbook hands it over."""

from collections import Counter
from pathlib import PurePath
from typing import Annotated

from msgspec import Meta, Struct

from gpufleet.schemas.inputs.config import Role

# Restricted, because names and addresses go unquoted into paths, certificates and the servers' settings.
PlainName = Annotated[str, Meta(pattern=r"^\w[\w.@-]*\Z", max_length=128)]
Address = Annotated[str, Meta(pattern=r"^[A-Za-z0-9:][A-Za-z0-9_.:-]*\Z")]


class InventoryUser(Struct, frozen=True, forbid_unknown_fields=True):
    name: PlainName
    role: Role = "user"
    account: str | None = None


class ControlHost(Struct, frozen=True):
    name: PlainName
    address: Address
    public_address: Address | None = None


class DeploymentPlan(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    secrets_dir: str
    inventories: list[str] = []
    users: list[InventoryUser]
    etcd: list[ControlHost]
    nats: list[ControlHost]
    coordinators: list[PlainName]
    agents: list[PlainName]
    exporters: list[PlainName] = []
    nats_port: int = 4222
    existing_nats: list[str] = []
    existing_nats_ca: str = ""
    existing_etcd: list[str] = []
    existing_etcd_ca: str = ""
    existing_etcd_cert: str = ""
    existing_etcd_key: str = ""
    ca_cert: str = ""
    ca_key: str = ""
    certificate_days: int = 825
    renew_days: int = 90
    renew: bool = False
    wheelhouse: str = ""
    python_versions: list[str] = []
    nats_binary: str = ""
    etcd_binary: str = ""

    def __post_init__(self) -> None:
        twice = [name for name, count in Counter(user.name for user in self.users).items() if count > 1]
        taken = sorted({user.name for user in self.users} & set(map(exporter_user, self.exporters)))
        for is_wrong, remedy in [
            (twice, f"gpufleet_users names {', '.join(twice)} twice"),
            (taken, f"gpufleet_users names {', '.join(taken)}, which is kept for that host's exporter"),
            (all(user.role != "admin" for user in self.users), "gpufleet_users needs one with role: admin"),
            (not self.coordinators, "the group gpufleet_coordinators needs a host"),
            (
                bool(self.nats) == bool(self.existing_nats),
                "give either the group gpufleet_nats or gpufleet_existing_nats",
            ),
            (
                bool(self.etcd) == bool(self.existing_etcd),
                "give either the group gpufleet_etcd or gpufleet_existing_etcd",
            ),
            (len(self.etcd) not in (0, 1, 3, 5), "the group gpufleet_etcd needs 1, 3 or 5 hosts"),
            (
                len(self.nats) == 2,
                "two NATS servers stop when either does; give gpufleet_nats 1 host, or 3 or more",
            ),
            (
                self.existing_nats and not self.existing_nats_ca,
                "gpufleet_existing_nats needs gpufleet_existing_nats_ca",
            ),
            (
                not self.existing_etcd_ca
                and (
                    self.existing_etcd_cert or any(each.startswith("https:") for each in self.existing_etcd)
                ),
                "an existing etcd with TLS needs gpufleet_existing_etcd_ca",
            ),
            (
                self.existing_etcd_key and not self.existing_etcd_cert,
                "gpufleet_existing_etcd_key needs gpufleet_existing_etcd_cert",
            ),
            (
                any(_is_read_as_inventory(self.secrets_dir, source) for source in self.inventories),
                f"Ansible would read the keys in {self.secrets_dir} as an inventory, and print them; "
                "give -i a file, or set gpufleet_secrets_dir to a folder elsewhere",
            ),
            (
                bool(self.ca_cert) != bool(self.ca_key),
                "give both gpufleet_ca_cert and gpufleet_ca_key, or neither",
            ),
            (
                self.renew_days >= self.certificate_days,
                "gpufleet_renew_days must be below gpufleet_certificate_days",
            ),
        ]:
            if is_wrong:
                raise ValueError(remedy)

    def nats_url(self, *, public: bool) -> str:
        hosts = [(public and server.public_address) or server.address for server in self.nats]
        return ",".join(self.existing_nats or [f"tls://{bracketed(host)}:{self.nats_port}" for host in hosts])


def exporter_user(host: str) -> str:
    return f"exporter@{host}"


def _is_read_as_inventory(folder: str, source: str) -> bool:
    """Ansible parses all that lies below a folder given with -i, unless it is hidden."""
    path = PurePath(folder)
    return path.is_relative_to(source) and not any(part[0] == "." for part in path.relative_to(source).parts)


def bracketed(address: str) -> str:
    """Puts an IPv6 address in brackets, as it must be before a port."""
    return f"[{address}]" if ":" in address else address
