"""The nats CLI's cookbook, sent by a program on nats.go."""

import asyncio
import base64
import contextlib

import pytest

from tests.support import cookbook, go


class Client:
    def __init__(self, program):
        self.program = program

    @contextlib.asynccontextmanager
    async def start(self, command, verb, *arguments):
        arguments = [command.context, verb, command.subject, *arguments]
        process = await asyncio.create_subprocess_exec(
            self.program, *arguments, stdout=asyncio.subprocess.PIPE, limit=2**22
        )

        async def receive():
            line = await process.stdout.readline()
            assert line, f"the client ended on {command.subject}"
            return base64.b64decode(line)

        try:
            yield receive
        finally:
            if verb != "request" and process.returncode is None:
                process.kill()
            await process.communicate()

    async def request(self, command):
        async with self.start(command, "request", command.body) as receive:
            return await receive()

    @contextlib.asynccontextmanager
    async def listen(self, command):
        arguments = ["replay", command.stream, command.since] if command.stream else ["sub"]
        async with self.start(command, *arguments) as receive:
            await receive()  # it listens
            yield receive


@pytest.mark.timeout(900)  # the first run fetches Go and compiles its library
async def test_every_recipe_works(make_fleet):
    client = Client(go.build_client())
    await cookbook.follow(make_fleet(coordinators=1, env=cookbook.FLEET_ENV).up(), client)
