"""What the user has chosen to see, and what each key does to that."""

import re
from typing import NamedTuple

VIEWS = ("gpus", "machines", "map", "jobs", "queue")
ORDERS = ("name", "load", "free")
END = 10**9  # an offset past any row; `frame` clamps it

KEYS = [
    ("1 to 5, Tab", "GPUs, a row for each machine, the map, jobs, the queue"),
    ("↑ ↓, k j", "scroll by a row"),
    ("PgUp PgDn, b Space", "scroll by a page"),
    ("Home End, g G", "go to the start, the end"),
    ("/", "filter by machine, pool, label, model, state, user or job"),
    ("Esc", "drop the filter"),
    ("s", "sort by name, load or free GPUs"),
    ("q, Ctrl-C", "quit"),
]

_KEY = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1bO.|.", re.DOTALL)
_SEQUENCES = {"A": "up", "B": "down", "C": "right", "D": "left", "Z": "left", "5~": "pgup", "6~": "pgdn"}
_SEQUENCES |= dict.fromkeys(("H", "1~", "7~"), "home") | dict.fromkeys(("F", "4~", "8~"), "end")
_CONTROLS = {"\x1b": "escape", "\r": "enter", "\n": "enter", "\t": "right", "\x7f": "erase", "\b": "erase"}
_CONTROLS |= {"\x03": "interrupt", "\x1a": "suspend", "\x0c": "redraw", "\x15": "erase all"}
_LETTERS = {"k": "up", "j": "down", "b": "pgup", " ": "pgdn", "g": "home", "G": "end", "h": "?"}


class Controls(NamedTuple):
    view: str | None = None  # until one is chosen, the fleet's size decides
    filter: str = ""
    order: str = ORDERS[0]
    offset: int = 0
    typing: bool = False
    helping: bool = False
    done: bool = False


def keys_in(typed: str) -> list[str]:
    """A printable character stands for itself, and other keys have names. Unknown ones are dropped."""
    keys = [
        key if key.isprintable() else _CONTROLS.get(key) or _SEQUENCES.get(key[2:])
        for key in _KEY.findall(typed)
    ]
    return [key for key in keys if key]


def pressed(controls: Controls, key: str, page: int) -> Controls:
    if controls.typing and (changed := _typed(controls, key)):
        return changed
    if key == "q":
        return controls._replace(done=True)
    if controls.helping:
        return controls._replace(helping=False)
    key = _LETTERS.get(key, key)
    if step := {"up": -1, "down": 1, "pgup": -page, "pgdn": page, "home": -END, "end": END}.get(key):
        return controls._replace(offset=min(max(controls.offset + step, 0), END))
    views = {str(number): view for number, view in enumerate(VIEWS, 1)}
    views |= {"right": _after(VIEWS, controls.view, 1), "left": _after(VIEWS, controls.view, -1)}
    if key in views:
        return controls._replace(view=views[key], offset=0)
    return {
        "/": controls._replace(typing=True),
        "?": controls._replace(helping=True),
        "s": controls._replace(order=_after(ORDERS, controls.order, 1), offset=0),
        "escape": controls._replace(filter="", offset=0),
    }.get(key, controls)


def _typed(controls: Controls, key: str) -> Controls | None:
    if len(key) == 1:
        return controls._replace(filter=controls.filter + key, offset=0)
    return {
        "enter": controls._replace(typing=False),
        "escape": controls._replace(typing=False, filter="", offset=0),
        "erase": controls._replace(filter=controls.filter[:-1], offset=0),
        "erase all": controls._replace(filter="", offset=0),
    }.get(key)


def _after(choices: tuple[str, ...], chosen: str | None, step: int) -> str:
    return choices[(choices.index(chosen or choices[0]) + step) % len(choices)]
