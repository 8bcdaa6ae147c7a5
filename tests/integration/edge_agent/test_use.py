"""A real agent and keeper measure what an attempt uses."""

import sys

from tests.support.waiting import eventually

MIB = 2**20
BURST = "import time\nheld = b'x' * 100 * 2**20\nwhile time.process_time() < 0.1: pass"


async def test_a_short_task_has_its_own_cpu_time_and_peak_memory(leader):
    ending = await leader.ending(await leader.place(sys.executable, "-S", "-c", BURST))
    assert ending.started_at < ending.at
    assert 0.08 <= ending.use.cpu_s < 5 and 100 * MIB <= ending.use.memory_peak < 150 * MIB
    assert ending.use.gpu_mean is ending.use.joules is None
    after = await leader.ending(await leader.place("true"))  # likely under the same parent
    assert after.use.cpu_s < 0.08 and after.use.memory_peak < 30 * MIB


async def test_the_use_of_a_gpu_is_reported_while_it_runs_and_outlasts_the_agent(leader):
    key = await leader.shell("exec sleep 600", gpus=[0])
    so_far = await eventually(lambda: key in leader.report.attempts and leader.report.attempts[key].use)
    leader.kill_agent()
    await leader.start_agent()
    await leader.stop(key)
    ending = await leader.ending(key)
    assert 0 < so_far.measured_s <= ending.use.measured_s <= ending.at - ending.started_at + 0.001
    assert ending.use.gpu_memory_peak > 0
