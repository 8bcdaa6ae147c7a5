"""Searches for values where they must not lie."""

import contextlib

from nats.js.errors import NotFoundError


def files_with(folder, *values):
    found = []
    for path in folder.rglob("*"):
        with contextlib.suppress(FileNotFoundError):  # the servers are running
            if path.is_file() and any(value.encode() in path.read_bytes() for value in values):
                found.append(str(path.relative_to(folder)))
    return found


async def all_messages(jetstream):
    """Every message of every stream, since the files of a stream are compressed."""
    bodies = []
    for stream in await jetstream.streams_info():
        sequence = 1
        with contextlib.suppress(NotFoundError):
            while sequence <= stream.state.last_seq:
                message = await jetstream.get_msg(stream.config.name, seq=sequence, subject=">", next=True)
                bodies.append(message.data or b"")
                sequence = message.seq + 1
    return b"\n".join(bodies)
