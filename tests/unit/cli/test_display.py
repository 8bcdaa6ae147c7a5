"""Tables, charts, labels and words."""

import json
import re

import pytest
from msgspec.structs import replace
from rich.cells import cell_len

from gpufleet.cli.commands.jobs.usage import chart, why_no_samples
from gpufleet.client.jobs.logs import labelled_lines
from gpufleet.console.job_words import Narrator, ending, tally
from gpufleet.console.tables import Simulated, print_json, table
from gpufleet.console.terminal import wrapped
from gpufleet.schemas.inputs.request import JobRequest
from gpufleet.schemas.messages.history import parse_moment
from tests.support import made_up_documents as made_up


def test_a_table_is_aligned_and_marks_what_is_simulated():
    assert table(["NAME", "EXIT"], [[Simulated("gpu1"), 0], ["名前", None]], 80) == [
        "NAME   EXIT",
        "gpu1*  0",
        "名前   -",
        "* simulated",
    ]


@pytest.mark.parametrize("name", ["a" * 200, "名" * 200], ids=["narrow", "wide"])
def test_a_table_is_cut_only_for_a_terminal_and_keeps_its_marks(name):
    rows = [[1, Simulated(name + "7"), "running"]]
    assert name in table(["ID", "NAME", "STATE"], rows, None)[1]
    line = table(["ID", "NAME", "STATE"], rows, 80)[1]
    assert cell_len(line) <= 80
    assert line.split()[1].endswith("7*") and line.endswith("running")


@pytest.mark.parametrize(
    ("text", "shown"),
    [("[red]x", "[red]x"), ("\x1b[2J", r"\x1b[2J"), ("a\nb", r"a\nb"), ("\x9b\u202e", r"\x9b\u202e")],
)
def test_other_peoples_text_stays_text(text, shown, capsys):
    assert table(["NAME"], [[text]], None)[1] == shown
    print_json([text])
    printed = capsys.readouterr().out.removesuffix("\n")
    assert printed.isprintable() and json.loads(printed) == [text]


@pytest.mark.parametrize(
    ("data", "open_line", "written"),
    [
        (b"x\n\ny\n", None, b"[a] x\n[a] \n[a] y\n"),
        (b"rest\n", b"[a] ", b"rest\n"),
        (b"x", b"[b] ", b"\n[a] x"),
        (b"1%\r2%\r\n\xff", None, b"[a] 1%\r[a] 2%\r\n[a] \xff"),
    ],
)
def test_each_line_of_several_instances_has_its_label(data, open_line, written):
    assert labelled_lines(data, b"[a] ", open_line) == written


@pytest.mark.parametrize(
    ("series", "bars"),
    [
        ([(5, 100)], "█"),
        ([(t, 0 if t < 50 else 100) for t in range(101)], "▁" * 20 + "█" * 20),
        ([(t, 100) for t in range(101) if not 25 <= t < 75], "█" * 10 + " " * 20 + "█" * 10),
        ([(2 * t + 0.2 * (t % 2), 100) for t in range(12)], "█" * 8),
    ],
    ids=["one sample", "a step", "a gap stays a gap", "jitter is no gap"],
)
def test_charts(series, bars):
    assert chart(series, [at for at, _ in series], 100) == bars


@pytest.mark.parametrize(
    ("state", "reason", "said"),
    [
        ("succeeded", None, None),
        ("failed", "exit code 3", None),
        ("failed", "killed by SIGKILL", "job 1 failed: killed by SIGKILL"),
        ("stopped", "stopped by ann", "job 1 was stopped by ann"),
        ("stopped", "its machine was drained", "job 1 was stopped: its machine was drained"),
    ],
)
def test_run_explains_any_end_but_the_tasks_own(state, reason, said):
    cause = "exited" if "exit" in (reason or "") else "start_failed"
    assert ending(view({state: 1}, reason, state, [made_up.instance(0, 1, cause=cause)])) == said


def view(counts, reason=None, state="pending", instances=(), **request):
    job = made_up.job(state=state, reason=reason, counts=counts, instances=list(instances))
    return replace(job, request=JobRequest(**request))


def test_a_reason_that_keeps_changing_is_told_now_and_then():
    narrator = Narrator()
    said = [narrator.news(view({"pending": 1}, f"{100 - at} jobs ahead"), at) for at in range(40)]
    assert [line for lines in said for line in lines] == [
        "job 1 is pending: 100 jobs ahead",
        "job 1 is pending: 70 jobs ahead",
    ]


def test_an_array_is_not_said_to_wait_between_its_elements():
    narrator = Narrator()
    steps = [
        {"pending": 3},
        {"pending": 2, "running": 1},
        {"pending": 2, "failed": 1},
        {"pending": 1, "running": 2},
    ]
    assert [narrator.news(view(counts, array=3), 100 * at) for at, counts in enumerate(steps)] == [
        ["job 1 is pending"],
        ["job 1 has started: 0/3 done, 1 running"],
        [],
        [],
    ]


def test_an_arrays_progress_comes_from_its_counts():
    counts = {"succeeded": 38, "failed": 2, "starting": 1, "running": 7, "pending": 4952}
    assert tally(view(counts)) == "40/5000 done, 2 failed, 8 running"


def test_prose_in_a_table_goes_on_in_further_lines_and_loses_nothing():
    rows = [["1-0", "cannot run '/data/experiments/train.py': no such file"], ["1-1", None]]
    assert table(["ID", "REASON"], rows, 25, ["REASON"]) == [
        "ID   REASON",
        "1-0  cannot run",
        "     '/data/experiments/t",
        "     rain.py':",
        "     no such file",
        "1-1  -",
    ]
    assert len(table(["ID", "REASON"], rows, None, ["REASON"])) == 3


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("no such job; see `gpufleet jobs --all`.", ["no such job; see", "  `gpufleet jobs --all`."]),
        ("a stray ` mark and  two blanks", ["a stray ` mark and", "  two blanks"]),
        ("名前名前 名前名前 名前名前", ["名前名前 名前名前", "  名前名前"]),
        ("  " + "x" * 30, ["  " + "x" * 30]),
    ],
)
def test_a_sentence_breaks_between_words_and_never_inside_a_command(text, lines):
    assert wrapped(text, 20, "  ") == lines
    assert wrapped(text, None) == [text]


def test_usage_of_a_job_that_ended_before_the_range_names_a_range_that_holds_it():
    start = 1_800_000_030
    job = made_up.job(submitted_at=start, ended_at=start + 500, instances=[made_up.instance(start, None)])
    typed = re.findall(r"--\w+ ([^ `]+)", why_no_samples(job, start + 9000))
    assert [parse_moment(each, local=True) for each in typed] == [start - 30, start + 510]
    assert "ran for 8m20s" in why_no_samples(job, start)
