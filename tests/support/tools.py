"""Skips the tests whose programs are not installed, and says so in one line. In CI they fail instead.

`tests/install-tools` installs the programs. `tests/conftest.py` loads the two hooks.
"""

import os
import shutil

import pytest

MISSING = "not installed: "


def why_missing(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return MISSING + ", ".join(missing) if missing else None


def needs(*programs):
    """A mark for a test or a module."""
    reason = why_missing(*programs)
    return pytest.mark.skipif(reason is not None, reason=str(reason))


def require(*programs):
    """The same from inside a test or a fixture."""
    if reason := why_missing(*programs):
        pytest.skip(reason)


def _reason(report):
    return report.longrepr[2].removeprefix("Skipped: ")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    report = yield
    skipped = report.skipped and not hasattr(report, "wasxfail")
    if skipped and os.environ.get("CI") == "true" and _reason(report).startswith(MISSING):
        report.outcome, report.longrepr = "failed", f"{_reason(report)}; in CI that is a failure"
    return report


def pytest_terminal_summary(terminalreporter):
    reasons = {_reason(report) for report in terminalreporter.stats.get("skipped", [])}
    lists = {reason for reason in reasons if reason.startswith(MISSING)}
    programs = sorted({name for reason in lists for name in reason.removeprefix(MISSING).split(", ")})
    missing = [f"{MISSING}{', '.join(programs)} (as root, ./run test installs them)"] if programs else []
    if reasons:
        terminalreporter.write_line(f"Skipped: {'; '.join(missing + sorted(reasons - lists))}")
