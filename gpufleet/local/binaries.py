"""Finds nats-server and etcd: on PATH if they are new enough, else in the user's cache, fetched once."""

import contextlib
import hashlib
import http.client
import os
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from gpufleet.local.disk import locked
from gpufleet.schemas.errors import FleetError

DEBIAN_SUITE = "trixie"  # Debian 13, whose builds also run on Debian 12
DEBIAN_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
APT_TIMEOUT_S = 300
HTTP_TIMEOUT_S = 30


class Server(NamedTuple):
    program: str
    oldest: tuple[int, int]
    debian_package: str
    release: str  # the address of a folder that holds the archives and their SHA256SUMS
    archive: str


NATS = Server(
    "nats-server",
    (2, 10),
    "nats-server",
    "https://github.com/nats-io/nats-server/releases/download/v2.10.27",
    "nats-server-v2.10.27-linux-{arch}.tar.gz",
)
ETCD = Server(
    "etcd",
    (3, 4),
    "etcd-server",
    "https://github.com/etcd-io/etcd/releases/download/v3.5.16",
    "etcd-v3.5.16-linux-{arch}.tar.gz",
)

# Given a server and an empty folder to work in, returns its program there.
Source = Callable[[Server, Path], Path]


class NotFetched(Exception):
    """Why one source gave nothing."""


def find(server: Server, sources: Sequence[Source] | None = None) -> Path:
    for folder in [*os.get_exec_path(), "/usr/sbin"]:  # where Debian puts nats-server, off a user's PATH
        if _new_enough(server, program := Path(folder, server.program).absolute()):
            return program
    cached = cache_dir() / server.program
    if not _new_enough(server, cached):
        try:
            cached.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            remedy = f"set XDG_CACHE_HOME, or install {server.program} on PATH"
            raise FleetError(
                "forbidden", f"cannot make {cached.parent}: {error.strerror}; {remedy}"
            ) from None
        with locked(cached.parent):
            if not _new_enough(server, cached):
                _fetch(server, cached, (from_debian, from_release) if sources is None else sources)
    return cached


def cache_dir() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
    return home / "gpufleet" / f"servers-{platform.machine()}"


def _new_enough(server: Server, program: Path) -> bool:
    try:
        said = subprocess.run([program, "--version"], capture_output=True, timeout=30, env={}).stdout
    except (OSError, subprocess.TimeoutExpired):
        return False
    version = re.search(rb"([0-9]+)\.([0-9]+)\.[0-9]+", said)
    return version is not None and (int(version[1]), int(version[2])) >= server.oldest


def _fetch(server: Server, cached: Path, sources: Sequence[Source]) -> None:
    failures = []
    for source in sources:
        with tempfile.TemporaryDirectory(dir=cached.parent) as work:
            try:
                program = source(server, Path(work))
                if not _new_enough(server, program):
                    raise NotFetched("the program that was fetched does not run here")
            except (NotFetched, OSError) as error:
                failures.append(str(error))
            else:
                program.replace(cached)
                return
    wanted = "{} {}.{} or later".format(server.program, *server.oldest)
    raise FleetError(
        "not_found",
        f"found no {wanted}, and could not fetch one ({'; '.join(failures)}). Install {wanted} on PATH: "
        f"Debian 13 has the package {server.debian_package}, and there are archives at {server.release}",
    )


@contextlib.contextmanager
def _progress(text: str) -> Iterator[None]:
    print(f"{text} ... ", end="", file=sys.stderr, flush=True)
    outcome = "failed"
    try:
        yield
        outcome = "done"
    finally:
        print(outcome, file=sys.stderr)


def from_debian(server: Server, work: Path) -> Path:
    mirror = debian_mirror()
    with _progress(f"Fetching {server.program} from Debian 13, once, into {cache_dir()}"):
        unpack_debian_packages(mirror, [server.debian_package], work)
        for program in work.glob(f"root/usr/*bin/{server.program}"):
            return program
        raise NotFetched(f"Debian's {server.debian_package} holds no {server.program}")


