"""The paths in a request, which are relative to the caller's directory."""

import os
from pathlib import Path

from gpufleet.schemas.errors import BadUsage


def absolute(path: str) -> str:
    return path if path.startswith("/") else os.path.normpath(os.path.join(current_directory(), path))


def directory(path: str) -> Path:
    if not os.path.isdir(path):
        raise ValueError(f"{path!r} is not a directory")
    return Path(path)


def current_directory() -> str:
    try:
        return os.getcwdb().decode()
    except FileNotFoundError:
        problem = "no longer exists"
    except UnicodeDecodeError:
        problem = "has a name that is not UTF-8"
    raise BadUsage(f"the current directory {problem}; leave it, or give an absolute --workdir")
