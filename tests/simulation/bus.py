"""A bus that loses, repeats, delays and reorders messages."""

from dataclasses import dataclass

MAX_DELAY_S = 12.0


@dataclass
class Weather:
    """The chance of each mishap, for one message or one call to etcd."""

    lose: float = 0.0
    repeat: float = 0.0
    delay: float = 0.0


class Bus:
    def __init__(self, world):
        self.world = world
        self.deaf = {}  # until when a host receives nothing
        self.mute = {}  # and sends nothing
        self._subscribers = {}

    def subscribe(self, subject, host, process, callback):
        others = [each for each in self._subscribers.get(subject, ()) if each[1].alive]
        self._subscribers[subject] = [*others, (host, process, callback)]

    def publish(self, host, subject, *message):
        chance, weather, clock = self.world.chance, self.world.weather, self.world.clock
        if self.mute.get(host, 0) > clock.now or chance.random() < weather.lose:
            return
        for _ in range(1 + (chance.random() < weather.repeat)):
            delay_s = chance.random() * (MAX_DELAY_S if chance.random() < weather.delay else 0.004)
            clock.after(delay_s, self._deliver, subject, message)

    def _deliver(self, subject, message):
        """To whoever listens by now, which may be the successor of the one that it was meant for."""
        for host, process, callback in self._subscribers.get(subject, ()):
            if process.alive and self.deaf.get(host, 0) <= self.world.clock.now:
                process.after(0, callback, *message)
