"""What `top` shows of a made-up fleet, and what its keys do."""

import re

import pytest
from msgspec.structs import replace
from rich.cells import cell_len

from gpufleet.client.watcher import Picture
from gpufleet.schemas.messages.link import Outsider
from gpufleet.top import frame as framing
from gpufleet.top import hardware
from gpufleet.top.board import board_of
from gpufleet.top.controls import VIEWS, Controls, keys_in, pressed
from tests.support.made_up_picture import NOW, picture


def seen(made, typed="", width=80, height=24, now=NOW, **chosen):
    board = board_of(made, now)
    shown = framing.frame(board, Controls(**chosen), width, height)
    for key in keys_in(typed):
        shown = framing.frame(board, pressed(shown.controls, key, shown.page), width, height)
    return "\n".join(line.plain for line in shown.lines)


def machines_in(text):
    return [int(number) for number in re.findall(r"gpu(\d+)\.lab\*", text)]


def awkward():
    made = picture(12)
    name = "名前\x1b]0;x\x07\r\n\x9b[bold]\u202e" * 3
    made.machines[0].name = made.machines[0].pool = made.jobs[0].name = made.jobs[0].user = name
    made.machines[0].problems = [name]
    made.machines[0].gpus[0].outsiders = (Outsider(pid=1, user=name, name=name), Outsider(pid=2))
    made.machines[0].gpus[1].utilization = made.machines[0].gpus[1].memory_total = None
    made.machines[4].gpus = []
    sample = made.samples["gpu2.lab"]
    sample.gpus[0] = replace(sample.gpus[0], utilization=float("nan"), power=float("inf"))
    made.jobs[-1].reason = made.problem = name
    return made


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize(("width", "height"), [(1, 1), (20, 5), (80, 24), (121, 16), (250, 70)])
def test_any_fleet_fills_any_window_exactly_and_with_text_only(view, width, height):
    for made in (awkward(), Picture(problem="no leader"), Picture(listed_at=NOW)):
        for typed in ("", "G?"):
            lines = seen(made, typed, width, height, view=view).split("\n")
            assert [cell_len(line) for line in lines] == [width] * height
            assert all(line.isprintable() for line in lines)


def test_control_characters_are_spelt_out():
    assert r"名前\x1b]0;x\x07\r\n\x9b[bold]\u202e" in seen(awkward(), "1", width=200)


def test_a_gpus_row_has_its_bars_and_its_holder():
    made = picture(4)
    sample = made.samples["gpu1.lab"]
    sample.gpus[0] = replace(sample.gpus[0], utilization=50, memory_used=80 * 2**30, temperature=61)
    made.machines[0].gpus[0].jobs = ["1", "9999"]
    made.jobs[0].name, made.jobs[0].user = "train", "nlp"
    assert re.search(r"  0  ■■■···  50%  ■■■■■■   80G/80G +61°  nlp train #1 *\n +\? #9999", seen(made))


def test_the_summary_counts_the_whole_fleet_whatever_the_filter():
    made = picture(40)
    working = [gpu for each in made.machines if each.state == "ready" for gpu in each.gpus]
    free = sum(gpu.state == "free" and gpu.machine != "gpu12.lab" for gpu in working)
    text = seen(made, "/gpu3\r", width=120)
    assert f" {sum(gpu.state == 'busy' for gpu in working)}/268 " in text
    assert f"{free} free  1 outside  1 quarantined  8 silent" in text
    assert "38 ready  1 silent  1 draining" in text and "3 waiting  1 idle" in text and "* simulated" in text


@pytest.mark.parametrize(
    ("words", "machines", "note"),
    [
        ("GUEST", [3], "outside: guest python pid 48113 9G"),
        ("quarantined", [2], "quarantined: Xid 79: fell off the bus"),
        ("#7", [3], "sweep-lr #7"),
        ("idle", [4], "idle "),
        ("silent", [7], "gpu7.lab*  silent"),
        ("rack=r1 4090", [12], "gpu12.lab*  draining"),
        ("guest h100", [], 'Nothing here matches "guest h100"'),
    ],
)
def test_a_filter_keeps_what_has_every_word(words, machines, note):
    text = seen(picture(12), f"1/{words}\r", width=100)
    assert machines_in(text) == machines and note in text and f"Filter: {words}" in text


def test_typing_a_filter_takes_letters_that_are_otherwise_keys():
    assert "Filter: q1s" in seen(picture(4), "/xy\x15q1sé\x7f")
    assert seen(picture(4), "/gpu2\r\x1b") == seen(picture(4), "/gpu2\x1b") == seen(picture(4))


def test_the_queue_gives_reasons_and_puts_priority_first():
    made = picture(4)
    made.jobs[-1].priority = 5
    assert re.findall(r"waiting for \d (\w+) GPUs", seen(made)) == ["4090", "h100", "a100"]


def test_paging_passes_every_machine_in_order_and_stops_at_the_ends():
    made = picture(30)
    pages = [machines_in(seen(made, "\x1b[6~" * number)) for number in range(5)]
    assert list(dict.fromkeys(number for page in pages for number in page)) == list(range(1, 31))
    assert machines_in(seen(made, "Gjjk"))[-1] == 29 and machines_in(seen(made, "kk\x1bOB"))[0] == 2


def test_a_gpu_never_shows_without_its_machine():
    assert machines_in(seen(picture(4), "jjj"))[0] == 1


def test_sorting_by_free_gpus_puts_the_emptiest_first():
    made = picture(5)
    for machine in made.machines:
        for gpu in machine.gpus:
            gpu.state = "free" if machine.name == "gpu4.lab" else "busy"
    assert machines_in(seen(made, "2ss")) == [4, 1, 2, 3, 5]


def test_of_a_thousand_machines_only_those_in_sight_are_drawn(monkeypatch):
    drawn, marks = [], hardware._marks
    monkeypatch.setattr(hardware, "_marks", lambda host: drawn.append(host) or marks(host))
    text = seen(picture(1000), offset=5000)
    assert machines_in(text)[-1] == 1000 and "-1000 of 1000" in text
    assert len(drawn) == len(machines_in(text)) >= 10


def test_old_data_is_called_stale_and_old_readings_are_not_shown():
    made = picture(4)
    assert "STALE" not in seen(made, now=NOW + 5)
    assert "STALE for 1m: the leader is slow" in seen(made, now=NOW + 60)
    text = seen(replace(made, status=None, problem="lost the connection", samples={}), now=NOW + 7)
    assert "no leader answers" in text and "STALE for 7s: lost the connection" in text and "%" not in text
    assert "NO DATA: none leads" in seen(Picture(problem="none leads"))
