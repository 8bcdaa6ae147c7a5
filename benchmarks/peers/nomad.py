"""Nomad: a server, and a client with the raw_exec driver."""

import contextlib
import json
import shutil
import sys
import urllib.request

from benchmarks.common import scratch
from benchmarks.peers.hosting import CACHE, daemon, set_up
from tests.support.waiting import until

VERSION = "1.11.3"
_HOME = CACHE / f"nomad-{VERSION}"
_PROGRAM = _HOME / "bin/nomad"
_ENVIRONMENT = {"PATH": "/usr/sbin:/usr/bin:/bin", "CHECKPOINT_DISABLE": "1"}
_PORTS = {"server": 4600, "client": 4610}
_ROLES = {
    "server": {"server": {"enabled": True, "bootstrap_expect": 1}},
    "client": {
        "client": {
            "enabled": True,
            "servers": [f"127.0.0.1:{_PORTS['server'] + 1}"],
            "network_interface": "lo",
            "cpu_total_compute": 8000,
            "options": {
                "driver.allowlist": "raw_exec",
                "fingerprint.denylist": "env_aws,env_gce,env_azure,env_digitalocean,consul,vault",
            },
        },
        "plugin": [{"raw_exec": [{"config": [{"enabled": True}]}]}],
    },
}


def install():
    if _PROGRAM.exists():
        return
    if not (conda := next(filter(shutil.which, ["micromamba", "mamba", "conda"]), None)):
        sys.exit(f"Nomad comes from conda-forge: install micromamba, or put Nomad {VERSION} at {_PROGRAM}")
    set_up(conda, "create", "--quiet", "--yes", "--prefix", _HOME, "-c", "conda-forge", f"nomad={VERSION}")


@contextlib.contextmanager
def running():
    """Gives the client's process."""
    with scratch() as folder, _agent(folder, "server"):
        until(lambda: _ask("status/leader"), what="Nomad's server to lead")
        with _agent(folder, "client") as client:
            until(lambda: [n for n in _ask("nodes") or [] if n["Status"] == "ready"], what="Nomad's client")
            yield client


def _agent(folder, role):
    port = _PORTS[role]
    settings = {
        "name": role,
        "data_dir": str(folder / role),
        "bind_addr": "127.0.0.1",
        "disable_update_check": True,
        "ports": {"http": port, "rpc": port + 1, "serf": port + 2},
        "advertise": dict.fromkeys(["http", "rpc", "serf"], "127.0.0.1"),
        "consul": dict.fromkeys(["auto_advertise", "server_auto_join", "client_auto_join"], False),
    }
    (path := folder / f"{role}.json").write_text(json.dumps(settings | _ROLES[role]))
    return daemon([_PROGRAM, "agent", f"-config={path}"], folder / f"{role}.log", env=_ENVIRONMENT)


def _ask(path):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with contextlib.suppress(OSError), direct.open(f"http://127.0.0.1:{_PORTS['server']}/v1/{path}") as reply:
        return json.load(reply)
