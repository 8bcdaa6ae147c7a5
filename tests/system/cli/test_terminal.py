"""`run -it` and `exec -it`, typed into a real pty, against a real fleet."""

import fcntl
import os
import re
import select
import signal
import termios

import pytest

from gpufleet.console.keyboard import Escape
from tests.support.fleet import running
from tests.support.waiting import until

SHELL = ("--", "env", "PS1=ready>", "bash", "--norc", "+o", "history")


class Screen:
    """A gpufleet command in a terminal window."""

    def __init__(self, start, *args):
        self.near, self.far = os.openpty()
        self.modes = termios.tcgetattr(self.far)
        self.resize(31, 101)
        self.unread = b""
        self.process = start(
            *args,
            env={"TERM": "vt220"},
            **dict.fromkeys(("stdin", "stdout", "stderr"), self.far),
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )

    def resize(self, rows, columns):
        termios.tcsetwinsize(self.near, (rows, columns))

    def type(self, keys):
        os.write(self.near, keys.encode())

    def read(self):
        if select.select([self.near], [], [], 0)[0]:
            self.unread += os.read(self.near, 2**16)

    def expect(self, pattern):
        def shown():
            for _ in range(64):
                self.read()
            return re.search(pattern.encode(), self.unread)

        try:
            found = until(shown, what=pattern)
        finally:
            print(self.unread[-500:])
        self.unread = self.unread[found.end() :]
        return found

    def shell_pid(self):
        self.expect("ready>")
        self.type("echo pid=$$\r")
        return int(self.expect(r"pid=(\d+)\r")[1])

    def status(self):
        """Its exit status, once it has ended and put the terminal back as it was."""
        until(lambda: self.read() or self.process.poll() is not None)
        assert termios.tcgetattr(self.far) == self.modes
        return self.process.returncode

    def close(self):
        if self.near is not None:
            os.close(self.near)
            os.close(self.far)
            self.near = None


@pytest.fixture
def screen(start):
    opened = []
    yield lambda *args: opened.append(Screen(start, *args)) or opened[-1]
    for each in opened:
        each.close()


@pytest.fixture
def job(fleet, start):
    job = fleet.submit("sleep", 600)
    fleet.task_pid(job)
    return job


def test_run_has_its_size_at_once_and_its_screen_stays_in_the_log(fleet, screen):
    shown = screen(
        "run", "-it", "--name", "brief", "--", "sh", "-c", "echo $TERM $(stty size) >/dev/tty; exit 7"
    )
    shown.expect("vt220 31 101\r\n")
    assert shown.status() == 7
    assert fleet.cli("logs", "brief", text=False).stdout == b"vt220 31 101\r\n"


def test_a_shell_has_job_control_and_follows_the_window(screen, job):
    shell = screen("exec", "-it", job, *SHELL)
    shell.expect("ready>")
    shell.type("sh -c 'echo $TERM $(stty size); exec sleep 600'\r")
    shell.expect("vt220 31 101")
    shell.type("\x1a")
    shell.expect("Stopped")
    shell.resize(40, 120)
    shell.type("kill -9 %1; until [ $(stty size | tr ' ' x) = 40x120 ]; do sleep .05; done; yes $((6*7))\r")
    shell.expect("42\r\n42\r\n")
    shell.type("\x03")
    shell.expect("ready>")
    shell.type("exit $?\r")
    assert shell.status() == 130


def test_keys_arrive_once_and_in_order_across_a_new_agent_and_leader(fleet, screen, tmp_path):
    typed = screen("run", "-it", "--", "sh", "-c", f"stty -echo; echo go; cat > {tmp_path}/typed")
    typed.expect("go\r\n")
    lines = [f"line {number}\n" for number in range(300)]
    typed.type("".join(lines[:100]))
    fleet.kill("agent")
    fleet.kill("coordinator", fleet.leader())
    typed.type("".join(lines[100:200]))
    fleet.up()
    typed.type("".join(lines[200:]) + "\x04")
    assert typed.status() == 0
    assert (tmp_path / "typed").read_text() == "".join(lines)


def test_closing_the_terminal_ends_the_job(fleet, screen):
    shell = screen("run", "-it", "--name", "closed", "--gpus", "1", *SHELL)
    pid = shell.shell_pid()
    shell.close()
    assert fleet.wait("closed")["reason"] == "its terminal was closed"
    assert not running(pid) and shell.process.wait(30) == 125


def test_sigterm_hangs_up_the_command_and_leaves_the_job(fleet, screen, job):
    shell = screen("exec", "-it", job, *SHELL)
    pid = shell.shell_pid()
    shell.process.terminate()
    assert shell.status() == 125
    until(lambda: not running(pid))
    assert fleet.job(job)["state"] == "running"


def test_the_escape_sequence_leaves_a_dead_link(fleet, screen, job):
    shell = screen("exec", "-it", job, *SHELL)
    shell.shell_pid()
    os.kill(agent := fleet.pid("agent"), signal.SIGSTOP)
    try:
        shell.type("unheard\r~.")
        shell.expect("will hang the command up within 5m")
        assert shell.status() == 125
    finally:
        os.kill(agent, signal.SIGCONT)


@pytest.mark.parametrize(
    ("reads", "passed", "found"),
    [
        ([b"ls\r~", b".rest"], b"ls\r", True),
        ([b"cd ~.\r"], b"cd ~.\r", False),
        ([b"~", b"/bin\r~~."], b"~/bin\r~.", False),
    ],
)
def test_only_a_tilde_and_a_dot_at_a_lines_start_escape(reads, passed, found):
    escape = Escape()
    assert (b"".join(map(escape.passed, reads)), escape.found) == (passed, found)


def test_what_cannot_have_a_terminal_is_told_which_flag_to_change(fleet, screen):
    assert "drop -t" in fleet.cli("run", "-it", "--", "sh", check=False).stderr
    assert "drop --array" in fleet.cli("run", "-it", "--array", 2, "--", "sh", check=False).stderr
    assert not fleet.items("jobs")
    job = fleet.submit("sleep", 600, array=2)
    refused = screen("exec", "-it", job, "--", "sh")
    refused.expect(f"add --instance {job}-[01]")
    assert refused.status() == 125
