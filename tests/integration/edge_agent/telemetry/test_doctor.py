"""`gpufleet doctor --local`, with no fleet, on the C stand-in for the driver."""

import json
import os
import stat
import subprocess

import pytest

from gpufleet.doctor.gpus import check_device_nodes
from gpufleet.edge_agent.gpus.cards import GpuSurvey, NvmlCard
from tests.support import nvml as faults
from tests.support.fleet import GPUFLEET
from tests.support.nvml import Card, Nvml


@pytest.fixture
def doctor(tmp_path):
    def doctor(nvml, *flags):
        (config := tmp_path / "agent.yaml").write_text(f"state_dir: {tmp_path / 'state'}")
        command = [GPUFLEET, "doctor", "--local", "--config", config, *flags]
        return subprocess.run(command, env=os.environ | nvml.environment, capture_output=True, text=True)

    return doctor


def test_each_finding_has_a_remedy(doctor, tmp_path):
    odd = Card(persistent=0, mig=1, ecc_uncorrected=2, process_memory={os.getpid(): 2**30})
    done = doctor(
        Nvml(tmp_path / "nvml", [Card(process_memory={}), odd, Card(all=faults.GPU_IS_LOST)]), "--json"
    )
    findings = json.loads(done.stdout)["findings"]
    assert done.returncode == 1
    assert all(bool(each["remedy"]) == (each["level"] != "ok") for each in findings)
    assert [each["level"] for each in findings if each["check"] == "GPU 0"] == ["ok"]
    said = " ".join(each["message"] for each in findings)
    for words in ("1 cannot be read", "persistence", "MIG", "2 uncorrectable", f"pid {os.getpid()} of"):
        assert words in said
    assert {"isolation", "podman", "state directory", "accounts"} <= {each["check"] for each in findings}
    assert not (tmp_path / "state").exists()


def test_a_mismatched_driver_fails_and_a_cpu_machine_passes(doctor, tmp_path):
    nvml = Nvml(tmp_path / "nvml", [])
    nvml.driver(init=faults.VERSION_MISMATCH)
    done = doctor(nvml)
    assert (done.returncode, "remedy: reboot" in done.stdout) == (1, True)
    nvml.driver(init=faults.DRIVER_NOT_LOADED)
    done = doctor(nvml)
    assert (done.returncode, "a CPU machine" in done.stdout) == (0, True)


def test_device_nodes_are_checked_by_their_minor_numbers(tmp_path):
    try:
        for name, minor in {"nvidiactl": 255, "nvidia-uvm": 0, "nvidia3": 3, "nvidia4": 0}.items():
            os.mknod(tmp_path / name, stat.S_IFCHR, os.makedev(195, minor))
            os.chmod(tmp_path / name, 0o666)
    except PermissionError:
        pytest.skip("making device nodes takes root")
    found = [
        next(check_device_nodes(GpuSurvey(cards={"A": NvmlCard(minor=minor)}), tmp_path))
        for minor in (3, 4, 5)
    ]
    assert [each.level for each in found] == ["ok", "failure", "failure"]
