"""Makes authorities and certificates with openssl. A key shares one file with its certificate, so that
the two are replaced together."""

import hashlib
import ipaddress
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from gpufleet.schemas.errors import FleetError

AUTHORITY_DAYS = 7300
SERVER, CLIENT, PEER = "serverAuth", "clientAuth", "serverAuth,clientAuth"


class Authority(NamedTuple):
    cert: Path
    key: Path


def new_authority(purpose: str) -> tuple[bytes, bytes]:
    """Its certificate and its key."""
    extensions = ["basicConstraints=critical,CA:TRUE,pathlen:0", "keyUsage=critical,keyCertSign,cRLSign"]
    return _make(f"/CN=gpufleet {purpose} CA", AUTHORITY_DAYS, extensions, [])


def issue(authority: Authority, name: str, usage: str, addresses: Sequence[str], days: int) -> bytes:
    extensions = [
        "basicConstraints=critical,CA:FALSE",
        "keyUsage=critical,digitalSignature",
        f"extendedKeyUsage={usage}",
        "authorityKeyIdentifier=keyid,issuer",
    ]
    if addresses:
        extensions.append("subjectAltName=" + ",".join(map(_alternative_name, addresses)))
    signer = ["-CA", str(authority.cert), "-CAkey", str(authority.key), "-passin", "pass:"]
    cert, key = _make(
        f"/O=gpufleet/CN={name.encode()[:64].decode(errors='ignore')}", days, extensions, signer
    )
    return _heading(authority, usage, addresses) + cert + key


def check_authority(authority: Authority, addresses: Sequence[str]) -> None:
    """Tries the site's CA here, since on the hosts a bad one shows only as daemons that cannot connect."""
    check_public(authority.cert)
    trial = issue(authority, "trial", SERVER, addresses, 1)
    with tempfile.TemporaryDirectory() as work:
        (path := Path(work, "trial")).write_bytes(trial)
        trust = ["-no-CApath", "-no-CAstore", "-CAfile", str(authority.cert)]
        done = _openssl("verify", "-purpose", "sslserver", *trust, str(path))
    if done.returncode:
        needs = "it needs the signing CA first and then its chain up to the root, in PEM and in date"
        cause = " ".join(done.stderr.split())
        raise FleetError("invalid_request", f"nobody would trust {authority.cert}; {needs}: {cause}")


def check_public(cert: Path) -> None:
    if b"PRIVATE KEY-----" in cert.read_bytes():
        message = f"{cert} goes to every host and user, and holds a private key; move that to another file"
        raise FleetError("invalid_request", message)


def is_current(
    path: Path, authority: Authority, usage: str, addresses: Sequence[str], days_left: int
) -> bool:
    if not path.exists() or not path.read_bytes().startswith(_heading(authority, usage, addresses)):
        return False
    return _openssl("x509", "-in", str(path), "-noout", "-checkend", str(days_left * 86400)).returncode == 0


def _heading(authority: Authority, usage: str, addresses: Sequence[str]) -> bytes:
    """What a certificate was made for. Readers of PEM skip such a line."""
    signer = hashlib.sha256(authority.cert.read_bytes()).hexdigest()[:16]
    return f"# {usage} for [{' '.join(addresses)}] by {signer}\n".encode()


def _alternative_name(address: str) -> str:
    try:
        return f"IP:{ipaddress.ip_address(address)}"
    except ValueError:
        return f"DNS:{address}"


def _make(subject: str, days: int, extensions: list[str], signer: list[str]) -> tuple[bytes, bytes]:
    with tempfile.TemporaryDirectory() as work:
        cert, key = Path(work, "cert"), Path(work, "key")
        done = _openssl(
            *("req", "-x509", "-config", "/dev/null", "-utf8", "-subj", subject, "-days", str(days), *signer),
            *("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc"),
            *("-keyout", str(key), "-out", str(cert), "-addext", "subjectKeyIdentifier=hash"),
            *(word for extension in extensions for word in ("-addext", extension)),
        )
        if done.returncode:
            needs = "it needs OpenSSL 3, and a CA's key that fits its first certificate and has no passphrase"
            raise FleetError("invalid_request", f"cannot make {subject}; {needs}: {done.stderr.strip()}")
        return cert.read_bytes(), key.read_bytes()


def _openssl(*arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        ["openssl", *arguments], stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=60
    )
