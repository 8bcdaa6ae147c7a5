"""What the keeper is told of a runner and of output files, and who gets the signal before a time limit."""

import sys
from pathlib import Path

import pytest

from gpufleet.edge_agent.core.state import Note, Start
from gpufleet.edge_agent.keeper import time_limits
from gpufleet.edge_agent.keeper.processes.handlers import Candidate, receivers
from gpufleet.edge_agent.keeper.protocol import Task
from gpufleet.edge_agent.keeper_link import _launch
from gpufleet.schemas.inputs.config import AgentConfig, Hardware
from gpufleet.schemas.messages.link import Assignment, Booking, Rendezvous, Runner, Script, Spec, Stamp

CONFIG = AgentConfig(name="gpu1", run_as_agent=True, simulate=Hardware(cpus=6, memory=2**30))
ONLY_WITH_A_RUNNER = {"GPUFLEET_ADDRESS": "10.0.0.7", "GPUFLEET_NAME": "train", "GPUFLEET_MACHINE_CPUS": "6"}


def launch(assignment=None, **spec):
    assignment = Assignment(job=12, index=3, attempt=1, spec="s", booking=Booking(), **assignment or {})
    note = Note(incarnation="i", fleet="f", stamp=Stamp(), assignment=assignment, user="u", grace_s=1)
    defaults = {"user": "u", "command": ("bash", "job.sh", "{index}"), "stop_grace_s": 1, "name": "train"}
    return _launch(Start(note, Spec(**defaults | spec), (), "", address="10.0.0.7"), CONFIG, Path("/state"))


def test_a_runner_starts_in_place_of_the_command_and_only_it_gets_the_machines_facts():
    script = Script(argument=1, sha256="0" * 64)
    wrapped = launch(runner=Runner(name="slurm", settings='{"o": "{index}"}'), script=script)
    runner = [sys.executable, "-I", "-m", "gpufleet.slurm.node", '{"o": "{index}"}', "--"]
    assert wrapped["argv"] == [*runner, "bash", "job.sh", "3"]
    assert wrapped["argv"][wrapped["script"]["argument"]] == "job.sh"
    assert wrapped["env"].items() >= ONLY_WITH_A_RUNNER.items()
    plain = launch(script=script, output="log")
    assert (plain["argv"], plain["script"]["argument"]) == (["bash", "job.sh", "3"], 1)
    assert not plain["env"].keys() & ONLY_WITH_A_RUNNER.keys()


GANG = {"rendezvous": Rendezvous(address="a", port=1, peers={})}


@pytest.mark.parametrize(
    ("pattern", "spec", "assignment", "path", "truncate"),
    [
        ("logs/{name}-{job}-{index}", {}, {}, "logs/train-12-3", True),
        ("{job}-{index}", {"single": True}, {}, "12-3", True),
        ("{job}", {"single": True}, {}, "12", True),
        ("{index}", {}, {"appends": True}, "3", False),
        ("{rank}", {}, GANG, "3", True),
        ("{job}", {}, GANG, "12", False),
        ("{{index}}{rank}", {}, {}, "{index}{rank}", False),
        ("{name}/{index}", {"name": "../../.ssh"}, {}, ".._.._.ssh/3", True),
        ("{name}/{a}/{b}", {"name": ".."}, {"values": {"a": "", "b": "org/llm"}}, "_/_/org_llm", False),
    ],
)
def test_a_files_name_and_whether_it_is_emptied(pattern, spec, assignment, path, truncate):
    file, for_stderr = launch(assignment, output=pattern, **spec)["output_files"]
    assert (file["path"], file["truncate"], for_stderr) == (path, truncate, None)


@pytest.mark.parametrize(
    ("tree", "chosen"),
    [
        ([(1, 0, False), (2, 1, False)], {1}),
        ([(1, 0, True), (2, 1, True)], {1}),
        ([(1, 0, False), (2, 1, True), (3, 1, True), (4, 2, False), (5, 4, True), (6, 1, False)], {2, 3}),
        ([(1, 0, True, True), (2, 1, True), (3, 1, True, True)], {2}),
        ([(1, 0, False), (2, 1, True, True), (3, 2, False)], {2}),
    ],
    ids=["no handler", "the main one", "a launcher's ranks", "a trap on EXIT", "only a default handler"],
)
def test_the_topmost_handler_of_each_branch_gets_the_signal(tree, chosen):
    assert receivers([Candidate(*each) for each in tree], main_pid=1) == chosen


@pytest.mark.parametrize(("new_limit_s", "next_s"), [(200, 190), (102, 102), (50, 50)])
def test_a_changed_limit_gets_another_signal_only_if_its_moment_is_still_to_come(new_limit_s, next_s):
    task = Task(key="k", incarnation="i", note="", mark=1, grace_s=1, time_limit_s=100)
    task.signal, task.signal_before_s, task.signal_sent = "USR1", 10, True
    time_limits.change(task, new_limit_s, now_s=95)
    assert time_limits.next_s(task) == next_s
