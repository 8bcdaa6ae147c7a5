"""The JetStream streams. The leader creates them, and updates them to match its settings."""

from nats.aio.client import Client
from nats.js import JetStreamContext
from nats.js.api import StoreCompression, StreamConfig
from nats.js.errors import NotFoundError

from gpufleet.bus import subjects
from gpufleet.schemas.inputs.config import StreamLimits

TELEMETRY_STREAM = "GPUFLEET_TELEMETRY"
SAMPLES_STREAM = "GPUFLEET_USAGE_SAMPLES"
MINUTES_STREAM = "GPUFLEET_USAGE_MINUTES"
ARCHIVE_STREAM = "GPUFLEET_ARCHIVE"
TAILS_STREAM = "GPUFLEET_TAILS"
# Every stream except the upload buckets. Add each new one: machines may read any stream that is not listed.
STREAMS = (TELEMETRY_STREAM, SAMPLES_STREAM, MINUTES_STREAM, ARCHIVE_STREAM, TAILS_STREAM)

TELEMETRY_AGE_S = 3600
SAMPLES_AGE_S = 86400
TAILS_PER_SUBJECT = 4  # more than one, so that a stray message does not replace a tail
MAX_READERS_CONSUMERS = 1000
# The archive keeps one message for each subject, because a new leader may archive a job a second time.
_PER_SUBJECT = {TAILS_STREAM: TAILS_PER_SUBJECT, ARCHIVE_STREAM: 1}


async def ensure_streams(client: Client, limits: StreamLimits) -> None:
    telemetry, *others = _configs(limits)
    # The readers' copy sends no acknowledgements: a machine could aim them at any subject in that account.
    copy = telemetry.evolve(no_ack=True, max_consumers=MAX_READERS_CONSUMERS)
    await ensure_stream(client.jetstream(prefix=subjects.REPLAY_API), copy)
    for config in (*others, telemetry):  # telemetry last: once it exists, all of them do
        await ensure_stream(client.jetstream(), config)


def _configs(limits: StreamLimits) -> list[StreamConfig]:
    return [
        StreamConfig(
            name=name,
            subjects=[subject],
            max_age=age_s,
            max_bytes=size,
            max_msgs_per_subject=_PER_SUBJECT.get(name, -1),
            num_replicas=limits.replicas,
            compression=StoreCompression.S2,
            allow_direct=False,  # a direct get sends stored bytes to any reply subject
            # An acknowledgement, {"seq": N}, is also a valid request to purge or to delete a message.
            deny_purge=True,
            deny_delete=True,
        )
        for name, subject, age_s, size in [
            (TELEMETRY_STREAM, f"{subjects.TELEMETRY}.*", TELEMETRY_AGE_S, limits.telemetry_size),
            (SAMPLES_STREAM, f"{subjects.USAGE}.*.samples.>", SAMPLES_AGE_S, limits.samples_size),
            (MINUTES_STREAM, f"{subjects.USAGE}.*.minutes.>", limits.minutes_age, limits.minutes_size),
            (ARCHIVE_STREAM, f"{subjects.ARCHIVE}.>", 0, limits.archive_size),
            (TAILS_STREAM, f"{subjects.TAIL}.>", 0, limits.tails_size),
        ]
    ]


async def ensure_stream(jetstream: JetStreamContext, config: StreamConfig) -> None:
    try:
        await jetstream.update_stream(config)
    except NotFoundError:
        await jetstream.add_stream(config)
