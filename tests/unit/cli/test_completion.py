"""What Tab offers at each place on a command line."""

from types import SimpleNamespace

import pytest

from gpufleet.cli.catalog import COMMANDS
from gpufleet.cli.completion import names
from gpufleet.cli.completion.candidates import candidates
from gpufleet.cli.completion.names import job_words
from gpufleet.cli.completion.shells import answer


@pytest.fixture
def tab(monkeypatch):
    """Presses Tab at the end of a line, as fish's script does."""

    def press(line):
        monkeypatch.setenv("COMP_WORDS", line)
        monkeypatch.setenv("COMP_CWORD", line.rpartition(" ")[2])
        return answer("fish_complete").splitlines()

    return press


@pytest.fixture
def asked(monkeypatch):
    """The questions for the fleet, each as (kind of name, context)."""
    questions = []
    monkeypatch.setattr(names, "from_fleet", lambda *question: questions.append(question[:2]) or [])
    return questions


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("gpufleet mach", "machine machines"),
        ("gpufleet --context f --json machine ", "drain remove resume"),
        ("gpufleet help service res", "restart resume"),
        ("gpufleet nonsense ", ""),
        ("gpufleet run --gpus 1 --max-p", "--max-parallel --max-per-machine"),
        ("gpufleet cancel 12 --su", "--succeeded"),
        ("gpufleet submit --cpu-mode=p", "--cpu-mode=pin"),
        ("gpufleet top --view ma", "machines map"),
        ("gpufleet report --by mo", "model model-id"),
        ("gpufleet run --port ", "auto"),
        ("gpufleet completion ", "bash fish zsh"),
        ("gpufleet logs ", ""),  # no fleet
    ],
)
def test_commands_flags_and_choices_need_no_fleet(line, offered, tab, capsys):
    assert tab(line) == [f"plain,{word}" for word in offered.split()]
    assert capsys.readouterr() == ("", "")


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
def test_each_place_takes_its_kind_of_name(before, source, asked):
    offered = candidates(before.split(), "")
    assert (offered is None) == (source == "files")
    assert asked == ([] if source in (None, "files") else [(source, None)])


def test_every_command_offers_the_flags_of_its_example():
    for command in COMMANDS:
        flags = {word for word in command.example.partition(" -- ")[0].split() if word.startswith("--")}
        assert flags <= set(candidates(command.name.split(), "-"))


def test_a_job_is_offered_by_its_name_only_where_that_finds_it():
    rows = [
        ("mine", "me"),
        ("theirs", "you"),
        ("twice", "me"),
        ("twice", "me"),
        ("-x", "me"),
        ("a\x1b", "me"),
        ("~root", "me"),
        ("a,b", "me"),
    ]
    jobs = [
        {"id": str(number), "name": name, "user": user, "state": "running", "kind": "task"}
        for number, (name, user) in enumerate(rows, 1)
    ]
    jobs.append(jobs[1] | {"id": "9", "name": "chat", "kind": "service"})
    jobs = [SimpleNamespace(**job) for job in jobs]
    assert job_words(jobs, "me", "") == ["mine", "2", "3", "4", "5", "6", "7", "8", "chat"]
    assert "1" in job_words(jobs, "me", "1")


def test_the_lines_own_context_is_used_and_not_the_tasks(tab, asked):
    tab("gpufleet --context 'a b'.json run --on ")
    tab("gpufleet logs --context=b.json ")
    tab("gpufleet --context 'a b'.json run -- x --context=other --on ")
    assert asked == [("machines", "a b.json"), ("jobs", "b.json")]
