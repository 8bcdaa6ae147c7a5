"""What a run of the tests says and does when a program is missing."""

import os
import subprocess
import sys

import pytest

from tests.support.checkout import CHECKOUT

SUITE = """
import pytest
from tests.support.tools import needs, require

@needs("sh", "no-such-shell")
def test_marked(): pass
def test_inside(): require("no-such-compiler", "no-such-shell")
def test_other_kernel(): pytest.skip("needs cgroup v2")
def test_present(): require("sh")
"""


@pytest.mark.parametrize(
    ("ci", "code", "counts", "line"),
    [
        (
            "",
            0,
            "1 passed, 3 skipped",
            "Skipped: not installed: no-such-compiler, no-such-shell (as root, ./run test installs them); "
            "needs cgroup v2",
        ),
        ("true", 1, "1 failed, 1 passed, 1 skipped, 1 error", "Skipped: needs cgroup v2"),
    ],
)
def test_missing_programs_are_named_in_one_line_and_fail_in_ci(tmp_path, ci, code, counts, line):
    (tmp_path / "test_it.py").write_text(SUITE)
    env = os.environ | {"CI": ci, "PYTHONPATH": str(CHECKOUT)}
    env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.support.tools"]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    lines = done.stdout.splitlines()
    assert done.returncode == code and lines[-1].startswith(counts)
    assert [each for each in lines if each.startswith("Skipped")] == [line]
