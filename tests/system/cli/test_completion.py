"""Tab in real shells against a real fleet."""

import functools
import json
import os
import socket
import subprocess

import pytest

from tests.support.fleet import GPUFLEET
from tests.support.tools import require
from tests.support.window import Window

AWKWARD = "odd $(touch ran) `touch ran`;'q\" *:=!x\\ é"
SHELLS = {
    "bash": (["bash", "--norc", "+o", "history"], 'eval "$(gpufleet completion bash)"'),
    "zsh": (["zsh", "-f"], 'autoload compinit; compinit -uD; eval "$(gpufleet completion zsh)"'),
    "fish": (["fish", "--private"], "gpufleet completion fish | source"),
}
TABS = [("logs od", AWKWARD), ("run --on=g", "--on=gpu1.lab"), ("submit --file sw", "sweep.yaml")]
TABS += [("submit --file=sw", "--file=sweep.yaml"), (r"submit --file my\ j", "my job.yaml")]
TABS += [("--json machine dra", "drain"), ("run --env A=1 --on g", "gpu1.lab"), ("run cat sw", "sweep.yaml")]
# The other shells do the quoting themselves.
BASH_TABS = [("logs 'od", AWKWARD), ('logs "od', AWKWARD), ("logs n:", "n:1 2"), ("logs 'n:", "n:1 2")]


@pytest.mark.parametrize("listens", [False, True])
def test_a_fleet_that_does_not_answer_gives_no_names_and_no_complaint(tmp_path, listens):
    with socket.socket() as mute:
        mute.bind(("127.0.0.1", 0))
        if listens:
            mute.listen()
        context = {"url": f"nats://127.0.0.1:{mute.getsockname()[1]}", "inbox_prefix": "_INBOX.user.nlp"}
        (tmp_path / "c.json").write_text(json.dumps(context))
        line = f"gpufleet logs --context {tmp_path}/c.json "
        tab = {"_GPUFLEET_COMPLETE": "zsh_complete", "COMP_WORDS": line, "COMP_CWORD": "4"}
        done = subprocess.run([GPUFLEET], env=os.environ | tab, capture_output=True, text=True)
    # A server that listens and says nothing is given up on, before nats-py would report it.
    assert (done.returncode, done.stdout, done.stderr) == (0, "" if listens else "\n", "")


@pytest.fixture(scope="module")
def named(fleet):
    for name in (AWKWARD, "n:1 2"):
        fleet.submit("sleep", 600, name=name)


@pytest.mark.parametrize("shell", SHELLS)
def test_tab_completes_and_names_stay_text(fleet, named, shell, tmp_path):
    require(shell)
    program, setup = SHELLS[shell]
    path = f"{os.path.dirname(GPUFLEET)}:{os.environ['PATH']}"
    own = {"PATH": path, "HOME": str(tmp_path), "TERM": "xterm", "LC_ALL": "C.UTF-8"}
    for name in ("sweep.yaml", "my job.yaml"):
        (tmp_path / name).touch()
    # Fish would read every manual page in the background.
    (tmp_path / ".local/share/fish/generated_completions").mkdir(parents=True)
    (tmp_path / ".cache/fish/generated_completions").mkdir(parents=True)
    start = functools.partial(subprocess.Popen, program, env=fleet.env | own, cwd=tmp_path)
    with Window(start, columns=200, rows=50) as window:
        window.type(f"{setup}; printf 'set%s\\n' up\r")
        window.shows("^setup$")
        for number, (typed, word) in enumerate(TABS + BASH_TABS * (shell == "bash")):
            # The completed line becomes printf's arguments, which shows them as the shell reads them.
            window.type(f"gpufleet {typed}\t\x01printf '{number}<%s>\\n' \r")
            assert window.shows(rf"^{number}<(.*)>\n(?!{number}<).*\S")[1] == word
        window.type("A=1 gpufleet machine dra\t\x01printf 'last<%s>\\n' \r")
        window.shows("^last<drain>$")
    assert not (tmp_path / "ran").exists()
