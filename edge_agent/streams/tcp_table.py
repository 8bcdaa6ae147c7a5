"""The TCP sockets on a port, from the kernel's sock_diag(7), as `ss` gets them.

/proc/net/tcp says the same, but each read of it walks the kernel's whole table of connections.
"""

import os
import socket
import struct
from collections.abc import Iterator
from ipaddress import IPv4Address, IPv6Address
from typing import NamedTuple

_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_DUMP_REQUEST = 0x301
_ERROR, _DONE = 2, 3
_LISTEN_STATE = 1 << 10
_OTHER_STATES = 0xFFF & ~_LISTEN_STATE
_HEADER = struct.Struct("=IHH8x")  # nlmsghdr: length, type, flags
_REQUEST = struct.Struct("=BB2xI2s46x")  # inet_diag_req_v2: family, protocol, states, local port
_ENTRY = struct.Struct("=4x2s2s16s16s28xI")  # inet_diag_msg: both ports, both addresses, inode

Address = IPv4Address | IPv6Address


class TcpSocket(NamedTuple):
    address: Address
    inode: int
    peer: tuple[Address, int] | None = None  # None for a listener


def sockets_on(port: int, *, listening: bool) -> list[TcpSocket]:
    """The listeners on a local port, or else its other sockets."""
    found, states = [], _LISTEN_STATE if listening else _OTHER_STATES
    for family in (socket.AF_INET, socket.AF_INET6):
        for entry in _dump(_REQUEST.pack(family, socket.IPPROTO_TCP, states, port.to_bytes(2))):
            own_port, peer_port, own, peer, inode = _ENTRY.unpack_from(entry)
            if int.from_bytes(own_port) == port:
                other_end = None if listening else (_address(family, peer), int.from_bytes(peer_port))
                found.append(TcpSocket(_address(family, own), inode, other_end))
    return found


def _dump(request: bytes) -> Iterator[bytes]:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.connect((0, 0))  # so that no other process can answer
        kernel.send(_HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST) + request)
        while messages := kernel.recv(2**16):
            while messages:
                length, kind, _ = _HEADER.unpack_from(messages)
                body, messages = messages[_HEADER.size : length], messages[(length + 3) & ~3 :]
                if kind in (_ERROR, _DONE):
                    if code := -struct.unpack_from("=i", body)[0]:
                        raise OSError(code, f"the kernel does not list TCP sockets: {os.strerror(code)}")
                    return
                yield body


def _address(family: int, packed: bytes) -> Address:
    if family == socket.AF_INET:
        return IPv4Address(packed[:4])
    return IPv6Address(packed).ipv4_mapped or IPv6Address(packed)