def unpack_debian_packages(mirror: str, packages: Sequence[str], work: Path) -> None:
    """Into `work/root`. apt has lists of its own: it checks signatures, needs no root, installs nothing."""
    (work / "lists/partial").mkdir(parents=True)
    (work / "status").touch()
    # A line of this file may hold the mirror's password. The folder is private.
    (work / "sources.list").write_text(f"deb [signed-by={DEBIAN_KEYRING}] {mirror} {DEBIAN_SUITE} main\n")
    # The machine's own hooks would act on its real lists and cache.
    hooks = ["Pre-Invoke", "Post-Invoke", "Post-Invoke-Success"]
    (work / "apt.conf").write_text("".join(f"#clear APT::Update::{hook};\n" for hook in hooks))
    options = {
        "Dir::State::lists": work / "lists",
        "Dir::State::status": work / "status",
        "Dir::Cache": work,
        "Dir::Etc::sourcelist": work / "sources.list",
        "Dir::Etc::sourceparts": "-",
        "Acquire::Languages": "none",
        "APT::Default-Release": "",
        "APT::Update::Error-Mode": "any",
    }
    apt = ["apt-get", "-qq", "-c", "apt.conf", *(f"-o{key}={value}" for key, value in options.items())]
    _run([*apt, "update"], work)
    _run([*apt, "download", *packages], work)
    for package in work.glob("*.deb"):
        _run(["dpkg-deb", "--extract", package.name, "root"], work)


def debian_mirror() -> str:
    system = platform.freedesktop_os_release()
    if system.get("ID") != "debian":
        raise NotFetched("this is not Debian")
    columns = "$(REPO_URI) $(RELEASE) $(COMPONENT)"
    listing = _run(["apt-get", "indextargets", "--no-release-info", "--format", columns], Path("/"))
    if mirror := choose_mirror(listing, system.get("VERSION_CODENAME", "")):
        return mirror
    raise NotFetched("apt names no Debian mirror")


def choose_mirror(listing: str, codename: str) -> str | None:
    """Vendors' repositories use Debian's suite names too, but only Debian's own have `-updates`."""
    targets = [line.split() for line in listing.splitlines()]
    for suite in (f"{codename}-updates", "stable-updates", codename, "stable", "testing", "unstable", "sid"):
        for target in targets:
            if target[1:] == [suite, "main"]:
                return target[0]
    return None


def _run(command: list[str], cwd: Path) -> str:
    try:
        done = subprocess.run(command, cwd=cwd, capture_output=True, errors="replace", timeout=APT_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        raise NotFetched(f"{command[0]} did not finish in {APT_TIMEOUT_S} s") from None
    if done.returncode:
        lines = done.stderr.strip().splitlines() or ["failed"]
        raise NotFetched(f"{command[0]}: {next((line for line in lines if line[:2] == 'E:'), lines[-1])}")
    return done.stdout


def from_release(server: Server, work: Path) -> Path:
    """The makers' own archive, checked against their published sums."""
    arch = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())
    name = server.archive.format(arch=arch)
    with _progress(f"Fetching {name}, once, into {cache_dir()}"):
        sums = _download(f"{server.release}/SHA256SUMS", work / "sums").read_text(errors="replace")
        archive = _download(f"{server.release}/{name}", work / name)
        digest = hashlib.sha256(archive.read_bytes()).hexdigest()
        if [digest, name] not in (line.replace("*", " ").split() for line in sums.splitlines()):
            raise NotFetched(f"{name} does not match its published SHA-256 sum")
        return _unpack(archive, work / server.program)


def _download(url: str, path: Path) -> Path:
    try:
        with urllib.request.urlopen(url, timeout=HTTP_TIMEOUT_S) as response, path.open("wb") as file:
            shutil.copyfileobj(response, file)
    except (OSError, http.client.HTTPException) as error:
        raise NotFetched(f"{url}: {getattr(error, 'reason', error)}") from None
    return path


def _unpack(archive: Path, program: Path) -> Path:
    try:
        with tarfile.open(archive) as tar:
            for member in tar:
                if Path(member.name).name == program.name and (content := tar.extractfile(member)):
                    program.write_bytes(content.read())
                    program.chmod(0o755)
                    return program
    except tarfile.TarError as error:
        raise NotFetched(f"{archive.name}: {error}") from None
    raise NotFetched(f"{archive.name} holds no {program.name}")
