"""Finds the address at which others reach this machine, and the interface that has it."""

import asyncio
import socket

import psutil
from nats.aio.client import Client

from gpufleet.schemas.errors import FleetError
from gpufleet.schemas.inputs.config import AgentConfig


def configured_address(config: AgentConfig) -> str | None:
    """The `address` setting, or else the first address of the `interface` setting."""
    if config.interface is None:
        return config.address
    held = _addresses()
    if config.interface not in held:
        problem = f"this machine has no network interface {config.interface!r}"
        raise FleetError("invalid_request", f"{problem}; set interface to one of {', '.join(sorted(held))}")
    if not (config.address or held[config.interface]):
        problem = f"the network interface {config.interface!r} has no IP address"
        raise FleetError("invalid_request", f"{problem}; give it one, or set address")
    return config.address or held[config.interface][0]


async def address_towards(client: Client) -> str:
    """Our address on the route to the NATS server. Connecting a UDP socket finds it and sends nothing."""
    server = client.connected_url
    if server is None or server.hostname is None:
        return socket.gethostname()
    try:
        transport, _ = await asyncio.get_running_loop().create_datagram_endpoint(
            asyncio.DatagramProtocol, remote_addr=(server.hostname, server.port or 4222)
        )
    except OSError:
        return socket.gethostname()
    address: str = transport.get_extra_info("sockname")[0]
    transport.close()
    return address


async def interface_holding(address: str) -> str:
    """`address` may be a host name. Empty if no interface holds it, as behind NAT."""
    try:
        found = await asyncio.get_running_loop().getaddrinfo(address, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return ""
    wanted = {entry[4][0] for entry in found}
    return next((name for name, held in _addresses().items() if wanted.intersection(held)), "")


def _addresses() -> dict[str, list[str]]:
    """By interface, IPv4 first. Link-local IPv6 addresses are left out: they mean nothing elsewhere."""
    return {
        name: [
            entry.address
            for family in (socket.AF_INET, socket.AF_INET6)
            for entry in entries
            if entry.family == family and "%" not in entry.address
        ]
        for name, entries in psutil.net_if_addrs().items()
    }
