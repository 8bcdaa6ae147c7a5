"""A directory as a tar archive whose bytes depend only on its names, contents and executable bits.

It is not compressed: compressors differ between versions, and the archive's hash is its name.
"""

import os
import stat
import tarfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from gpufleet.schemas.errors import FleetError
from gpufleet.schemas.messages.uploads import CHUNK_BYTES, MAX_DEPTH, MAX_ENTRIES

_END = bytes(2 * tarfile.BLOCKSIZE)
_Filter = Callable[[str, bool], bool]  # given a path, and whether it is a folder


class Entry(NamedTuple):
    path: str  # inside the directory
    header: bytes
    size: int
    link: str


def entries_of(directory: Path, takes: _Filter | None = None) -> list[Entry]:
    """What the archive will hold. Sockets, pipes, devices and what `takes` refuses are left out."""
    entries = []
    for entry in _walk(directory, "", takes):
        entries.append(entry)
        if len(entries) > MAX_ENTRIES or entry.path.count("/") >= MAX_DEPTH:
            problem = f"it has more than {MAX_ENTRIES} files, or folders more than {MAX_DEPTH} deep"
            remedy = "list what is not needed in a .gitignore" if takes else "pack them into archives"
            raise FleetError("too_large", f"{problem}; {remedy}")
    return entries


def packed_size(entries: list[Entry]) -> int:
    return sum(len(each.header) + each.size + -each.size % tarfile.BLOCKSIZE for each in entries) + len(_END)


def leads_outside(entry: Entry) -> bool:
    target = os.path.normpath(os.path.join(os.path.dirname(entry.path), entry.link))
    return bool(entry.link) and target.partition("/")[0] in ("", "..")


def chunks(directory: Path, entries: list[Entry], size: int = CHUNK_BYTES) -> Iterator[bytes]:
    buffer = bytearray()
    for piece in _pieces(directory, entries):
        buffer += piece
        while len(buffer) >= size:
            yield bytes(buffer[:size])
            del buffer[:size]
    if buffer:
        yield bytes(buffer)


def changed(path: str) -> FleetError:
    return FleetError(
        "invalid_request", f"{path} changed while it was read; try again once nothing writes to it"
    )


def _pieces(directory: Path, entries: list[Entry]) -> Iterator[bytes]:
    for entry in entries:
        yield entry.header
        if left := entry.size:
            with open(directory / entry.path, "rb") as file:
                while left:
                    if not (piece := file.read(min(left, CHUNK_BYTES))):
                        raise changed(entry.path)
                    left -= len(piece)
                    yield piece
            yield bytes(-entry.size % tarfile.BLOCKSIZE)
    yield _END


def _walk(directory: Path, folder: str, takes: _Filter | None) -> Iterator[Entry]:
    for name in sorted(os.listdir(directory / folder), key=os.fsencode):
        path = folder + name
        found = os.lstat(directory / path)
        is_folder = stat.S_ISDIR(found.st_mode)
        if takes and not takes(path, is_folder):
            continue
        info = tarfile.TarInfo(path)
        info.mode = 0o755 if is_folder or found.st_mode & stat.S_IXUSR else 0o644
        if is_folder:
            info.type = tarfile.DIRTYPE
        elif stat.S_ISLNK(found.st_mode):
            info.type, info.linkname = tarfile.SYMTYPE, os.readlink(directory / path)
        elif stat.S_ISREG(found.st_mode):
            info.size = found.st_size
        else:
            continue
        yield Entry(path, info.tobuf(tarfile.GNU_FORMAT, "utf-8"), info.size, info.linkname)
        if is_folder:
            yield from _walk(directory, path + "/", takes)
