"""Packs a wheelhouse into one archive for the hosts, named by its content."""

import hashlib
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from gpufleet.schemas.errors import FleetError

CHECKOUT = Path(__file__).parents[2]
PACKAGES = ("gpufleet", "coordinator", "edge_agent", "bus", "schemas")  # rglob does not follow the links
PIP_TIMEOUT_S = 1800


def pack(wheelhouse: Path, cache: Path) -> Path:
    wheels = sorted(wheelhouse.glob("*.whl"))
    ours = [wheel for wheel in wheels if wheel.name.startswith("gpufleet-")]
    if len(ours) != 1:
        raise FleetError(
            "invalid_request", f"{wheelhouse} must hold one wheel of gpufleet, and has {len(ours)}"
        )
    archive = cache / f"{ours[0].name.split('-')[1]}-{_digest(wheels, wheelhouse)}.tar"
    if not archive.exists():
        for old in cache.glob("*.tar"):
            old.unlink()
        with tarfile.open(draft := cache / "draft", "w", dereference=True) as tar:
            for wheel in wheels:
                tar.add(wheel, wheel.name)
        draft.replace(archive)
    return archive


def build_wheelhouse(cache: Path, python_versions: Sequence[str]) -> Path:
    """Builds this checkout's wheel and collects its dependencies, unless the cache has the same build."""
    constraints = CHECKOUT / "constraints.txt"
    state = _digest([constraints, CHECKOUT / "pyproject.toml", *sources()], CHECKOUT)
    wheelhouse = cache / "-".join(["wheels", state, *python_versions])
    if not wheelhouse.exists():
        for old in cache.glob("wheels-*"):
            shutil.rmtree(old)
        draft = cache / "wheels-draft"
        _pip("wheel", f"--constraint={constraints}", f"--wheel-dir={draft}", str(CHECKOUT))
        for version in python_versions:
            target = [f"--python-version={version}", "--only-binary=:all:", f"--dest={draft}"]
            target.append(f"--find-links={draft}")  # has the wheels that were built from source above
            _pip("download", f"--constraint={constraints}", *target, *map(str, draft.glob("gpufleet-*.whl")))
        draft.rename(wheelhouse)
    return wheelhouse


def sources() -> list[Path]:
    """What goes into the wheel: the modules, and the files of the dashboard's page."""
    found = [path for package in PACKAGES for path in sorted((CHECKOUT / package).rglob("*"))]
    return [path for path in found if path.suffix == ".py" or path.parent.name == "static"]


def _digest(paths: Iterable[Path], root: Path) -> str:
    digest = hashlib.sha256()
    for path in paths:
        digest.update(bytes(path.relative_to(root)) + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:12]


def _pip(*arguments: str) -> None:
    command = [sys.executable, "-m", "pip", "--quiet", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PIP_TIMEOUT_S)
    if done.returncode:
        remedy = "name a prebuilt one in gpufleet_wheelhouse"
        raise FleetError("unavailable", f"cannot build a wheelhouse; {remedy}. pip: {done.stderr[-1000:]}")
