"""What the dashboard has seen since it started: the fleet's load, and the jobs that ended."""

import math
from collections import deque

from gpufleet.client.values import Document
from gpufleet.client.watcher import Picture
from gpufleet.schemas.messages.views import ENDED, Event
from gpufleet.web.overview import machine_row, totals

STEP_S = 2.0
KEPT_S = 3600
MAX_POINTS = 240
MAX_ENDED = 100


class Recent:
    def __init__(self) -> None:
        self._trend: deque[tuple[float, float | None, float | None]] = deque(maxlen=int(KEPT_S / STEP_S))
        self._ended: dict[str, Document] = {}  # by id, the latest last

    def note(self, picture: Picture, now: float) -> None:
        """Call it every STEP_S. While the picture is out of date, the trend has a gap."""
        total = totals([machine_row(picture, machine) for machine in picture.machines])
        if picture.problem or not total["gpus"]:
            self._trend.append((now, None, None))
        else:
            self._trend.append((now, 100 * total["booked"] / total["gpus"], total["load"]))

    def note_event(self, event: Event) -> None:
        if event.kind != "job":
            return
        if event.change in (*ENDED, "retried"):
            self._ended.pop(event.id, None)
        if event.change in ENDED:
            said = {key: event.data.get(key) for key in ("name", "user", "reason")}
            self._ended[event.id] = said | {"id": event.id, "state": event.change, "ended_at": event.time}
        if len(self._ended) > MAX_ENDED:
            del self._ended[next(iter(self._ended))]

    def document(self) -> Document:
        stride = math.ceil(len(self._trend) / MAX_POINTS) or 1
        points = list(self._trend)[::-stride][::-1]
        return {
            "trend": {
                "booked": [(at, booked) for at, booked, _ in points],
                "load": [(at, load) for at, _, load in points],
            },
            "ended": list(reversed(self._ended.values())),
        }
