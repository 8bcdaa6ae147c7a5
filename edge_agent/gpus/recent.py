"""A GPU's recent load: the 90th percentile of its utilization over ten minutes. No I/O."""

from collections import deque

WINDOW_S = 600.0
MAX_READINGS = 6000


class RecentUtilization:
    def __init__(self) -> None:
        self._readings: deque[tuple[float, int]] = deque(maxlen=MAX_READINGS)  # (time, whole percent)

    def add(self, utilization: float | None, now: float) -> None:
        """A missing reading (None) does not count as idle. It only expires old readings."""
        if utilization is not None:
            self._readings.append((now, round(utilization)))
        while self._readings and self._readings[0][0] <= now - WINDOW_S:
            self._readings.popleft()

    @property
    def percentile(self) -> float | None:
        highest_first = sorted((percent for _, percent in self._readings), reverse=True)
        return float(highest_first[len(highest_first) // 10]) if highest_first else None
