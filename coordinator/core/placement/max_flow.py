"""Matches GPUs to the asks of a request, as a maximum flow that is built a step at a time.

Once a GPU is matched it stays matched, though a later step may move it to another ask. So supplying
GPUs in order of preference finds the most preferred assignment, if there is any.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable

UNLIMITED = 1 << 60


class Matching:
    """The asks are the nodes 0, 1, 2...; any other node is a supplier."""

    def __init__(self, needs: Iterable[int]) -> None:
        self._unmet: dict[Hashable, int] = dict(enumerate(needs))
        self._spare: defaultdict[Hashable, dict[Hashable, int]] = defaultdict(dict)
        self.missing = sum(self._unmet.values())

    def link(self, source: Hashable, targets: Iterable[Hashable], limit: int = UNLIMITED) -> None:
        for target in targets:
            self._spare[source][target] = limit

    def sent(self, source: Hashable, target: Hashable) -> int:
        return self._spare[target].get(source, 0)

    def supply(self, source: Hashable, amount: int) -> int:
        """Offers `amount` from a node, and returns how much of it was taken."""
        left = amount
        while left and self.missing and (path := self._path(source)):
            ask = path[0][1]
            step = min(left, self._unmet[ask], *(self._spare[a][b] for a, b in path))
            for a, b in path:
                self._spare[a][b] -= step
                self._spare[b][a] = self.sent(a, b) + step
            self._unmet[ask] -= step
            self.missing -= step
            left -= step
        return amount - left

    def _path(self, source: Hashable) -> list[tuple[Hashable, Hashable]]:
        """The links of a shortest augmenting path to an unmet ask, last first."""
        came_from, reached = {source: source}, [source]
        for node in reached:
            if self._unmet.get(node):
                path = []
                while node != source:
                    path.append((came_from[node], node))
                    node = came_from[node]
                return path
            for target, spare in self._spare[node].items():
                if spare and target not in came_from:
                    came_from[target] = node
                    reached.append(target)
        return []
