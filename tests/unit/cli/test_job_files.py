"""Job files, as people type and save them, and how flags combine with them."""

import json
from pathlib import Path

import pytest
import yaml
from jsonschema import validate

from gpufleet.client.submission.environment import soft_limits, umask
from gpufleet.schemas import publish
from gpufleet.schemas.errors import BadUsage, FleetError
from tests.support.checkout import CHECKOUT
from tests.support.requests import build_request

EXAMPLES = CHECKOUT / "examples"
JOB = """\
command: [echo, 007, no]
gpus: 4090:2
time: 12:00:00
on: gpu1
selector: {ecc: no, python: 3.10}
grid: {lr: [0.10, 1e-3]}
mem: 1K
after_ok: 12
no_inherit_env: yes
workdir: /data
request_id: r
"""
REQUEST = {
    "command": ("echo", "007", "no"),
    "gpus": ({"model": "4090", "count": 2},),
    "time": 43200,
    "on": ("gpu1",),
    "selector": {"ecc": "no", "python": "3.10"},
    "grid": {"lr": ("0.10", "1e-3")},
    "memory": 1024,
    "after_ok": ("12",),
    "workdir": "/data",
    "request_id": "r",
    "umask": umask(),
    "ulimits": soft_limits(),
}
SAVED = {
    "plain": JOB.encode(),
    "byte order mark": JOB.encode("utf-8-sig"),
    "CRLF": JOB.replace("\n", "\r\n").encode(),
    "JSON": json.dumps(yaml.load(JOB, yaml.BaseLoader)).encode("utf-8-sig"),
}


@pytest.fixture
def build(tmp_path):
    def build(content, command=None, **flags):
        (tmp_path / "job.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return build_request(command, flags, tmp_path / "job.yaml")

    return build


@pytest.mark.parametrize("how", SAVED)
def test_values_are_read_as_written_however_the_file_was_saved(build, how):
    assert build(SAVED[how]) == REQUEST


def test_flags_replace_values_and_add_to_maps(build):
    assert build(JOB, ["true"], gpus=["l4"], memory="2K", selector=["ecc=yes", "site=hq"]) == REQUEST | {
        "command": ("true",),
        "gpus": ({"model": "l4", "count": 1},),
        "memory": 2048,
        "selector": {"ecc": "yes", "python": "3.10", "site": "hq"},
    }


def test_the_files_variables_beat_inherited_ones_and_flags_beat_both(build, monkeypatch):
    for name in "ABC":
        monkeypatch.setenv(name, "shell")
    env = build("env: {B: file, C: file}", ["true"], env=["C=flag"])["env"]
    assert [env[name] for name in "ABC"] == ["shell", "file", "flag"]


def test_a_relative_workdir_starts_at_the_file(tmp_path, monkeypatch):
    (tmp_path / "jobs").mkdir()
    monkeypatch.chdir(tmp_path)
    for text, expected in [("workdir: src", tmp_path / "jobs/src"), ("workdir: null\nenv:", tmp_path)]:
        (tmp_path / "jobs/job.yaml").write_text(text)
        assert build_request(["true"], {"env": ["A=1"]}, Path("jobs/job.yaml"))["workdir"] == str(expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cpus: 1\r\nretires: 2\r\n", "line 2: retires: unknown key; did you mean 'retries'"),
        ("cpus: 1\nmax-parallel: 2", "line 2: .*did you mean 'max_parallel'"),
        ("gpus: 1\ngpus: 2", "line 2: 'gpus' is repeated"),
        ("memory: 1G\nmem: 2G", "line 2: mem is short for memory"),
        ("cpus: 1\nmem: 16", "line 2: mem: 16 needs a unit"),
        ("cpus: 1\ntime: 12:00", "line 2: .*hours or minutes"),
        ("cpus: 1\nname: 12", "line 2: .*all digits"),
        ("cpus: 1\ncommand: python train.py", "line 2: command: must be a list"),
        ("cpus: 1\nnodes: 2\ncount: 2", "line 2: nodes and count exclude each other"),
    ],
)
def test_a_mistake_has_its_line(build, text, message):
    with pytest.raises(FleetError, match=f"job.yaml, {message}"):
        build(text, ["true"])


def test_an_empty_file_is_not_taken_for_a_job_that_needs_nothing(build):
    with pytest.raises(FleetError, match="is empty"):
        build("", ["true"])


def test_a_file_without_a_command_needs_one(build):
    with pytest.raises(BadUsage, match="no command"):
        build("gpus: 1")


def test_the_published_schema_takes_the_short_forms():
    document = {"command": ["true"], "mem": "1G", "no_inherit_env": True, "on": "gpu1", "after_ok": [12]}
    validate(document | {"grid": {"lr": "1,2"}}, json.loads((publish.FOLDER / "file.job.json").read_text()))


def test_the_example_is_a_job():
    assert build_request(None, {}, EXAMPLES / "job.yaml")["grid"]["lr"] == ("0.10", "1e-3")
