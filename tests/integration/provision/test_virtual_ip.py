"""The hooks of examples/virtual-ip, on real coordinators. Two network devices stand for two hosts."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from gpufleet.key_file import create_if_missing
from gpufleet.local import servers
from gpufleet.local.disk import write_json
from gpufleet.local.roster import Roster
from tests.support.checkout import CHECKOUT
from tests.support.tools import require

HOOKS = CHECKOUT / "examples/virtual-ip"
ADDRESS = "192.0.2.10/32"


@pytest.mark.slow
def test_the_address_leaves_a_killed_leader_before_its_successor_takes_it(tmp_path):
    require("ip")
    if subprocess.run(["unshare", "--net", "true"]).returncode:
        pytest.skip("needs root for a network namespace")
    # In a pid namespace too, so that nothing outlives the scenario.
    unshare = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    done = subprocess.run([*unshare, sys.executable, __file__, tmp_path], stdout=subprocess.PIPE, timeout=120)
    assert done.stdout.decode().splitlines() == ["nobody", "one", "nobody", "two", "nobody"]


def scenario(folder):
    """Prints who holds the address whenever that changes."""
    for words in ("link set lo up", "link add one type veth peer name two"):
        subprocess.run(["ip", *words.split()], check=True)
    roster = Roster(port=4222)
    write_json(folder / "nats.conf", roster.nats_config())
    write_json(folder / "coordinator.json", roster.coordinator_context())
    write_json(folder / "admin.json", roster.user_context("admin"))
    for command in (servers.nats_command(), servers.etcd_command()):
        subprocess.Popen(command, cwd=folder)
    create_if_missing(folder / "fleet.key")
    seen = []

    def coordinator(name):
        settings = {
            "name": name,
            "context": str(folder / "coordinator.json"),
            "etcd": [servers.etcd_endpoint(folder)],
            "key_file": str(folder / "fleet.key"),
            "on_elected": [str(HOOKS / "on-elected"), ADDRESS, name, str(folder / "admin.json")],
            "on_deposed": [str(HOOKS / "on-deposed"), ADDRESS, name],
        }
        (folder / name).mkdir()
        write_json(config := folder / name / "config.json", settings)
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        environment = os.environ | {"RUNTIME_DIRECTORY": str(folder / name), "PATH": path}
        return subprocess.Popen(["gpufleet", "coordinator", "--config", config], env=environment)

    def watch_until(holder):
        deadline = time.monotonic() + 50
        while seen[-1:] != [holder] and time.monotonic() < deadline:
            lines = subprocess.check_output(["ip", "-o", "address", "show", "to", ADDRESS], text=True)
            now = "+".join(line.split()[1] for line in lines.splitlines()) or "nobody"
            if seen[-1:] != [now]:
                seen.append(now)
                print(now, flush=True)
            time.sleep(0.1)

    one = coordinator("one")
    watch_until("one")
    two = coordinator("two")
    one.kill()  # its hook's loop lives on, and must stop renewing by itself
    watch_until("two")
    two.send_signal(signal.SIGTERM)
    watch_until("nobody")


if __name__ == "__main__":
    scenario(Path(sys.argv[1]))
