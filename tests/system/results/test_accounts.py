"""Users whom no machine maps to an account are kept apart by uids of their own."""

import os
import tempfile
from pathlib import Path

import pytest

from gpufleet.edge_agent.host.accounts import resolves_names
from tests.support.accounts import fleet_accounts
from tests.support.file_trees import contents
from tests.support.link import Link
from tests.support.waiting import until

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can run tasks as another account")
ANN, BO = f"ann{os.getpid()}", f"bo{os.getpid()}"


@pytest.fixture(scope="module")
def files():
    with tempfile.TemporaryDirectory() as folder, fleet_accounts(ANN, BO):
        os.chmod(folder, 0o711)
        yield Path(folder)


def as_root(fleet, files, machine, **more):
    env = {"GPUFLEET_AGENT_RUN_AS_AGENT": "false", "GPUFLEET_AGENT_FILES_DIR": str(files / machine)}
    return Link(fleet, machine, env=env | more)


def output(fleet, script, user, on="gpu1", **request):
    job = fleet.submit("sh", "-ec", script, user=user, on=on, **request)
    state, said = fleet.wait(job)["state"], fleet.cli("logs", job)
    assert state == "succeeded", (said.stdout, said.stderr, fleet.job(job))
    return said.stdout.split()


def test_users_can_neither_read_nor_signal_each_others_tasks(fleet, files):
    with as_root(fleet, files, "gpu1"), as_root(fleet, files, "gpu2"):
        make = 'for d in "$PWD" "$TMPDIR" "$HOME"; do echo mine > "$d/f"; all="$all $d/f"; done'
        script = f"{make}; echo $$ $all /proc/$$/environ; exec sleep 600"
        job = fleet.submit("sh", "-ec", script, user=ANN, on="gpu1", umask=0)
        pid, *paths = until(lambda: fleet.cli("logs", job).stdout.split())
        reads = f"for p in {' '.join(paths)}; do cat $p >/dev/null 2>&1 && echo yes || echo no; done"
        tries = f"{reads}; kill -0 {pid} 2>/dev/null && echo yes || echo no"
        assert output(fleet, tries, BO) == ["no"] * 5
        assert output(fleet, tries, ANN) == ["yes"] * 5

        ids = "id -u; id -G; echo $USER $LOGNAME"
        uid, groups, *names = fleet.cli("exec", job, "--", "sh", "-c", ids).stdout.split()
        assert groups == uid and names == [f"fleet-{ANN}"] * 2
        assert output(fleet, "id -u", ANN, on="gpu2") == [uid] != output(fleet, "id -u", BO, on="gpu2")
        fleet.stop_all()
        assert output(fleet, 'cat "$HOME/f"', ANN) == ["mine"]
        if resolves_names():
            assert output(fleet, "whoami; id -gn", ANN) == names


def test_what_an_attempt_left_as_nobody_passes_to_the_next(fleet, files, tmp_path):
    script = "umask 77; mkdir -p d; echo $USER >> d/a; cp d/a b; test $GPUFLEET_ATTEMPT = 2"
    with as_root(fleet, files, "gpu1", GPUFLEET_AGENT_DEFAULT_ACCOUNT="nobody"):
        job = fleet.submit("sh", "-ec", script, user=ANN, on="gpu1")
        assert fleet.wait(job)["state"] == "failed"
    with as_root(fleet, files, "gpu1"):
        fleet.call("retry", {"job": job})
        assert fleet.wait(job)["state"] == "succeeded"
        fleet.cli("fetch", job, "--into", tmp_path)
    assert contents(tmp_path) == dict.fromkeys(["d/a", "b"], f"nobody\nfleet-{ANN}\n")
