"""A mount namespace in which podman has stores, CDI specs and an account of its own, and no registry."""

import contextlib
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

from gpufleet.edge_agent.keeper.podman import PODMAN
from tests.support.tools import why_missing

IMAGE = "localhost/tools:1"
ACCOUNT, UID = "boxed", 60123
TOOLS = ("sh", "cat", "df", "env", "id", "ls", "sleep", "tail", "touch")
SETUP = f"""
set -e
mkdir -p /var/lib/containers store
mount --bind store /var/lib/containers
mount -t tmpfs -o mode=755 run /run
mount -t tmpfs shm /dev/shm
mkdir /run/cdi /run/user
install -d -o {UID} -g {UID} -m 700 /run/home /run/user/{UID}
touch registries.conf
(cat /etc/passwd; echo {ACCOUNT}:x:{UID}:{UID}::/run/home:/bin/sh) > passwd
echo {ACCOUNT}:3000000:65536 | tee subuid > subgid
for file in passwd subuid subgid containers/registries.conf; do mount --bind "${{file#*/}}" /etc/$file; done
# crun supports v1 and v2, but not a mixture with controllers in both, so this namespace shows only v1.
if mountpoint -q /sys/fs/cgroup/unified; then umount /sys/fs/cgroup/unified; fi
echo ready
exec cat
"""


def why_not():
    if os.geteuid() != 0:
        return "only root can make a mount namespace"
    return why_missing("podman", "crun", "catatonit", "newuidmap")


def image_tar(root):
    """Made of this machine's own programs."""
    programs = [shutil.which(tool, path="/usr/bin:/bin") for tool in TOOLS]
    linked = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
    for path in {*programs, *re.findall(r"(/\S+) \(0x", linked)}:
        (root / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, root / path[1:])
    return subprocess.run(["tar", "-cC", root, "."], capture_output=True, check=True).stdout


class Podman:
    def __init__(self, folder, holder):
        self.folder = folder
        self.prefix = ["nsenter", f"--mount=/proc/{holder}/ns/mnt"]
        self.run_dir = Path(f"/proc/{holder}/root/run")

    def wrapped(self, program):
        """A program that runs this one inside the namespace."""
        path = self.folder / Path(program).name
        path.write_text(f'#!/bin/sh\nexec {" ".join(self.prefix)} env -C "$PWD" {program} "$@"\n')
        path.chmod(0o755)
        return path

    def call(self, *args, rootless=False, **options):
        drop = ["setpriv", f"--reuid={UID}", f"--regid={UID}", "--clear-groups"] if rootless else []
        env = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/run/home" if rootless else "/root"}
        done = subprocess.run([*self.prefix, *drop, *PODMAN, *args], env=env, capture_output=True, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout.decode()

    def containers(self, rootless=False):
        return self.call("ps", "--all", "--quiet", rootless=rootless).split()

    def import_image(self, rootless=False):
        tar = image_tar(self.folder / "image")
        settings = ["--change=ENV FROM_IMAGE=yes", "--change=ENTRYPOINT /no/such/program"]
        self.call("import", "--quiet", *settings, "-", IMAGE, input=tar, rootless=rootless)

    def declare_gpus(self, uuids):
        """Each is a node /dev/nvidiaN, with no driver behind it."""
        devices = []
        for minor, uuid in enumerate(uuids):
            os.mknod(self.run_dir / f"nvidia{minor}", 0o20666, os.makedev(195, minor))
            node = {"path": f"/dev/nvidia{minor}", "hostPath": f"/run/nvidia{minor}"}
            devices.append({"name": uuid, "containerEdits": {"deviceNodes": [node]}})
        spec = {"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices}
        (self.run_dir / "cdi/test.json").write_text(json.dumps(spec))


@contextlib.contextmanager
def private_podman(folder):
    command = ["unshare", "--mount", "--propagation=private", "sh", "-c", SETUP]
    with subprocess.Popen(command, cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"ready\n"
        podman = Podman(folder, holder.pid)
        try:
            yield podman
        finally:
            podman.call("system", "migrate", rootless=True)
