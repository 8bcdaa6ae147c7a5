"""What an account for each of 500 users and 5,000 machines costs nats-server: loading, reloading, memory."""

import time

import psutil

from benchmarks.common import scratch
from gpufleet.bus.access.identities import new_password
from gpufleet.local.roster import LocalUser
from tests.support.servers import NatsServer

USERS, ADMINS, MACHINES = 500, 3, 5000


def measure():
    with scratch(0o700) as folder:
        server = NatsServer(folder)
        roles = ["admin"] * ADMINS + ["user"] * (USERS - ADMINS - 1)
        server.roster.users = {f"user{n}": LocalUser(role) for n, role in enumerate(roles)}
        server.roster.machines = {f"gpu{n}": new_password() for n in range(MACHINES)}
        server.user("last")  # which writes the settings
        began = time.monotonic()
        with server:
            load_s, process = time.monotonic() - began, psutil.Process(server.pid)
            loaded_mib, load_cpu_s = process.memory_info().rss / 2**20, sum(process.cpu_times()[:2])
            began = time.monotonic()
            server.user("newcomer")
            return {
                "settings_mib": round((folder / "nats.conf").stat().st_size / 2**20, 1),
                "load_s": round(load_s, 1),
                "load_cpu_s": round(load_cpu_s, 1),
                "loaded_mib": round(loaded_mib),
                "add_a_user_s": round(time.monotonic() - began, 1),  # with both of its reloads
                "add_a_user_cpu_s": round(sum(process.cpu_times()[:2]) - load_cpu_s, 1),
                "reloaded_mib": round(process.memory_info().rss / 2**20),
            }
