"""A network namespace for each host, routed through the soak's own, which can drop what one sends another."""

import subprocess
from collections import Counter
from pathlib import Path


class Network:
    def __init__(self, folder, hosts):
        self._folder = folder
        self._numbers = {host: number for number, host in enumerate(hosts, 1)}
        self._cuts = Counter()

    def address(self, host):
        return f"10.77.{self._numbers[host]}.2"

    def on(self, host, command):
        return ["nsenter", f"--net={self._folder / host}", *map(str, command)]

    def build(self):
        self._folder.mkdir()
        Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
        # Such a filter would make every cut two-way.
        for scope in ("all", "default"):
            Path(f"/proc/sys/net/ipv4/conf/{scope}/rp_filter").write_text("0")
        _batch(["link set lo up"])
        for host, number in self._numbers.items():
            (handle := self._folder / host).touch()
            subprocess.run(["unshare", f"--net={handle}", "true"], check=True)
            router = f"10.77.{number}.1"
            _batch(
                [
                    f"link add to{number} type veth peer name eth0 netns {handle}",
                    f"address add {router}/24 dev to{number}",
                    f"link set to{number} up",
                ]
            )
            inside = ["link set lo up", f"address add {self.address(host)}/24 dev eth0", "link set eth0 up"]
            _batch([*inside, f"route add default via {router}"], self.on(host, []))

    def cut(self, pairs):
        """From the first of each pair to the second, packets vanish without a word. Cuts may overlap."""
        _batch(self._rule("add", *pair) for pair in pairs if not self._cuts[pair])
        self._cuts.update(pairs)

    def mend(self, pairs):
        self._cuts.subtract(pairs)
        _batch(self._rule("delete", *pair) for pair in pairs if not self._cuts[pair])

    def _rule(self, verb, source, target):
        return f"rule {verb} from {self.address(source)} to {self.address(target)} priority 100 blackhole"


def _batch(lines, prefix=()):
    script = "".join(f"{line}\n" for line in lines)
    subprocess.run([*prefix, "ip", "-batch", "-"], input=script, text=True, check=True)
