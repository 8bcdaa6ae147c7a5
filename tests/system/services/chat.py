"""A service named `chat` that runs server.py, and its clients."""

import contextlib
import http.client
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.waiting import until


def serving(word):
    return ["--", sys.executable, "-IS", Path(__file__).with_name("server.py"), word]


def get(endpoint):
    host, _, port = endpoint["address"].rpartition(":")
    assert host == "127.0.0.1"
    with contextlib.closing(http.client.HTTPConnection(host, int(port), timeout=10)) as connection:
        connection.request("GET", "/")
        response = connection.getresponse()
        assert response.status == 200
        return json.load(response)


def answer(endpoint):
    """None while nothing listens there."""
    with contextlib.suppress(ConnectionError):
        return get(endpoint)


def column(listed, key):
    return [each[key] for each in listed]


class Chat:
    def __init__(self, fleet, switches):
        self.fleet, self.switches = fleet, switches

    def create(self, *flags, word="one", ready="http:/health", **options):
        usual = ["--ready", ready, "--env", f"SWITCHES={self.switches}"]
        return self.do("create", *usual, *flags, *serving(word), **options)

    def do(self, verb, *args, **options):
        return self.fleet.json("service", verb, "chat", *args, **options)

    def cli(self, verb, *args, **options):
        return self.fleet.cli("service", verb, "chat", *args, **options)

    def switch(self, name, on=True):
        (self.switches / name).touch() if on else (self.switches / name).unlink()

    def service(self):
        return self.fleet.job("chat")["service"]

    def endpoints(self):
        return self.fleet.items("service-endpoints", {"job": "chat"})

    def ready(self):
        return [each for each in self.endpoints() if each["ready"]]

    def settled(self, count):
        """The endpoints, once there are just so many and all are ready."""

        def all_ready():
            found = self.endpoints()
            return found if column(found, "ready") == [True] * count else None

        return until(all_ready, what=f"{count} ready instances and no others")

    def words(self, count):
        return [get(each)["word"] for each in self.settled(count)]

    @contextlib.contextmanager
    def client(self):
        """Asks every ready endpoint again and again, and fails if one request does. Gives the words heard."""
        heard, done = set(), threading.Event()

        def ask():
            while True:
                last = done.wait(0.02)
                ready = self.ready()
                assert ready, "no endpoint is ready"
                heard.update(get(each)["word"] for each in ready)
                if last:
                    return

        with ThreadPoolExecutor(1) as pool:
            asking = pool.submit(ask)
            try:
                until(lambda: heard or asking.done())
                yield heard
            finally:
                done.set()
            asking.result()


def read_until(stream, text):
    """The lines of a process's output, up to the first that holds the text."""
    lines = []
    while not lines or text not in lines[-1]:
        lines.append(stream.readline())
        assert lines[-1], f"it ended without {text!r}: {lines}"
    return "".join(lines)
