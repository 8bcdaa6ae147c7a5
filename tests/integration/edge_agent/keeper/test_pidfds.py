"""Signalling one very process, on any build of Python."""

import os
import signal
import subprocess

import pytest

from gpufleet.edge_agent.keeper.processes import pidfds, trees


def test_a_signal_arrives_on_a_python_without_pidfds(monkeypatch):
    monkeypatch.delattr(os, "pidfd_open", raising=False)
    monkeypatch.delattr(signal, "pidfd_send_signal", raising=False)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        process = trees.look_at(child.pid)
        namesake = process._replace(start_ticks=process.start_ticks - 1)
        trees.send(namesake, signal.SIGKILL)
        trees.send(process, signal.SIGTERM)
    assert child.returncode == -signal.SIGTERM
    with pytest.raises(ProcessLookupError):
        pidfds.open_for(child.pid)
