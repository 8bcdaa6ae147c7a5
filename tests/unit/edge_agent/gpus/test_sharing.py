"""The readings that guide and show the sharing of a GPU."""

from gpufleet.edge_agent.gpus import simulated
from gpufleet.edge_agent.gpus.readings import AttemptUsage, advance, instance_reading
from gpufleet.edge_agent.gpus.recent import RecentUtilization
from gpufleet.schemas.messages.link import Booking, Gpu


def test_recent_utilization_is_the_90th_percentile_of_ten_minutes():
    recent = RecentUtilization()
    assert recent.percentile is None
    for second in range(100):
        recent.add(100 - second, second)
    assert recent.percentile == 90
    recent.add(None, 689)
    assert recent.percentile == 9
    recent.add(None, 700)
    assert recent.percentile is None


def test_a_simulated_sharer_stays_within_its_share():
    booking = Booking(gpus=("A",), vram=10)
    running = [
        AttemptUsage(
            job=job, index=0, attempt=1, user="u", booking=booking, pids=(), cpu_s=0, memory_bytes=used
        )
        for job, used in enumerate([50, 4])
    ]
    (gpu,) = simulated.simulate((Gpu(0, "A", "T4", 100),), running, advance({}, running, 0)).readings
    assert (gpu.memory_used, gpu.memory_free) == (14, 86)
    assert [instance_reading(each, 0, {"A": gpu}, 100).gpu_memory_used for each in running] == [10, 4]
    readings = [
        instance_reading(each, cpu, {"A": gpu}, 100) for each, cpu in zip(running, [130, 0], strict=True)
    ]
    assert [(each.gpu_utilization, each.gpu_device_wide) for each in readings] == [(100, False), (0, False)]
