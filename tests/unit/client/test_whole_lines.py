"""Unbuffered output arrives in parts of lines, and another instance's output must not land between them."""

from gpufleet.client.jobs.chunks import HOLD_S, WholeLines


def taken(lines, pieces, now):
    ready = lines.take(pieces, now)
    return b"".join(ready[::2]), b"".join(ready[1::2])


def test_the_start_of_a_line_waits_for_its_end():
    lines = WholeLines()
    assert taken(lines, [b"one\nepoch 6", b"warn"], 0) == (b"one\n", b"")
    assert taken(lines, [b" loss"], 0.1) == (b"", b"")
    assert taken(lines, [b" 0.5\nepoch 7", b"ing\n"], 0.2) == (b"epoch 6 loss 0.5\n", b"warning\n")
    assert lines.held == [b"epoch 7", b""]


def test_a_line_that_does_not_end_is_shown_after_a_while():
    lines = WholeLines()
    assert taken(lines, [b".", b"\r10%\r20%"], 0) == (b"", b"\r10%\r")
    assert taken(lines, [b"."], HOLD_S / 2) == (b"", b"")
    assert taken(lines, [], HOLD_S) == (b"..", b"20%")


def test_a_line_that_ends_late_is_whole_and_the_next_waits_anew():
    lines = WholeLines()
    lines.take([b"a"], 0)
    assert taken(lines, [b"b\nc"], 5 * HOLD_S) == (b"ab\n", b"")
