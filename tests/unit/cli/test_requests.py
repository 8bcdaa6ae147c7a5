"""From flags, directory and environment to the request of `submit`."""

import os

import pytest

from gpufleet.cli.flags import FLAGS, given_keys
from gpufleet.client.submission.environment import inherited, soft_limits, umask
from gpufleet.schemas.errors import BadUsage
from gpufleet.schemas.inputs.request import JobRequest
from tests.support.requests import build_request, changes

NOT_UTF8 = os.fsdecode(b"caf\xe9")


def test_only_the_flags_that_were_given_yield_keys():
    assert given_keys({"cpus": "2", "name": None, "no_queue": False, "gpus": None}) == {"cpus": "2"}


def test_flags_become_typed_keys(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINE", "1")
    flags = {"gpus": ["a100:2", "1"], "memory": "1K", "env": ["A=b=c", "EMPTY=", "MINE"], "workdir": "sub"}
    assert build_request(["true"], flags | {"no_inherit_env": True, "request_id": "r"}) == {
        "umask": umask(),
        "ulimits": soft_limits(),
        "command": ("true",),
        "gpus": ({"model": "a100", "count": 2}, {"model": "any", "count": 1}),
        "memory": 1024,
        "env": {"A": "b=c", "EMPTY": "", "MINE": "1"},
        "private": ("MINE",),
        "workdir": str(tmp_path / "sub"),
        "request_id": "r",
    }


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"gpus": ["4090"]}, "--gpus: .*4090:1"),
        ({"memory": "16"}, "--memory: 16 needs a unit"),
        ({"cpus": "0"}, "--cpus: "),
        ({"stop_grace": "30"}, "--stop-grace: 30 needs a unit"),
        ({"name": "12"}, "--name: .*all digits"),
        ({"env": ["NOT_SET_ANYWHERE"]}, "--env: 'NOT_SET_ANYWHERE' is not set"),
        ({"env": ["=1"]}, "--env: '' cannot be"),
        ({"selector": ["site"]}, "--selector: 'site' is not KEY=VALUE"),
        ({"grid": ["lr=1", "lr=2"]}, "--grid: 'lr' is given twice"),
        ({"cpu_mode": "pinned"}, "--cpu-mode: 'pinned' is not one of"),
        ({"array": "99-0%8"}, "--array: .*backwards; write 0-99"),
        ({"request_id": ""}, "--request-id: "),
    ],
)
def test_an_error_names_its_flag(flags, message):
    with pytest.raises(BadUsage, match=f"^{message}"):
        build_request(["true"], flags)


def test_each_request_has_an_id_of_its_own():
    assert build_request(["true"], {})["request_id"] != build_request(["true"], {})["request_id"]


def test_variables_about_the_callers_own_machine_stay_behind():
    kept = dict.fromkeys(["PATH", "VIRTUAL_ENV", "CUDA_HOME", "NCCL_DEBUG", "RANKING", "HF_TOKEN"], "1")
    left = ["CUDA_VISIBLE_DEVICES", "MASTER_ADDR", "RANK", "HOME", "SSH_AUTH_SOCK", "GPUFLEET_CONTEXT"]
    assert inherited(kept | dict.fromkeys(left, "1")) == kept


def test_a_variable_that_stays_behind_can_be_asked_for(monkeypatch):
    monkeypatch.setenv("DISPLAY", ":1")
    assert build_request(["true"], {"env": ["DISPLAY"]})["env"]["DISPLAY"] == ":1"


def test_a_variable_that_is_not_utf8_is_left_out_aloud(monkeypatch, capsys):
    monkeypatch.setenv("OLD", NOT_UTF8)
    assert "OLD" not in build_request(["true"], {})["env"]
    assert "OLD" in capsys.readouterr().err
    with pytest.raises(BadUsage, match="--env: the value of OLD is not UTF-8"):
        build_request(["true"], {"env": ["OLD"]})


def test_a_deleted_directory_needs_a_workdir(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    with pytest.raises(BadUsage, match="no longer exists"):
        build_request(["true"], {})
    assert build_request(["true"], {"workdir": "/"})["workdir"] == "/"


def test_every_key_of_a_request_has_a_flag():
    unmatched = {flag.key for flag in FLAGS} ^ set(JobRequest.__struct_fields__)
    from_the_shell = {"inherited", "private", "umask", "ulimits", "script", "runner"}
    assert unmatched - from_the_shell == {"command", "no_inherit_env", "terminal"}  # the last is `run -it`


def test_flags_that_exclude_each_other_are_bad_usage():
    with pytest.raises(BadUsage, match="count and array exclude each other"):
        build_request(["true"], {"count": "2", "array": "3"})


def test_changes_hold_just_what_was_given_even_if_it_is_the_default():
    given = {"memory": "1K", "retries": "0", "gpus": ["0"], "env": ["A=1"], "span": False}
    assert changes(given) == {"memory": 1024, "retries": 0, "gpus": (), "env": {"A": "1"}}


def test_the_request_says_which_variables_are_inherited(monkeypatch):
    monkeypatch.setenv("TEMPLATE", "run-{index}")
    monkeypatch.setenv("OUT", "mine")
    names = build_request(["true"], {"env": ["OUT=out-{index}"]})["inherited"]
    assert "TEMPLATE" in names and "OUT" not in names


@pytest.mark.parametrize(
    ("command", "flags", "warning"),
    [
        (["train", "{LR}", "{seed}"], {"grid": ["lr=1,2", "seed=1"]}, "holds {lr}, so"),
        (["train"], {"grid": ["lr=1,2"], "env": ["LR={lr}"]}, None),
        (["train", "${lr}", "{{lr}}"], {"grid": ["lr=1,2"]}, "holds {lr}, so"),
        (["train", "--gpus=1"], {}, "no GPU is booked"),
        (["train", "--gpus", "1"], {"gpus": ["1"]}, None),
        (["train", "{s}"], {"grid": ["s=0-3"]}, "for a range, write s=0..3"),
        (["train", "{s}"], {"grid": ["s=a,b,"]}, "the last value of s is empty"),
    ],
    ids=[
        "unused key",
        "key in a variable",
        "not a placeholder",
        "late --gpus",
        "the program's own --gpus",
        "Slurm's range",
        "trailing comma",
    ],
)
def test_a_slip_that_would_waste_a_run_is_pointed_out(command, flags, warning, capsys):
    assert build_request(command, flags)["command"] == tuple(command)
    said = capsys.readouterr().err
    assert warning in said if warning else said == ""


def test_a_signal_is_read_and_a_files_pattern_may_start_at_home(monkeypatch):
    monkeypatch.setenv("HOME", "/home/ana")
    flags = {"time": "4h", "signal": "sigusr1@5m", "output": "~/{job}.log", "error": "err/{job}"}
    request = build_request(["true"], flags)
    assert request["signal"] == {"name": "USR1", "before": 300}
    assert (request["output"], request["error"]) == ("/home/ana/{job}.log", "err/{job}")
