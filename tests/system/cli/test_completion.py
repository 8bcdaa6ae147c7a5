"""Completion: what is offered, and Tab in real shells against a real fleet."""

import functools
import json
import os
import socket
import subprocess

import pytest

from gpufleet.cli.catalog import COMMANDS
from gpufleet.cli.completion import quoting
from gpufleet.cli.completion.answering import answer
from gpufleet.cli.completion.expecting import context_in, expected
from gpufleet.cli.completion.names import job_words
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
# The other shells do the quoting themselves.
BASH_TABS = [("logs 'od", AWKWARD), ('logs "od', AWKWARD), ("logs n:", "n:1 2")]


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("gpufleet mach", "machine machines"),
        ("A=1 gpufleet --context f --json machine ", "drain remove resume"),
        ("gpufleet help service res", "restart resume"),
        ("gpufleet nonsense ", ""),
        ("gpufleet run --gpus 1 --max-p", "--max-parallel --max-per-machine"),
        ("gpufleet cancel 12 --s", "--succeeded"),
        ("gpufleet submit --cpu-mode=p", "--cpu-mode=pin"),
        ("gpufleet top --view ma", "machines map"),
        ("gpufleet report --by mo", "model model-id"),
        ("gpufleet run --port ", "auto"),
        ("gpufleet completion ", "bash fish zsh"),
        ("gpufleet logs ", ""),  # no fleet
    ],
)
def test_commands_flags_and_choices_need_no_fleet(line, offered, capsys):
    answer("fish", line)
    assert capsys.readouterr() == ("\n".join(["words", *offered.split(), ""]), "")


@pytest.mark.parametrize(
    ("before", "source"),
    [
        ("logs --tail 5 --follow", "jobs"),
        ("logs train", None),
        ("stop", "live jobs"),
        ("run --after-ok", "jobs"),
        ("run --on", "machines"),
        ("run --name", None),
        ("run python --on", "files"),
        ("exec train -- cat", "files"),
        ("submit --file", "files"),
        ("--context", "files"),
        ("nodes", "machines"),
        ("top a100", "machines"),
        ("usage --machine", "machines"),
        ("gpu clear", "gpus"),
        ("service scale", "services"),
        ("service create", None),
        ("user add", None),
    ],
)
def test_each_place_takes_its_kind_of_name(before, source):
    assert expected(before.split(), "").source == source


def test_every_command_offers_the_flags_of_its_example():
    for command in COMMANDS:
        flags = {word for word in command.example.partition(" -- ")[0].split() if word.startswith("--")}
        assert flags <= set(expected(command.name.split(), "-").words)


def test_a_job_is_offered_by_its_name_only_where_that_finds_it():
    rows = [
        ("mine", "me"),
        ("theirs", "you"),
        ("twice", "me"),
        ("twice", "me"),
        ("-x", "me"),
        ("a\x1b", "me"),
        ("~root", "me"),
    ]
    jobs = [
        {"id": str(number), "name": name, "user": user, "state": "running", "kind": "task"}
        for number, (name, user) in enumerate(rows, 1)
    ]
    jobs.append(jobs[1] | {"id": "8", "name": "chat", "kind": "service"})
    assert job_words(jobs, "me", "") == ["mine", "2", "3", "4", "5", "6", "7", "chat"]
    assert "1" in job_words(jobs, "me", "1")


def test_the_lines_own_context_is_used_and_not_the_tasks():
    words = quoting.read("--context 'a b'.json run -- x --context=other ").words
    assert context_in(words) == "a b.json"


@pytest.mark.parametrize("listens", [False, True])
def test_a_fleet_that_does_not_answer_gives_no_names_and_no_complaint(tmp_path, listens):
    with socket.socket() as mute:
        mute.bind(("127.0.0.1", 0))
        if listens:
            mute.listen()
        context = {"url": f"nats://127.0.0.1:{mute.getsockname()[1]}", "inbox_prefix": "_INBOX.user.nlp"}
        (tmp_path / "c.json").write_text(json.dumps(context))
        line = f"gpufleet logs --context {tmp_path}/c.json "
        done = subprocess.run([GPUFLEET, "__complete", "zsh", line], capture_output=True, text=True)
    # A server that listens and says nothing is given up on, before nats-py would report it.
    assert (done.returncode, done.stdout, done.stderr) == (0, "" if listens else "words\n", "")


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
    assert not (tmp_path / "ran").exists()
