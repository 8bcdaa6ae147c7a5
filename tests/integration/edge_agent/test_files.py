"""The journal's format, and the reading of log files."""

import subprocess
import sys

import pytest

from gpufleet.edge_agent.logs.log_reader import read_chunk, tail_offset
from gpufleet.edge_agent.storage.journal import MIN_COMPACT_BYTES, Journal, read_table
from gpufleet.schemas.messages.agent_api import MAX_LOG_CHUNK_BYTES
from tests.support.checkout import CHECKOUT


def test_a_journal_cut_anywhere_holds_whole_batches_and_takes_more(tmp_path, monkeypatch):
    monkeypatch.setattr("gpufleet.edge_agent.storage.journal.ERASE_INTERVAL_S", 1e9)
    path = tmp_path / "journal"
    journal = Journal(path)
    journal.write({})
    tables = {0: {}}
    for batch in [{"a": b"1", "b": b"2"}, {"a": None, "c": b"3"}, {"b": b"4", "c": None}]:
        journal.write(batch)
        tables[path.stat().st_size] = dict(journal.table)
    journal.close()
    whole = path.read_bytes()
    assert tables[len(whole)] == {"b": b"4"}
    for size in range(len(whole) + 1):
        path.write_bytes(whole[:size])
        expected = tables[max(end for end in tables if end <= size)]
        reopened = Journal(path)
        reopened.write({"z": b"9"})
        reopened.close()
        assert read_table(path) == (expected | {"z": b"9"}, 0)


def test_a_flipped_byte_costs_one_line(tmp_path):
    journal = Journal(path := tmp_path / "journal")
    for key in "abc":
        journal.write({key: key.encode() * 20})
    journal.close()
    path.write_bytes(path.read_bytes().replace(b"b" * 20, b"b" * 19 + b"x"))
    assert read_table(path) == ({"a": b"a" * 20, "c": b"c" * 20}, 1)


def test_a_journal_does_not_grow_with_its_history(tmp_path):
    journal = Journal(path := tmp_path / "journal")
    for number in range(500):
        journal.write({f"{number}": b"x" * 10_000, f"{number - 1}": None})
    journal.close()
    assert path.stat().st_size < 1.2 * MIN_COMPACT_BYTES
    assert list(read_table(path)[0]) == ["499"]


def test_changes_that_could_not_be_written_are_saved_by_the_next_write(tmp_path):
    journal = Journal(path := tmp_path / "later" / "journal")
    with pytest.raises(OSError):
        journal.write({"a": b"1"})
    path.parent.mkdir()
    journal.write({})
    journal.close()
    assert read_table(path) == ({"a": b"1"}, 0)


@pytest.mark.parametrize(
    "text", [b"", b"\n", b"a", b"a\n\nb", b"a\nb\nc\n", (b"x" * 40_000 + b"\n") * 6], ids=len
)
@pytest.mark.parametrize("lines", [0, 1, 2, 5, 100])
def test_a_tail_is_the_last_lines(tmp_path, text, lines):
    (path := tmp_path / "log").write_bytes(text)
    expected = b"".join(text.splitlines(keepends=True)[-lines:]) if lines else b""
    assert text[tail_offset(path, lines) :] == expected


def test_only_the_last_chunk_of_an_ended_attempt_says_so(tmp_path):
    (path := tmp_path / "log").write_bytes(b"\xff" * (MAX_LOG_CHUNK_BYTES + 1))
    first = read_chunk(path, 0, True)
    last = read_chunk(path, first.next, True)
    assert (len(first.data), first.ended, last.data, last.ended) == (
        MAX_LOG_CHUNK_BYTES,
        False,
        b"\xff",
        True,
    )
    assert not read_chunk(path, first.next, False).ended


def test_the_keeper_needs_only_the_standard_library():
    root = CHECKOUT
    subprocess.run(
        [sys.executable, "-S", "-E", "-c", "import gpufleet.edge_agent.keeper.main"], cwd=root, check=True
    )
