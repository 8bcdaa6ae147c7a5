"""Wheelhouses for the hosts, made outside their network. Only gpufleet's own wheel is built each time."""

import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from gpufleet.schemas.version import __version__
from tests.support.checkout import CHECKOUT, copy_source
from tests.system.hosts.root import PYTHON, cached

PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())


def newer_version():
    major, minor, patch = __version__.split(".")
    return f"{major}.{minor}.{int(patch) + 1}"


def wheelhouse(folder, version=__version__):
    """Fills `folder` with this checkout, calling itself `version`, and all that it needs."""
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(_dependencies(), folder)
    with tempfile.TemporaryDirectory() as work:
        copy_source(work)
        stamp = Path(work, "schemas/version.py")
        stamp.write_text(stamp.read_text().replace(__version__, version))
        build = [sys.executable, "-m", "hatchling", "build", "--target=wheel", f"--directory={folder}"]
        subprocess.run(build, cwd=work, check=True)
    return folder


def _dependencies():
    wanted, constraints = PROJECT["project"]["dependencies"], CHECKOUT / "constraints.txt"

    def download(folder):
        pip, pinned = [sys.executable, "-m", "pip", "--quiet"], f"--constraint={constraints}"
        for_hosts = ["--only-binary=:all:", f"--python-version={PYTHON}", f"--dest={folder}"]
        with tempfile.TemporaryDirectory() as built:  # nkeys comes only as source
            subprocess.run([*pip, "wheel", pinned, "--no-deps", f"--wheel-dir={built}", "nkeys"], check=True)
            subprocess.run(
                [*pip, "download", pinned, f"--find-links={built}", *for_hosts, *wanted], check=True
            )

    return cached("wheels", (PYTHON, wanted, constraints.read_text()), download)
