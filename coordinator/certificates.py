"""When certificates expire: those in a file, and the one that a server presents."""

import asyncio
import re
import ssl
from datetime import UTC, datetime
from pathlib import Path

from gpufleet.schemas.messages.checkup import Certificate

_PEM = re.compile(f"{ssl.PEM_HEADER}.*?{ssl.PEM_FOOTER}", re.DOTALL)
_VERSION_TAG, _UTC_TIME_TAG = 0xA0, 0x17


def in_file(name: str, path: str | None) -> list[Certificate]:
    """The first to expire, as a file may hold a chain. Nothing if the file cannot be read."""
    try:
        blocks = _PEM.findall(Path(path).read_text(errors="replace")) if path else []
        ends = sorted(expiry(ssl.PEM_cert_to_DER_cert(block)) for block in blocks)
    except (OSError, ValueError, IndexError):
        return []
    return [Certificate(name=name, expires_at=end) for end in ends[:1]]


async def presented(
    name: str, link: asyncio.StreamWriter, host: str, cert: str | None, key: str | None
) -> Certificate:
    """Shakes hands on a link, which is then good for nothing else."""
    # Not verified, since an expired one is what we look for. Nothing is sent over this link.
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    if cert:
        tls.load_cert_chain(cert, key or None)
    await link.start_tls(tls, server_hostname=host)
    return Certificate(name=name, expires_at=expiry(link.get_extra_info("ssl_object").getpeercert(True)))


def expiry(der: bytes) -> float:
    """X.509's `notAfter`, which Python's ssl gives only for a certificate that it has verified."""
    signed = _elements(_elements(der)[0][1])[0][1]
    _serial, _algorithm, _issuer, validity, *_ = (
        body for tag, body in _elements(signed) if tag != _VERSION_TAG
    )
    tag, text = _elements(validity)[1]
    layout = "%y%m%d%H%M%SZ" if tag == _UTC_TIME_TAG else "%Y%m%d%H%M%SZ"
    return datetime.strptime(text.decode(), layout).replace(tzinfo=UTC).timestamp()


def _elements(der: bytes) -> list[tuple[int, bytes]]:
    """The tags and bodies of DER values that follow one another."""
    found = []
    while der:
        tag, length, start = der[0], der[1], 2
        if length & 0x80:
            start += length & 0x7F
            length = int.from_bytes(der[2:start])
        found.append((tag, der[start : start + length]))
        der = der[start + length :]
    return found
