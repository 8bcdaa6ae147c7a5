"""The check that Ansible runs on a coordinator before it replaces the key file."""

import shlex
import subprocess
from pathlib import Path

import pytest
import yaml

from gpufleet.key_file import new_line

TASKS = Path(__file__).parents[3] / "deploy/ansible/roles/coordinator/tasks/main.yml"
OLD, NEW = new_line(), new_line()


@pytest.mark.parametrize(
    ("present", "pushed", "allowed"),
    [
        (None, OLD, True),
        (OLD, NEW + OLD, True),
        (b"# " + OLD + NEW + OLD, NEW, True),
        (OLD, NEW, False),
        (NEW + OLD, OLD, False),
    ],
    ids=["first", "rotated", "retired", "made anew", "out of date"],
)
def test_the_key_in_use_is_never_taken_away(tmp_path, present, pushed, allowed):
    (task,) = (each for each in yaml.safe_load(TASKS.read_text()) if each["name"] == "Push the fleet key")
    copy = task["ansible.builtin.copy"]
    if present:
        (tmp_path / "present").write_bytes(present)
    (tmp_path / "pushed").write_bytes(pushed)
    command = shlex.split(copy["validate"].replace(copy["dest"], "present") % "pushed")
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, check=False)
    assert (done.returncode == 0, b"lacks the first key" in done.stderr) == (allowed, not allowed)
    assert not any(line.split()[1] in done.stdout + done.stderr for line in (OLD, NEW))
