"""The least that a nats-py script can do to list the jobs: the measure of `gpufleet jobs`."""

import asyncio
import json
import os

import nats


async def main():
    with open(os.environ["GPUFLEET_CONTEXT"]) as file:
        context = json.load(file)
    client = await nats.connect(
        context["url"],
        user=context["user"],
        password=context["password"],
        inbox_prefix=context["inbox_prefix"],
    )
    print((await client.request("gpufleet.api.admin.jobs", b"{}", 5)).data.decode())
    await client.close()


asyncio.run(main())
