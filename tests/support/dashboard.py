"""Runs `gpufleet web`, and asks it as any HTTP client could."""

import contextlib
import http.client
import json
from urllib.parse import parse_qs, urlsplit


class Web:
    def __init__(self, process):
        self.process = process
        self.url = process.stdout.readline().strip()
        assert self.url, process.stderr.read()
        self.place = urlsplit(self.url)
        (self.token,) = parse_qs(self.place.query)["token"]
        self.bearer = {"Authorization": f"Bearer {self.token}"}

    def ask(self, path, headers=None, body=None):
        """The response, with its `body` read."""
        with contextlib.closing(http.client.HTTPConnection(self.place.hostname, self.place.port)) as link:
            link.request("GET" if body is None else "POST", path, body, headers or {})
            response = link.getresponse()
            response.body = response.read().decode()
        return response

    def overview(self):
        return json.loads(self.ask("/api/fleet", self.bearer).body)

    def read(self, verb, request):
        return json.loads(self.ask(f"/api/read/{verb}", self.bearer, json.dumps(request)).body)


@contextlib.contextmanager
def running(fleet, *args):
    with fleet.spawn("web", *args) as process:
        try:
            yield Web(process)
        finally:
            process.kill()
