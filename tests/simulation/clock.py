"""Simulated time, and the processes that it drives. Nothing else decides what happens next."""

import heapq
import itertools
import types

UNIX_START = 1_800_000_000.0


class Process:
    """Its callbacks wait while it is paused, and are dropped once it is dead."""

    def __init__(self, clock):
        self.clock = clock
        self.alive = True
        self.paused_until = 0.0
        self.unnoticed_s = 0.0  # what its monotonic clock missed, as that of a suspended guest does

    def after(self, delay_s, callback, *arguments):
        self.clock.after(delay_s, callback, *arguments, owner=self)

    def pause(self, seconds, noticed=True):
        if self.paused_until <= self.clock.now:
            self.paused_until = self.clock.now + seconds
            self.unnoticed_s += 0.0 if noticed else seconds

    def monotonic(self):
        return self.clock.now - self.unnoticed_s


class Clock:
    """`monotonic` and `sleep` stand in for those of `time` and `asyncio` in the product's store and lease."""

    def __init__(self):
        self.now = 0.0
        self._queue = []
        self._order = itertools.count()
        self._running = None

    def after(self, delay_s, callback, *arguments, owner=None):
        heapq.heappush(self._queue, (self.now + delay_s, next(self._order), owner, callback, arguments))

    def run_for(self, seconds):
        end, queue = self.now + seconds, self._queue
        while queue and queue[0][0] <= end:
            self.now, _, owner, callback, arguments = heapq.heappop(queue)
            if owner is not None and owner.alive and owner.paused_until > self.now:
                heapq.heappush(queue, (owner.paused_until, next(self._order), owner, callback, arguments))
            elif owner is None or owner.alive:
                self._running = owner
                callback(*arguments)
        self.now = end

    def monotonic(self):
        return self._running.monotonic()

    @staticmethod
    @types.coroutine
    def sleep(seconds):
        yield max(seconds, 0.0)
