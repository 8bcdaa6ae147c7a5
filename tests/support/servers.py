"""A real nats-server and a real etcd, set up by the code that `gpufleet up` uses."""

import signal
import subprocess

from gpufleet.bus import subjects
from gpufleet.bus.access.identities import new_password
from gpufleet.bus.connection import close, connect
from gpufleet.local import servers
from gpufleet.local.disk import write_json
from gpufleet.local.roster import LocalUser, Roster
from gpufleet.schemas.errors import FleetError
from tests.support.waiting import until

ROLES = {"admin": "admin", "alice": "user", "bob": "user", "reader": "reader"}


class _Server:
    """Can be stopped and started again, with its address and its data."""

    def __init__(self, folder):
        self.folder = folder
        self.log = folder / "server.log"
        self.process = None
        folder.mkdir(mode=0o700, exist_ok=True)

    @property
    def pid(self):
        return self.process.pid

    def start(self):
        if self.process and self.process.poll() is None:
            return self
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                self.command(), cwd=self.folder, env=servers.etcd_environment(), stdout=log, stderr=log
            )
        until(lambda: self.process.poll() is not None or self.answers(), what=f"the server in {self.folder}")
        assert self.process.poll() is None, self.log.read_text()
        return self

    def stop(self, how=signal.SIGTERM):
        if self.process is None or self.process.poll() is not None:
            return
        self.process.send_signal(how)
        self.process.send_signal(signal.SIGCONT)
        try:
            self.process.wait(2)  # etcd waits longer than this for its clients' streams
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()

    def kill(self):
        self.stop(signal.SIGKILL)

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.kill()
            raise

    def __exit__(self, *_):
        self.kill()


class EtcdServer(_Server):
    command = staticmethod(servers.etcd_command)

    @property
    def endpoint(self):
        return servers.etcd_endpoint(self.folder)

    def answers(self):
        return servers.etcd_answers(self.folder)


class NatsServer(_Server):
    """Knows the coordinator and the users in ROLES, and admits any machine or user that is asked for."""

    command = staticmethod(servers.nats_command)

    def __init__(self, folder):
        super().__init__(folder)
        self.port = servers.free_port()
        self.roster = Roster(port=self.port, users={name: LocalUser(role) for name, role in ROLES.items()})
        self.url = self.coordinator().url
        self.users_file = folder / "users.json"
        self._configure()

    def answers(self):
        return servers.nats_answers(self.port)

    def coordinator(self):
        return self.roster.coordinator_context()

    def user(self, name="admin", role="user"):
        if name not in self.roster.users:
            self.roster.users[name] = LocalUser(role)
            self._admit()
        return self.roster.user_context(name)

    def machine(self, name):
        if name not in self.roster.machines:
            self.roster.machines[name] = new_password()
            self._admit()
        return self.roster.machine_context(name)

    def coordinator_file(self):
        return self._file(self.coordinator())

    def user_file(self, name="admin"):
        return self._file(self.user(name))

    def machine_file(self, name):
        return self._file(self.machine(name))

    def _file(self, context):
        path = self.folder / f"{subjects.token(context.user)}.json"
        write_json(path, context)
        return path

    def _configure(self):
        write_json(self.folder / "nats.conf", self.roster.nats_config())
        write_json(self.users_file, self.roster.users_file())

    def _admit(self):
        self._configure()
        if self.process and self.process.poll() is None:
            servers.reload_nats(self.process.send_signal, self.log)


async def admits(context):
    try:
        await close(await connect(context, "test"))
    except FleetError:
        return False
    return True
