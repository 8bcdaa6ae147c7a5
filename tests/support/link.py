"""Cuts and heals one machine's link to NATS in a local fleet, through a TCP proxy on loopback.

with Link(fleet, "gpu1") as link:  # restarts that machine's agent behind the proxy; its tasks run on
    link.cut()  # connections are dropped and new ones refused; or `link.stall()`
    link.restart_agent()  # kill -9, then start: `fleet.up()` would wait for the link, and bypass it
    link.heal()
"""

import asyncio
import contextlib
import os
import threading
from urllib.parse import urlsplit

import msgspec

from gpufleet.bus.context import load_context
from gpufleet.daemon import variable_for
from gpufleet.local import processes
from gpufleet.local.directory import Directory
from gpufleet.local.disk import write_json
from gpufleet.schemas.errors import FleetError
from tests.support.waiting import until


class Link:
    """`env` is added to the agent's environment. Leaving the block cuts the link for good."""

    def __init__(self, fleet, machine="gpu1", env=None):
        self._fleet, self._machine, self._env = fleet, machine, env or {}
        self._directory = Directory(fleet.dir)
        self._folder = self._directory.folder("agent", machine)
        self._context = load_context(self._folder / "context.json")
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._flowing = asyncio.Event()
        self._refusing = False
        self._writers = set()

    def __enter__(self):
        self._thread.start()
        self._server = self._run(asyncio.start_server(self._serve, "127.0.0.1", 0))
        url = f"nats://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        write_json(self._folder / "link.json", msgspec.structs.replace(self._context, url=url))
        self.heal()
        self.restart_agent()
        until(self._registered, what=f"{self._machine} to register through the proxy")
        return self

    def __exit__(self, *_):
        self._run(self._close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def cut(self):
        self._run(self._set(refusing=True, flowing=True))

    def stall(self):
        """Connections stay open, and what is sent arrives only after `heal`."""
        self._run(self._set(refusing=False, flowing=False))

    def heal(self):
        self._run(self._set(refusing=False, flowing=True))

    def restart_agent(self):
        self._fleet.kill("agent", self._machine)
        self.start_agent()

    def start_agent(self):
        """Starts it behind the proxy, and does not wait for it."""
        command = processes.gpufleet_command("agent", "--config", str(self._folder / "settings.json"))
        context = {variable_for("agent", "context"): str(self._folder / "link.json")}
        environment = os.environ | self._fleet.env | self._env | context
        self._directory.note(processes.spawn("agent", self._machine, command, self._folder, environment))

    def _registered(self):
        with contextlib.suppress(FleetError):
            return self._fleet.call_agent(self._machine, "status")["registered"]

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _set(self, *, refusing, flowing):
        self._refusing = refusing
        for writer in self._writers if refusing else ():
            writer.transport.abort()
        (self._flowing.set if flowing else self._flowing.clear)()

    async def _close(self):
        self._server.close()
        await self._set(refusing=True, flowing=True)
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})

    async def _serve(self, from_agent, to_agent):
        nats, ends = urlsplit(self._context.url), {to_agent}
        with contextlib.suppress(OSError):
            from_nats, to_nats = await asyncio.open_connection(nats.hostname, nats.port)
            ends.add(to_nats)
            if not self._refusing:
                self._writers |= ends
                await asyncio.gather(self._copy(from_agent, to_nats), self._copy(from_nats, to_agent))
        self._writers -= ends
        for end in ends:
            end.close()

    async def _copy(self, reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(2**16):
                await self._flowing.wait()
                writer.write(data)
                await writer.drain()
