"""A GPU's recent load: the 90th percentile of its utilization over ten minutes. No I/O."""

from collections import Counter, deque

WINDOW_S = 600.0
MAX_READINGS = 6000


class RecentUtilization:
    """Counts whole percents, so an answer takes at most 101 steps however many readings there are."""

    def __init__(self) -> None:
        self._readings: deque[tuple[float, int]] = deque()
        self._counts: Counter[int] = Counter()

    def add(self, utilization: float | None, now: float) -> None:
        """A missing reading (None) does not count as idle. It only expires old readings."""
        readings = self._readings
        if utilization is not None:
            readings.append((now, round(utilization)))
            self._counts[round(utilization)] += 1
        while readings and (readings[0][0] <= now - WINDOW_S or len(readings) > MAX_READINGS):
            self._counts[readings.popleft()[1]] -= 1

    @property
    def percentile(self) -> float | None:
        may_be_higher = len(self._readings) // 10
        for percent in sorted(self._counts, reverse=True):
            may_be_higher -= self._counts[percent]
            if may_be_higher < 0:
                return float(percent)
        return None
