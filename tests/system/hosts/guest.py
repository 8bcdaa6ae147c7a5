"""A virtual machine with pure cgroup v2 and no network, which runs one script as root and powers off.

It is emulated, so it needs no /dev/kvm. The checkout is at /opt/gpufleet, and its Python at /opt/venv.
"""

import shutil
import subprocess
import sys
import tomllib

from gpufleet.local import binaries
from tests.support.checkout import CHECKOUT, copy_source
from tests.system.hosts.root import PYTHON, cached, debian_root

PACKAGES = (
    "linux-image-cloud-amd64",
    "podman",
    "crun",
    "catatonit",
    "uidmap",
    "dbus-user-session",
    "libpam-systemd",
    "kmod",
    "gcc",
    "libc6-dev",
    "procps",
)
TEST_TOOLS = ("pytest", "pytest-asyncio", "pytest-timeout")
UNIT = """\
[Unit]
SuccessAction=poweroff-force
FailureAction=poweroff-force

[Service]
Type=oneshot
ExecStartPre=mount /dev/nvme0n2 /opt/gpufleet
ExecStart=bash /opt/gpufleet/script
WorkingDirectory=/opt/gpufleet
Environment=HOME=/root
StandardOutput=file:/dev/ttyS1
"""


def run_script(script, folder, timeout_s):
    """What the script printed. The console's output is left in `folder`."""
    system = _system_disk()
    checkout = _checkout_disk(script, folder)
    kernel_line = (
        "root=/dev/nvme0n1 rw console=ttyS0 quiet panic=-1 mitigations=off systemd.wants=script.service"
    )
    command = ["qemu-system-x86_64", "-accel", "tcg", "-smp", "2", "-m", "3G", "-nic", "none"]
    command += ["-display", "none", "-no-reboot", "-kernel", system / "kernel", "-append", kernel_line]
    command += ["-device", "nvme,serial=disks"]
    for number, disk in enumerate([system / "disk", checkout], 1):
        command += ["-drive", f"file={disk},format=raw,if=none,id=disk{number},snapshot=on"]
        command += ["-device", f"nvme-ns,drive=disk{number},nsid={number}"]
    command += ["-serial", f"file:{folder / 'console'}", "-serial", f"file:{folder / 'output'}"]
    subprocess.run(command, stdin=subprocess.DEVNULL, check=True, timeout=timeout_s)
    return (folder / "output").read_text(errors="replace")


def _system_disk():
    root = debian_root(PACKAGES)
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    wanted = ["--constraint", CHECKOUT / "constraints.txt", *project["dependencies"], *TEST_TOOLS]
    servers = [binaries.find(server) for server in (binaries.NATS, binaries.ETCD)]

    def build(folder):
        tree = folder / "tree"
        _run("cp", "--archive", root, tree)
        _install_python(tree, wanted, folder / "wheels")
        for program in servers:
            shutil.copy(program, tree / "usr/local/bin")
        (tree / "opt/gpufleet").mkdir()
        (tree / "etc/systemd/system/script.service").write_text(UNIT)
        shutil.copy(next(tree.glob("boot/vmlinuz-*")), folder / "kernel")
        _run("mkfs.ext4", "-q", "-d", tree, folder / "disk", "4G")
        shutil.rmtree(tree)

    recipe = (root.name, wanted[2:], (CHECKOUT / "constraints.txt").read_text(), UNIT)
    return cached("guest", recipe, build)


def _install_python(tree, wanted, wheels):
    """Wheels are built first for what has none, since pip builds nothing for another Python."""
    _run("chroot", tree, "python3", "-m", "venv", "--without-pip", "/opt/venv")
    packages = tree / f"opt/venv/lib/python{PYTHON}/site-packages"
    pip = [sys.executable, "-m", "pip", "--quiet", "--quiet"]
    _run(*pip, "wheel", "--wheel-dir", wheels, *wanted)
    foreign = ["--python-version", PYTHON, "--only-binary", ":all:", "--find-links", wheels, "--no-compile"]
    _run(*pip, "install", "--target", packages, *foreign, *wanted)
    shutil.rmtree(wheels)
    _run("chroot", tree, "python3", "-m", "compileall", "-q", "/opt/venv")
    (packages / "gpufleet.pth").write_text("/opt/gpufleet\n")
    program = tree / "opt/venv/bin/gpufleet"
    program.write_text(
        "#!/opt/venv/bin/python\nfrom gpufleet.__main__ import main\nraise SystemExit(main())\n"
    )
    program.chmod(0o755)


def _checkout_disk(script, folder):
    tree = folder / "checkout"
    copy_source(tree)
    shutil.copytree(CHECKOUT / "tests", tree / "tests", ignore=shutil.ignore_patterns("__pycache__"))
    _run(sys.executable, "-m", "compileall", "-q", tree)  # compiling is slow under emulation
    (tree / "script").write_text(script)
    _run("mkfs.ext4", "-q", "-d", tree, folder / "checkout.disk", "128M")
    return folder / "checkout.disk"


def _run(*command):
    subprocess.run(command, check=True)
