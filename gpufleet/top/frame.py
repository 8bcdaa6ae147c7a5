"""The whole screen, from a board, the user's choices and a size."""

import re
from typing import NamedTuple

from rich.text import Text

from gpufleet.client.watcher import mean
from gpufleet.top import hardware, summary, work
from gpufleet.top.board import Board, filtered
from gpufleet.top.controls import KEYS, VIEWS, Controls
from gpufleet.top.lines import Pane, ends, fit, joined, span
from gpufleet.top.styles import FAINT, HELD, STRONG, WARNING

MOST_GPUS_IN_DETAIL = 64
OF_MACHINES = VIEWS[:3]
HINTS = [("q", "quit"), ("?", "help"), ("/", "filter"), ("1-5", "view"), ("↑↓", "scroll")]


class Frame(NamedTuple):
    lines: list[Text]
    controls: Controls  # with the view that was shown, and an offset within its rows
    page: int


def frame(board: Board, controls: Controls, width: int, height: int) -> Frame:
    """Exactly `height` lines of `width` cells. A short screen omits the totals and the queue."""
    view = controls.view or _default_view(board)
    shown = _sorted(filtered(board, controls.filter), controls.order)
    above = summary.title(board, width)
    if height >= 16 and board.picture.listed_at is not None:
        air = [Text()] * (height >= 36)
        above += air + summary.totals(board, width) + air
    pane = _help_pane() if controls.helping else _pane(shown, view, width)
    room = max(height - len(above) - 3, 1)
    below: list[Text] = []
    if view != "queue" and shown.waiting and height >= 20 and not controls.helping:
        below = _queue(shown, width, most=max(height // 8, room - max(pane.rows, 1) - 2))
        room -= len(below)
    offset = 0 if controls.helping else max(min(controls.offset, pane.rows - room), 0)
    last = min(offset + room, pane.rows)
    body = [pane.draw(index) for index in range(offset, last)] or [_nothing(board, controls, pane)]
    if offset and pane.draw_first and room > 1:
        body[0] = pane.draw_first(offset)
    place = span(f" {offset + 1}-{last} of {pane.rows} ", FAINT) if pane.rows > room else Text()
    lines = [*above, ends(_tabs(view), place, width, "─"), pane.heading, *body, *below]
    lines += [Text()] * height
    lines[height - 1 :] = [_last_line(controls, view, width)]
    settled = controls._replace(
        view=view if board.hosts else controls.view, offset=controls.offset if controls.helping else offset
    )
    return Frame([fit(line, width) for line in lines], settled, max(room - 1, 1))


def sheet(board: Board, controls: Controls, width: int) -> list[Text]:
    """Every row once, for a pipe."""
    view = controls.view or _default_view(board)
    shown = _sorted(filtered(board, controls.filter), controls.order)
    pane = _pane(shown, view, width)
    body = [pane.draw(index) for index in range(pane.rows)] or [_nothing(board, controls, pane)]
    lines = [*summary.title(board, width), *summary.totals(board, width), Text(), pane.heading, *body]
    if view != "queue" and shown.waiting:
        lines += _queue(shown, width, most=len(shown.waiting))
    return [fit(line, width) for line in lines]


def _default_view(board: Board) -> str:
    return "gpus" if sum(len(host.cards) or 1 for host in board.hosts) <= MOST_GPUS_IN_DETAIL else "machines"


def _sorted(board: Board, order: str) -> Board:
    hosts, running = board.hosts, board.running
    if order == "load":
        hosts = sorted(hosts, key=lambda host: -(mean(card.utilization for card in host.cards) or 0))
        running = sorted(running, key=lambda each: -(each.utilization or 0))
    elif order == "free":
        hosts = sorted(hosts, key=lambda host: -sum(card.state == "free" for card in host.cards))
    else:
        hosts = sorted(hosts, key=lambda host: name_order(host.view.name))
    return board._replace(hosts=hosts, running=running)


def name_order(name: str) -> list[str | int]:
    """Puts `gpu2` before `gpu10`."""
    return [int(part) if odd % 2 else part for odd, part in enumerate(re.split("([0-9]+)", name))]


def _pane(board: Board, view: str, width: int) -> Pane:
    if view == "jobs":
        return work.job_pane(board.running, board.now, width)
    if view == "queue":
        return work.queue_pane(board.waiting, board.now, width)
    panes = {"gpus": hardware.gpu_pane, "machines": hardware.machine_pane, "map": hardware.map_pane}
    return panes[view](board.hosts, width)


def _help_pane() -> Pane:
    lines = [span(f" {keys:20}", STRONG) + span(meaning) for keys, meaning in KEYS]
    lines += [Text(), span(" A mark for each GPU:", FAINT), span(" ") + hardware.legend()]
    return Pane(span(" Any key closes this help.", FAINT), len(lines), lines.__getitem__, "")


def _nothing(board: Board, controls: Controls, pane: Pane) -> Text:
    if board.picture.listed_at is None:
        return span(" Waiting for a leader.")
    return span(
        f' Nothing here matches "{controls.filter}".' if controls.filter.strip() else f" {pane.when_empty}"
    )


def _queue(board: Board, width: int, most: int) -> list[Text]:
    pane = work.queue_pane(board.waiting, board.now, width)
    count = min(pane.rows, most)
    more = span(f" {count} of {pane.rows} ", FAINT) if count < pane.rows else Text()
    rule = ends(span("─", FAINT) + span(" Queue ", STRONG), more, width, "─")
    return [rule, pane.heading, *map(pane.draw, range(count))]


def _tabs(chosen: str) -> Text:
    line = span("─", FAINT)
    for number, view in enumerate(VIEWS, 1):
        name = "GPUs" if view == "gpus" else view.title()
        if view == chosen:
            line += span(f" {number} {name} ", f"bold reverse {HELD}")
        else:
            line += span(f" {number} ", FAINT) + span(f"{name} ")
    return line


def _last_line(controls: Controls, view: str, width: int) -> Text:
    if controls.typing:
        typed = (
            span(" Filter: ", WARNING) + span(controls.filter[-max(width - 12, 1) :]) + span(" ", "reverse")
        )
        return ends(typed, _hints([("Enter", "keep"), ("Esc", "drop")]), width)
    hints = _hints([*HINTS, ("s", f"sort: {controls.order}")] if view in OF_MACHINES else HINTS)
    if controls.filter:
        return joined([span(f" Filter: {controls.filter}", WARNING), _hints([("Esc", "drop")]) + hints], " ")
    return ends(hints, hardware.legend() + span(" ") if view == "machines" else Text(), width)


def _hints(hints: list[tuple[str, str]]) -> Text:
    return joined((span(f" {key}", f"bold {HELD}") + span(f" {verb} ") for key, verb in hints), "")
