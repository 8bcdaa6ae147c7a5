"""Finds nats-server and etcd: on PATH if they are new enough, else in the user's cache, downloaded once."""

import hashlib
import http.client
import io
import os
import platform
import re
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.request import urlopen

from gpufleet.local.disk import locked
from gpufleet.schemas.errors import FleetError

DEBIAN_SUITE = "trixie"  # Debian 13, whose builds also run on Debian 12
DEBIAN_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
ARCH = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())
APT_TIMEOUT_S = 300
HTTP_TIMEOUT_S = 30


class ServerBinary(NamedTuple):
    program: str
    oldest: tuple[int, int]
    debian_package: str
    release: str  # the URL of a folder that holds the archive and SHA256SUMS
    archive: str


NATS = ServerBinary(
    "nats-server",
    (2, 10),
    "nats-server",
    "https://github.com/nats-io/nats-server/releases/download/v2.10.27",
    f"nats-server-v2.10.27-linux-{ARCH}.tar.gz",
)
ETCD = ServerBinary(
    "etcd",
    (3, 4),
    "etcd-server",
    "https://github.com/etcd-io/etcd/releases/download/v3.5.16",
    f"etcd-v3.5.16-linux-{ARCH}.tar.gz",
)


def find(server: ServerBinary) -> Path:
    for folder in [*os.get_exec_path(), "/usr/sbin", str(cache_dir())]:  # Debian has nats-server in /usr/sbin
        if _is_new_enough(server, program := Path(folder, server.program).absolute()):
            return program
    cached = cache_dir() / server.program
    try:
        cached.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        remedy = f"set XDG_CACHE_HOME, or install {server.program} on PATH"
        raise FleetError("forbidden", f"cannot make {cached.parent}: {error.strerror}; {remedy}") from None
    with locked(cached.parent):
        if not _is_new_enough(server, cached):  # another command may have just downloaded it
            _download(server, cached)
    return cached


def cache_dir() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
    return home / "gpufleet" / f"servers-{platform.machine()}"


def _is_new_enough(server: ServerBinary, program: Path) -> bool:
    try:
        said = subprocess.run([program, "--version"], capture_output=True, timeout=30, env={}).stdout
    except (OSError, subprocess.TimeoutExpired):
        return False
    version = re.search(rb"([0-9]+)\.([0-9]+)\.[0-9]+", said)
    return version is not None and (int(version[1]), int(version[2])) >= server.oldest


def _download(server: ServerBinary, cached: Path) -> None:
    failures = []
    for source in (_from_debian, _from_release):
        with tempfile.TemporaryDirectory(dir=cached.parent) as work:
            try:
                source(server, Path(work))
            except (OSError, http.client.HTTPException, subprocess.TimeoutExpired, tarfile.TarError) as error:
                failures.append(str(error))
                continue
            for folder in (".", "root/usr/bin", "root/usr/sbin"):  # a release's place, and Debian's
                if _is_new_enough(server, program := Path(work, folder, server.program)):
                    program.replace(cached)
                    return
            failures.append("the program that was fetched does not run here")
    wanted = "{} {}.{} or later".format(server.program, *server.oldest)
    raise FleetError(
        "not_found",
        f"found no {wanted}, and could not fetch one ({'; '.join(failures)}). Install {wanted} on PATH: "
        f"Debian 13 has the package {server.debian_package}, and there are archives at {server.release}",
    )


def _from_release(server: ServerBinary, work: Path) -> None:
    print(f"Fetching {server.archive}, once, into {cache_dir()} ...", file=sys.stderr)
    sums, archive = (
        urlopen(f"{server.release}/{name}", timeout=HTTP_TIMEOUT_S).read()
        for name in ("SHA256SUMS", server.archive)
    )
    if hashlib.sha256(archive).hexdigest().encode() not in sums:
        raise OSError(f"{server.archive} does not match its published SHA-256 sum")
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        for member in tar:
            if Path(member.name).name == server.program and (content := tar.extractfile(member)):
                (work / server.program).write_bytes(content.read())
                (work / server.program).chmod(0o755)


def _from_debian(server: ServerBinary, work: Path) -> None:
    mirror = debian_mirror()
    print(f"Fetching {server.program} from Debian 13, once, into {cache_dir()} ...", file=sys.stderr)
    unpack_debian_packages(mirror, [server.debian_package], work)


def unpack_debian_packages(mirror: str, packages: Sequence[str], work: Path) -> None:
    """Unpacks into `work/root`. apt checks signatures, and needs no root as its state is in `work`."""
    (work / "lists/partial").mkdir(parents=True)
    (work / "sources.list").write_text(f"deb [signed-by={DEBIAN_KEYRING}] {mirror} {DEBIAN_SUITE} main\n")
    # The machine's own update hooks would act on its real lists and cache.
    (work / "apt.conf").write_text("#clear APT::Update;\n#clear APT::Default-Release;\n")
    options = [
        f"Dir::Cache={work}",
        f"Dir::State::lists={work}/lists",
        "Dir::State::status=/dev/null",
        f"Dir::Etc::sourcelist={work}/sources.list",
        "Dir::Etc::sourceparts=-",
        "Acquire::Languages=none",
    ]
    apt = ["apt-get", "-qq", "-c", "apt.conf", *(f"-o{option}" for option in options)]
    _run([*apt, "--error-on=any", "update"], work)
    _run([*apt, "download", *packages], work)
    for package in work.glob("*.deb"):
        _run(["dpkg-deb", "--extract", package.name, "root"], work)


def debian_mirror() -> str:
    system = platform.freedesktop_os_release()
    if system.get("ID") != "debian":
        raise OSError("this is not Debian")
    columns = "$(REPO_URI) $(RELEASE) $(COMPONENT)"
    listing = _run(["apt-get", "indextargets", "--no-release-info", "--format", columns], Path("/"))
    if mirror := choose_mirror(listing, system.get("VERSION_CODENAME", "")):
        return mirror
    raise OSError("apt names no Debian mirror")


def choose_mirror(listing: str, codename: str) -> str | None:
    """Vendors' repositories use Debian's suite names too, but only Debian's own have `-updates`."""
    targets = [line.split() for line in listing.splitlines()]
    suites = (f"{codename}-updates", "stable-updates", codename, "stable", "testing", "unstable", "sid")
    return next((each[0] for suite in suites for each in targets if each[1:] == [suite, "main"]), None)


def _run(command: list[str], cwd: Path) -> str:
    done = subprocess.run(command, cwd=cwd, capture_output=True, errors="replace", timeout=APT_TIMEOUT_S)
    if done.returncode:
        raise OSError(f"{command[0]}: {' '.join(done.stderr.split())}")
    return done.stdout
