"""What people who come from Slurm type: scripts with no #SBATCH line, edits before a retry, and its flags."""

from pathlib import Path

import msgspec
import pytest

from gpufleet.cli.app import Invocation
from gpufleet.client.submission.request import asked, task_request
from gpufleet.client.submission.retry import script_change
from gpufleet.schemas.errors import BadUsage
from gpufleet.schemas.messages.link import BATCH
from gpufleet.schemas.messages.views import JobView
from gpufleet.schemas.units import parse_duration
from tests.support.rig import Rig

COMMAND = {"command": ["./job.sh"]}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(text):
    Path("job.sh").write_text(f"#!/bin/bash\n{text}\n")


@pytest.mark.parametrize(
    ("text", "is_batch"),
    [
        ("srun python t.py", True),
        ("if true; then A=1 timeout 1h srun t; fi", True),
        ('export A="$(scontrol show hostnames | head -1)"', True),
        ("echo ${SLURM_PROCID:-0}", False),
        ("# srun t\necho 'use srun' # srun\ncommand -v srun", False),
        ("cat > other <<'END'\nsrun t\nEND", False),
    ],
)
def test_a_script_that_calls_srun_is_a_batch_script(text, is_batch):
    write(text)
    assert bool(asked(COMMAND | {"nodes": 2}, None).request.runner) == is_batch


def retried(before, after, flags=None, typed=None):
    write(f"#SBATCH {before}")
    rig = Rig()
    rig.add(abilities=(BATCH,))
    job = rig.call("submit", **task_request(COMMAND | (flags or {}), None, print))["id"]
    write(f"#SBATCH {after}")
    return script_change(msgspec.convert(rig.job(job), JobView), COMMAND | (typed or {}), print)


@pytest.mark.parametrize(
    ("before", "after", "option"),
    [
        ("-c1", "--chdir=/tmp", "--chdir"),
        ("-c1", "-d afterok:1", "--dependency"),
        ("-c1", "--export=NONE", "--export"),
        ("--export=ALL,A=1", "-c1", "no longer sets A"),
    ],
)
def test_a_retry_refuses_a_line_that_it_cannot_follow(before, after, option):
    with pytest.raises(BadUsage, match=f"{option}.*submit it anew"):
        retried(before, after)


def test_in_a_retry_an_earlier_env_wins_over_export_and_a_new_one_over_both():
    lines, flags = ("--export=A=1,B=1", "--export=A=1,B=5"), {"env": {"A": "2"}}
    assert retried(*lines, flags)["env"] == {"B": "5"}
    assert retried(*lines, flags, {"env": {"A": "3"}})["env"] == {"A": "3", "B": "5"}


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("submit --dependency=afterok:1 job.sh", "use --after-ok"),
        ("submit -p big job.sh", "use --pool"),
        ("submit --partition big job.sh", "use --pool"),
        ("submit --gres=gpu:1 job.sh", "use --gpus"),
        ("submit --parsable job.sh", "only the job's id"),
        ("update 8 TimeLimit=30", "--time 30m"),
    ],
)
def test_slurms_words_on_the_command_line_get_ours(line, remedy, capsys):
    assert Invocation(line.split()).run() == 2
    assert remedy in capsys.readouterr().err


def test_a_script_is_not_read_as_a_job_file():
    write("true")
    with pytest.raises(BadUsage, match="drop the -f"):
        asked({}, "job.sh")


def test_days_may_come_with_only_hours_or_minutes():
    assert [parse_duration(text) / 3600 for text in ("3-00", "3-12:30")] == [72, 84.5]
