"""Reading both streams of a log in the order in which they were written."""

import random
import struct

import pytest

from gpufleet.client.jobs.chunks import in_order
from gpufleet.edge_agent.logs import log_order, log_reader, stream_file
from gpufleet.edge_agent.logs.cap import LogLimits, LogTrimmer, save_limits
from gpufleet.schemas.messages.agent_api import MAX_LOG_CHUNK_BYTES
from gpufleet.schemas.units import MIB


def write(folder, pieces):
    """The three files of attempt 1, from pieces of stdout and of stderr by turns."""
    counts, records = [0, 0], []
    for at, piece in enumerate(pieces):
        records.append(struct.pack("<QQ", *counts))
        counts[at % 2] += len(piece)
    (folder / "1.order").write_bytes(b"".join(records[1:]))
    for at, stream in enumerate(["stdout", "stderr"]):
        (folder / f"1.{stream}").write_bytes(b"".join(pieces[at::2]))


def read(folder, offsets=(0, 0)):
    """All the answers' bytes, as a terminal would show them."""
    shown = b""
    for _ in range(100):
        chunk = log_reader.read_both(folder, 1, offsets, True)
        assert len(chunk.data) + len(chunk.stderr.data) == sum(chunk.turns) <= MAX_LOG_CHUNK_BYTES
        shown += b"".join(in_order(chunk))
        offsets = chunk.next, chunk.stderr.next
        if chunk.ended and chunk.stderr.ended:
            return shown
    raise AssertionError("the answers never end")


def numbered(count):
    return [b"%d\n" % number for number in range(count)]


@pytest.mark.parametrize("sizes", [(0, 1, 2), (1, 5, 100_000, 300_000)], ids=["many turns", "long turns"])
def test_every_byte_comes_once_and_in_order(tmp_path, sizes):
    dice = random.Random(1)
    pieces = [dice.randbytes(dice.choice(sizes)) for _ in range(40 if sizes[0] else 3 * log_order.MAX_TURNS)]
    write(tmp_path, pieces)
    assert read(tmp_path) == b"".join(pieces)


def test_a_switch_between_two_looks_at_the_sizes_keeps_its_place(tmp_path):
    write(tmp_path, [b"one\n", b"two\n"])
    looks = iter([(0, 4), (4, 4)])  # stdout was measured before both writes, and stderr after them
    switches = log_order.switches_after(tmp_path / "1.order", (0, 0), lambda: next(looks))
    assert log_order.turns((0, 0), switches, (4, 4), 100) == [4, 4]


def test_each_stream_can_begin_anywhere(tmp_path):
    write(tmp_path, numbered(8))
    assert read(tmp_path, (6, 2)) == b"3\n5\n6\n7\n"


@pytest.mark.parametrize(
    "order", [None, b"", b"half", b"\xff" * 16 * 20_000], ids=lambda order: len(order or "")
)
def test_without_a_sound_record_of_the_order_the_logs_are_still_whole(tmp_path, order):
    write(tmp_path, numbered(4))
    (tmp_path / "1.order").unlink()
    if order is not None:
        (tmp_path / "1.order").write_bytes(order)
    assert read(tmp_path) == b"0\n2\n1\n3\n"


def test_the_record_is_trimmed_and_pruned_with_its_logs(tmp_path):
    write(tmp_path, pieces := numbered(200_000))
    (tmp_path / "owner").write_text("alice")
    save_limits(tmp_path, LogLimits(stream_bytes=MIB, min_free_bytes=0))
    LogTrimmer(tmp_path).advance([(str(tmp_path), 1)])
    with stream_file.opened(tmp_path / "1.order") as order:
        assert order.size - order.start < 1.1 * MIB
    lines = read(tmp_path).splitlines(keepends=True)
    assert lines[-60_000:] == pieces[-60_000:] and sorted(lines) == sorted(pieces)
    for number in range(2, 6):
        (tmp_path / f"{number}.stdout").touch()
    log_reader.prune(tmp_path, 6)
    assert not list(tmp_path.glob("1.*"))
