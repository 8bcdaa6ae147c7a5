"""A job for tests of `forward`: HTTP and WebSockets on the port in argv[1], and plain TCP on argv[2]."""

import asyncio
import hashlib
import os
import random
import sys

from aiohttp import web

MIB = 2**20
sent_mib = 0


def block(number):
    return random.Random(number).randbytes(MIB)


async def state(_request):
    return web.json_response({"attempt": os.environ["GPUFLEET_ATTEMPT"], "sent_mib": sent_mib})


async def download(request):
    global sent_mib
    response = web.StreamResponse()
    await response.prepare(request)
    for number in range(int(request.query["mib"])):
        await response.write(block(number))
        sent_mib = number + 1
    return response


async def echo(request):
    link = web.WebSocketResponse()
    await link.prepare(request)
    async for message in link:
        await link.send_bytes(message.data)
    return link


async def digest_at_the_end(reader, writer):
    try:
        writer.write(hashlib.sha256(await reader.read()).digest())
    except ConnectionResetError:
        print("reset", flush=True)
    writer.close()


async def main():
    app = web.Application()
    app.add_routes([web.get("/", state), web.get("/download", download), web.get("/echo", echo)])
    runner = web.AppRunner(app)
    await runner.setup()
    await asyncio.start_server(digest_at_the_end, "127.0.0.1", int(sys.argv[2]), backlog=512)
    await web.TCPSite(runner, "127.0.0.1", int(sys.argv[1])).start()
    await asyncio.Future()


if __name__ == "__main__":
    asyncio.run(main())
