"""Users' roles, from a file that may be rewritten while the coordinator runs."""

import os
from collections.abc import Mapping
from pathlib import Path

import structlog

from gpufleet.schemas.errors import FleetError
from gpufleet.schemas.inputs import files
from gpufleet.schemas.inputs.config import Role, UsersFile

log = structlog.get_logger()


class Roles:
    def __init__(self, path: str | None) -> None:
        self._path = path
        self._seen = self._fingerprint()
        self.current: Mapping[str, Role] = self._read()

    def refresh(self) -> bool:
        """True if the file has changed. If it has become invalid, the roles stay as they were."""
        if (fingerprint := self._fingerprint()) == self._seen:
            return False
        self._seen = fingerprint
        try:
            self.current = self._read()
        except FleetError as error:
            log.error("keeping the roles as they were", cause=error.message)
        return True

    def _read(self) -> Mapping[str, Role]:
        return (
            files.load_settings(Path(self._path)).read(UsersFile).users if self._path else {"admin": "admin"}
        )

    def _fingerprint(self) -> tuple[int, int, int] | None:
        try:
            found = os.stat(self._path or "")
        except OSError:
            return None
        return found.st_ino, found.st_mtime_ns, found.st_size

    def names(self) -> list[str]:
        self.refresh()
        return list(self.current)
