"""Connecting to NATS: once for a command, for ever for a daemon."""

import asyncio
import contextlib
import logging
import ssl
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any

import nats.errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from gpufleet.bus.context import Context
from gpufleet.bus.read_pause import PacedParser
from gpufleet.schemas.errors import FleetError

# nats-py's defaults would take four minutes to notice a dead link, and give up after 60 reconnects.
PING_INTERVAL_S = 5
# A coordinator is near its servers, and the whole fleet waits while it holds on to a dead one.
NEAR_PING_INTERVAL_S = 2
RECONNECT_WAIT_S = 0.5
MAX_BACKOFF_S = 5.0
# nats-py would parse thousands in one turn of the loop, and a lease's renewal takes several turns.
MESSAGES_PER_TURN = 1024

OnError = Callable[[Exception], Awaitable[None]]


class Unreachable(FleetError):
    """The bus, or whoever should answer on it, cannot be reached."""

    def __init__(self, message: str) -> None:
        super().__init__("unavailable", message)


class _Client(Client):
    async def _process_msg(self, *message: Any) -> None:
        self._pings_outstanding = 0  # the link lives, though its pong may wait behind a backlog
        # Anyone can send a subject that is not UTF-8. nats-py would stop reading, and look connected.
        with contextlib.suppress(UnicodeDecodeError):
            await super()._process_msg(*message)
        if self.stats["in_msgs"] % MESSAGES_PER_TURN == 0:
            await asyncio.sleep(0)

    async def _attempt_reconnect(self) -> None:
        # nats-py first closes politely, which under TLS waits 30 s for a server that has lost its power.
        if writer := getattr(self._transport, "_bare_io_writer", None):
            writer.transport.abort()
        await super()._attempt_reconnect()

    async def _flush_pending(self, force_flush: bool = False) -> None:
        # Behind a full buffer a publish waits here, and nats-py swallows its cancellation.
        task = asyncio.current_task() if force_flush else None
        cancellations = task.cancelling() if task else 0
        await super()._flush_pending(force_flush)
        if task and task.cancelling() > cancellations:
            raise asyncio.CancelledError

    async def request(self, *arguments: Any, **options: Any) -> Msg:
        # Python 3.11's wait_for swallows a cancellation that comes with the reply. A loop that makes
        # requests would then run on, and whoever waits for its end would hang.
        task = asyncio.current_task()
        assert task is not None
        cancellations = task.cancelling()
        reply = await super().request(*arguments, **options)
        if task.cancelling() > cancellations:
            raise asyncio.CancelledError
        return reply


async def _ignore(_error: Exception) -> None:
    pass


async def connect(
    context: Context, name: str, on_error: OnError = _ignore, *, near: bool = False, **callbacks: Any
) -> Client:
    """Tries each server, and fails at once if none answers. Once connected, it reconnects for ever."""
    client = _Client()
    client._ps = PacedParser(client)
    causes: deque[Exception] = deque(maxlen=32)  # nats-py itself ends with "no servers available"

    async def note(error: Exception) -> None:
        causes.append(error)
        await on_error(error)

    try:
        await client.connect(
            servers=[url.strip() for url in context.url.split(",")],
            name=name,
            user=context.user or None,
            password=context.password or None,
            nkeys_seed=context.nkey or None,
            user_credentials=context.creds or None,
            tls=_tls(context),
            inbox_prefix=context.inbox_prefix or "_INBOX",
            connect_timeout=3,
            ping_interval=NEAR_PING_INTERVAL_S if near else PING_INTERVAL_S,
            max_reconnect_attempts=1,
            reconnect_time_wait=0,
            error_cb=note,
            **callbacks,
        )
    except (OSError, ValueError, nats.errors.Error) as error:
        cause = causes[0] if causes else error
        if any("authorization" in str(each).lower() for each in (error, *causes)):
            message = f"NATS at {context.url} refused the credentials; ask an admin for a new context"
            raise FleetError("forbidden", message) from None
        detail = getattr(cause, "strerror", None) or str(cause) or "no answer"
        raise Unreachable(f"cannot reach NATS at {context.url}: {detail}") from None
    client.options.update(max_reconnect_attempts=-1, reconnect_time_wait=RECONNECT_WAIT_S)
    return client


