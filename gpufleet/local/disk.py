"""Writes private files atomically, and locks directories."""

import contextlib
import fcntl
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from gpufleet.atomic_file import replacing


def write_json(path: Path, document: Any) -> None:
    """Replaces the file atomically. At no moment can anyone but the owner read it."""
    with replacing(path) as file:
        file.write(msgspec.json.format(msgspec.json.encode(document)) + b"\n")


@contextlib.contextmanager
def locked(directory: Path) -> Iterator[None]:
    """Waits for any other gpufleet command that is working in the directory."""
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print(f"Waiting for another gpufleet command to finish in {directory} ...", file=sys.stderr)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
