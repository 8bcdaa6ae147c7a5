"""What the plugin does with no fleet: it leaves other executors alone, and translates parameters."""

import subprocess
import sys

import pytest
import submitit

from gpufleet.submitit.parameters import job_keys
from gpufleet.submitit.stage import REQUEUE_EXIT


def test_loading_the_plugins_imports_no_client_and_picks_the_local_executor():
    code = (
        "import submitit, sys\n"
        "print(submitit.AutoExecutor('logs').cluster, 'gpufleet' in submitit.core.plugins.get_executors())\n"
        "print([name for name in ('gpufleet.client', 'gpufleet.schemas', 'nats') if name in sys.modules])"
    )
    ran = subprocess.run([sys.executable, "-c", code], env={"PATH": ""}, capture_output=True, text=True)
    assert (ran.stdout, ran.stderr) == ("local True\n[]\n", "")


def test_slurm_keeps_its_unprefixed_parameters_and_its_errors(tmp_path, monkeypatch):
    (tmp_path / "srun").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    executor = submitit.AutoExecutor(tmp_path)
    with pytest.warns(UserWarning, match="slurm_"):
        executor.update_parameters(time=7, array_parallelism=2, exclude="n1", gpufleet_pool="desks")
    assert (executor.cluster, executor.parameters) == (
        "slurm",
        {"time": 7, "array_parallelism": 2, "exclude": "n1"},
    )
    with pytest.raises(NameError, match="memory"):
        executor.update_parameters(memory="4G")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("pol", "pool"),
        ("requeue", "no parameter 'requeue'"),
        ("max_num_timeout", "belongs in the constructor"),
    ],
)
def test_an_unknown_parameter_is_refused(tmp_path, name, words):
    with pytest.raises(ValueError, match=words):
        submitit.AutoExecutor(tmp_path, cluster="gpufleet").update_parameters(**{f"gpufleet_{name}": 1})


def warned(before):
    return {"signal": {"name": "USR2", "before": before}, "requeue": 3, "requeue_exit": REQUEUE_EXIT}


@pytest.mark.parametrize(
    ("parameters", "keys"),
    [
        ({"nodes": 1, "gpus_per_node": 0, "mem_gb": 0}, {}),
        ({"timeout_min": 60}, {"time": 3600, **warned(90)}),
        ({"timeout_min": 1}, {"time": 60, **warned(30)}),
        ({"timeout_min": 1, "time": "4h", "signal_delay_s": 300}, {"time": "4h", **warned(300)}),
        ({"cpus_per_task": 3, "tasks_per_node": 2, "mem_gb": 0.5}, {"cpus": 6, "memory": 2**29}),
        ({"gpus_per_node": 1, "gpus": "a100:2", "nodes": 2}, {"gpus": "a100:2", "nodes": 2}),
    ],
)
def test_parameters_become_keys(parameters, keys):
    assert job_keys(parameters, "USR2", 3) == {"name": "submitit"} | keys
