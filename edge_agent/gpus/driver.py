"""The agent's side of the sampler process: starts it, asks it, and never waits long for it."""

import asyncio
import contextlib
import importlib.util
import os
import signal
import sys
import time
from asyncio.subprocess import PIPE, Process
from pathlib import Path

import msgspec
from msgspec.structs import replace

from gpufleet.edge_agent.gpus.cards import GpuSurvey, NvmlPoll, judge
from gpufleet.edge_agent.storage.disk import write_atomically
from gpufleet.schemas.messages.link import Gpu

PATIENCE_S = 2.5
GIVE_UP_S = 120.0  # a healthy driver can take half a minute to start
FIRST_RETRY_S = 1.0
MAX_RETRY_S = 60.0
MAX_ANSWER_BYTES = 2**20
NO_ANSWER = "NVML does not answer"
MEMORY_FILE = "gpus.json"


def remembered(file: Path) -> tuple[Gpu, ...]:
    try:
        return msgspec.json.decode(file.read_bytes(), type=tuple[Gpu, ...])
    except (OSError, ValueError):
        return ()


async def look_once(patience_s: float) -> NvmlPoll:
    """For a check outside the agent. It saves nothing, and gives slow cards all of its patience."""
    driver, poll = Driver(Path(os.devnull)), NvmlPoll(error=NO_ANSWER)
    try:
        async with asyncio.timeout(patience_s):
            poll = await driver.ask()
            while any(card.hangs for card in poll.cards):
                await asyncio.sleep(FIRST_RETRY_S)
                poll = await driver.ask()
    except TimeoutError:
        pass
    finally:
        await driver.close()
    return poll


class Driver:
    """`file` is the file that keeps the last known cards across restarts."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._known = remembered(file)
        self._sampler: Process | None = None
        self._asking: asyncio.Task[NvmlPoll] | None = None
        self._asked_at = 0.0
        self._last = NvmlPoll()
        self._retry_at = 0.0
        self._retry_s = FIRST_RETRY_S

    async def poll(self) -> GpuSurvey:
        """Takes PATIENCE_S at most, and no time at all while a hang lasts."""
        if self._asking is None and time.monotonic() >= self._retry_at:
            self._asking, self._asked_at = asyncio.create_task(self.ask()), time.monotonic()
        if self._asking is not None:
            await asyncio.wait([self._asking], timeout=max(self._asked_at + PATIENCE_S - time.monotonic(), 0))
            if self._asking.done():
                self._last, self._asking = self._asking.result(), None
            elif not self._last.no_driver:  # a slow start of the sampler is no news of a driver
                self._last = NvmlPoll(error=NO_ANSWER)
        survey = judge(self._last, self._known)
        # A look is repeated while its sampler rests, but its events happened once.
        self._last = replace(self._last, cards=tuple(replace(card, xids=()) for card in self._last.cards))
        if survey.known != self._known:
            self._known = survey.known
            with contextlib.suppress(OSError):  # they are then known until the agent restarts
                self._file.parent.mkdir(parents=True, exist_ok=True)
                await asyncio.to_thread(write_atomically, self._file, msgspec.json.encode(survey.known))
        return survey

    async def close(self) -> None:
        if self._asking is not None:
            self._asking.cancel()
        with contextlib.suppress(TimeoutError):  # a process that is stuck in the kernel cannot be killed
            await asyncio.wait_for(self._end_sampler(), 0.5)

    async def ask(self) -> NvmlPoll:
        """One look, however long it takes, up to GIVE_UP_S."""
        try:
            async with asyncio.timeout(GIVE_UP_S):
                poll = await self._exchange()
        except TimeoutError:
            poll = NvmlPoll(error=NO_ANSWER)
        except (ValueError, ConnectionError):
            poll = NvmlPoll(error="the process that calls NVML ended")
        except OSError as error:
            poll = NvmlPoll(error=f"cannot start the process that calls NVML: {error.strerror}")
        # Without persistence mode a card takes seconds to wake, and would again for each new sampler.
        if not poll.outdated and any(card.hangs or not card.problem for card in poll.cards):
            self._retry_s = FIRST_RETRY_S
            return poll
        await self._end_sampler()  # waits for its end, so that stuck ones never pile up
        if not self._known and (poll.no_driver or poll == NvmlPoll()):
            self._retry_s = MAX_RETRY_S
        self._retry_at = time.monotonic() + (0 if poll.outdated else self._retry_s)
        self._retry_s = min(self._retry_s * 2, MAX_RETRY_S)
        return poll

    async def _exchange(self) -> NvmlPoll:
        if self._sampler is None:
            self._sampler = await asyncio.create_subprocess_exec(
                *_sampler_command(), stdin=PIPE, stdout=PIPE, limit=MAX_ANSWER_BYTES, start_new_session=True
            )
        assert self._sampler.stdin and self._sampler.stdout
        self._sampler.stdin.write(b"\n")
        return msgspec.json.decode(await self._sampler.stdout.readline(), type=NvmlPoll)

    async def _end_sampler(self) -> None:
        if (sampler := self._sampler) is None:
            return
        if sampler.returncode is None:
            # Not `sampler.kill()`, which may reap the process behind asyncio's back.
            with contextlib.suppress(ProcessLookupError):
                os.kill(sampler.pid, signal.SIGKILL)
        await sampler.wait()
        self._sampler = None


def _sampler_command() -> list[str]:
    """Isolated, so that no module of a user's is found, and without `site`, which costs memory."""
    spec = importlib.util.find_spec("pynvml")
    pynvml_folder = os.path.dirname(spec.origin or "") if spec else ""
    script = str(Path(__file__).with_name("sampler.py"))
    return [sys.executable, "-I", "-S", script, pynvml_folder, str(os.getpid())]
