"""Imports nats-py without aiohttp, which doubles its import time and serves only `ws://` addresses.

nats-py treats aiohttp as optional. So it is told that there is none, and then given a stand-in that
imports the real one on first use. Import this module before `nats`.
"""

import importlib
import sys
import threading
from typing import Any


class _RefuseAiohttp:
    """An import hook. Other threads of the program can import aiohttp meanwhile."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == "aiohttp" and threading.get_ident() == self._thread:
            raise ModuleNotFoundError(name)


class _LazyModule:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(importlib.import_module(self._name), attribute)


sys.meta_path.insert(0, _hook := _RefuseAiohttp())
try:
    _transport = vars(importlib.import_module("nats.aio.transport"))
finally:
    sys.meta_path.remove(_hook)
_transport |= {name: _LazyModule(name) for name in ("aiohttp", "multidict") if _transport[name] is None}
