"""Prints a fleet's telemetry. It needs only `pip install nats-py msgpack`, and none of gpufleet.

python watch_telemetry.py CONTEXT.json [--replay] [--count N]
"""

import argparse
import asyncio
import contextlib
import json
import os
import ssl
import sys
import time
from pathlib import Path

import msgpack
import nats

SUBJECT = "gpufleet.telemetry.*"
STREAM = "GPUFLEET_TELEMETRY"


async def connect(path):
    context = json.loads(path.read_bytes())

    def file(key):
        return str(path.parent / Path(context[key]).expanduser()) if context.get(key) else None

    async def report(error):
        print(f"NATS: {error}", file=sys.stderr)

    tls = None
    if file("ca") or file("cert"):
        tls = ssl.create_default_context(cafile=file("ca"))
        if file("cert"):
            tls.load_cert_chain(file("cert"), file("key"))
    return await nats.connect(
        context["url"].split(","),
        user=context.get("user") or None,
        password=context.get("password") or None,
        nkeys_seed=file("nkey"),
        tls=tls,
        inbox_prefix=context["inbox_prefix"],  # NATS lets an identity subscribe to its own inbox only
        max_reconnect_attempts=5,
        error_cb=report,
    )


def percent(value):
    return "unknown" if value is None else f"{value:.0f}%"


def describe(sample):
    clock = time.strftime("%H:%M:%S", time.localtime(sample["time"]))
    machine = sample["machine"] + (" (simulated)" if sample.get("simulated") else "")
    gpus = [f"GPU {gpu['index']} {percent(gpu['utilization'])}" for gpu in sample["gpus"]]
    instances = [f"{each['id']} CPU {percent(each['cpu_utilization'])}" for each in sample["instances"]]
    return "  ".join([clock, machine, *gpus, *instances])


async def watch(path, replay, count):
    client = await connect(path)
    if replay:
        subscription = await client.jetstream().subscribe(SUBJECT, stream=STREAM, ordered_consumer=True)
    else:
        subscription = await client.subscribe(SUBJECT)
    shown = 0
    async for message in subscription.messages:
        try:
            sample = msgpack.unpackb(message.data)
            if sample["v"] != 1:
                continue
            line = describe(sample)
        except (ValueError, TypeError, KeyError):
            continue
        print(line, flush=True)
        if (shown := shown + 1) == count:
            break
    await client.close()


def main():
    parser = argparse.ArgumentParser(description="Print a fleet's telemetry.")
    parser.add_argument(
        "context", type=Path, help="a nats context file, such as a local fleet's context.json"
    )
    parser.add_argument("--replay", action="store_true", help="start with the last hour")
    parser.add_argument("--count", type=int, help="stop after this many samples")
    arguments = parser.parse_args()
    try:
        with contextlib.suppress(KeyboardInterrupt):
            asyncio.run(watch(arguments.context, arguments.replay, arguments.count))
    except BrokenPipeError:  # as with `| head`
        os._exit(141)  # at once, or Python would flush again and complain
    except KeyError as key:
        sys.exit(f"the context {arguments.context} has no {key}")
    except (OSError, ValueError, nats.errors.Error) as error:
        sys.exit(f"cannot watch the fleet of {arguments.context}: {error}")


if __name__ == "__main__":
    main()
