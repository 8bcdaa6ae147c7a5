"""The playbook's script for hosts reads the keeper's journal by itself, and must agree with its writer."""

import json
import runpy

from gpufleet.edge_agent.storage.journal import Journal
from gpufleet.edge_agent.storage.state_dir import KEEPER_JOURNAL
from tests.support.checkout import CHECKOUT


def record(**fields):
    return json.dumps(fields).encode()


def test_it_counts_the_attempts_that_have_not_ended(tmp_path):
    live_attempts = runpy.run_path(str(CHECKOUT / "deploy/ansible/files/host.py"))["_live_attempts"]
    assert live_attempts(tmp_path) == 0
    journal = Journal(tmp_path / KEEPER_JOURNAL)
    journal.write({name: record(pid=7) for name in ("runs", "ends", "forgotten")})
    assert live_attempts(tmp_path) == 3
    journal.write({"ends": record(pid=7, ended_at=1.5), "forgotten": None})
    with (tmp_path / KEEPER_JOURNAL).open("ab") as file:
        file.write(b'0badc0de torn\t{"pid')
    assert live_attempts(tmp_path) == 1