async def close(client: Client) -> None:
    """Sends what is buffered if it can, and never hangs on a dead link."""
    with contextlib.suppress(OSError, nats.errors.Error):
        await asyncio.wait_for(client.close(), 2)


async def publish(client: Client, subject: str, body: bytes) -> bool:
    """Publishes now or not at all: nats-py would buffer it and deliver it late."""
    if not client.is_connected:
        return False
    await client.publish(subject, body)
    return True


@contextlib.asynccontextmanager
async def subscribed(
    client: Client, subject: str, handle: Callable[[Msg], Awaitable[None]]
) -> AsyncIterator[Subscription]:
    async def call(message: Msg) -> None:  # nats-py refuses a lambda
        await handle(message)

    subscription = await client.subscribe(subject, cb=call)
    try:
        yield subscription
    finally:
        with contextlib.suppress(nats.errors.Error):
            await subscription.unsubscribe()


async def stay_connected(
    context: Context,
    name: str,
    serve: Callable[[Client], Coroutine[Any, Any, None]],
    *,
    quiet: bool = False,
    near: bool = False,
) -> None:
    """Runs `serve` until it returns. If the server closes the connection for good, starts both anew.

    `quiet` is for a second connection of one process, whose outages the first one logs.
    """
    outage = _Outage(context.url, quiet)
    backoff_s = 0.1
    while True:
        closed = asyncio.Event()

        async def on_closed(closed: asyncio.Event = closed) -> None:
            closed.set()

        try:
            client = await connect(
                context, name, outage.note, near=near, closed_cb=on_closed, reconnected_cb=outage.end
            )
        except FleetError as error:
            await outage.note(error)
        else:
            backoff_s = 0.1
            await outage.end()
            if await _serve_until(closed, client, serve):
                return
        await asyncio.sleep(backoff_s)
        backoff_s = min(backoff_s * 2, MAX_BACKOFF_S)


async def _serve_until(
    closed: asyncio.Event, client: Client, serve: Callable[[Client], Coroutine[Any, Any, None]]
) -> bool:
    serving, closing = asyncio.create_task(serve(client)), asyncio.create_task(closed.wait())
    try:
        done, _ = await asyncio.wait([serving, closing], return_when=asyncio.FIRST_COMPLETED)
        if serving not in done or client.is_closed:
            return False
        serving.result()
        return True
    finally:
        serving.cancel()
        closing.cancel()
        await asyncio.gather(serving, closing, return_exceptions=True)
        await close(client)


class _Outage:
    """Logs the start and the end of an outage, and none of the retries between."""

    def __init__(self, url: str, quiet: bool) -> None:
        import structlog  # here, because commands connect too and it is slow to import

        self._log = (
            structlog.wrap_logger(structlog.ReturnLogger()) if quiet else structlog.get_logger(url=url)
        )
        self._down = False

    async def note(self, error: Exception) -> None:
        if not isinstance(error, OSError | FleetError | nats.errors.StaleConnectionError):
            if not self._down:
                self._log.warning("error on the bus", cause=repr(error))
        elif not self._down:
            self._down = True
            self._log.warning("cannot reach NATS; retrying until it answers", cause=str(error))

    async def end(self) -> None:
        self._down = False
        self._log.info("connected to NATS")


def _tls(context: Context) -> ssl.SSLContext | None:
    if not (context.ca or context.cert):
        return None
    logging.getLogger("asyncio").addFilter(_is_news)
    tls = ssl.create_default_context(cafile=context.ca or None)
    if context.cert:
        tls.load_cert_chain(context.cert, context.key or None)
    return tls


def _is_news(record: logging.LogRecord) -> bool:
    """The way that nats-py starts TLS makes asyncio warn whenever such a connection closes."""
    return not str(record.msg).startswith("returning true from eof_received()")
