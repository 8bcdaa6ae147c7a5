"""Collects the answers to `checkup`, the one verb that every coordinator answers."""

import asyncio
import contextlib
import time

import nats.errors
import orjson

from gpufleet.bus import subjects
from gpufleet.bus.caller import Requester
from gpufleet.bus.connection import Unreachable, subscribed
from gpufleet.client.values import typed
from gpufleet.schemas.errors import FleetError
from gpufleet.schemas.messages.checkup import Checkup

TIMEOUT_S = 7.0


async def gather_checkups(fleet: Requester, expected: set[str]) -> list[tuple[Checkup, float]]:
    answers: dict[str, tuple[Checkup, float]] = {}
    inbox = fleet.client.new_inbox()
    with contextlib.suppress(TimeoutError, nats.errors.Error, Unreachable):
        async with subscribed(fleet.client, inbox) as subscription, asyncio.timeout(TIMEOUT_S):
            sent_at = time.time()
            await fleet.client.publish(subjects.api(fleet.user, "checkup"), b"{}", reply=inbox)
            while not expected or expected - answers.keys():
                if not (body := (await subscription.next_msg(TIMEOUT_S)).data):
                    break  # NATS sends an empty message when nobody listens
                if error := (reply := orjson.loads(body)).get("error"):
                    raise FleetError(**error)
                checkup = typed(reply, Checkup)
                offset_s = (checkup.asked_at - sent_at + checkup.answered_at - time.time()) / 2
                answers[checkup.coordinator] = checkup, offset_s
    return [answers[name] for name in sorted(answers)]
