"""Attempts that ended before there was a ledger get their entries, with what history says of them."""

import json
import subprocess
import time

import msgspec
import pytest

from gpufleet.bus import subjects
from gpufleet.bus.connection import close, connect
from gpufleet.bus.streams import ensure_streams
from gpufleet.client import connect_async
from gpufleet.coordinator.backup.procedures import restore
from gpufleet.coordinator.core.jobs import ledger, old_jobs
from gpufleet.coordinator.ledger.old_use import with_figures
from gpufleet.coordinator.usage.stored import StoredUsage
from gpufleet.schemas.inputs.config import CoordinatorConfig, StreamLimits
from gpufleet.schemas.messages.history import SAMPLES, Table, chunk_of, instance_series
from tests.integration.upgrade.saved import FIRST
from tests.support.fleet import GPUFLEET
from tests.support.keys import key_file
from tests.support.relay import relaying
from tests.support.rig import A100, Rig
from tests.support.waiting import eventually


async def store(machine, series, points):
    """`points` are times, with the stored columns at each."""
    for at, row in points:
        (table := Table()).append(at_ms := round(at * 1000), row)
        subject = subjects.usage("gpu1", SAMPLES.name, series, at_ms // SAMPLES.period_ms)
        await machine.request(subject, msgspec.msgpack.encode(chunk_of(table, "gpu1", series, False)), 10)


async def test_an_old_job_has_its_times_and_the_use_and_energy_of_its_history(nats_server, monkeypatch):
    rig, began = Rig(), time.time() // 60 * 60 - 7200
    rig.now = rig.now._replace(wall=began)
    agent = rig.add()
    with monkeypatch.context() as before:
        before.setattr(ledger, "write", lambda *_: None)
        job = rig.submit(gpus=2)
        rig.advance(20)
        rig.exit(job, 1)
        rig.advance(40)  # nothing is booked meanwhile
        rig.call("retry", job=job)
        rig.advance(30)
        rig.exit(job)
    for _ in old_jobs.enter_stored(rig.core.fleet):
        rig.flush()
    [batch] = ledger.closed_batches(rig.core.fleet)

    client, machine = (
        await connect(nats_server.coordinator(), "t"),
        await connect(nats_server.machine("gpu1"), "t"),
    )
    await ensure_streams(client, StreamLimits())
    busy = [
        (began + s, {"gpu_utilization": 200 if s < 20 else 500})
        for s in (*range(1, 20, 2), *range(61, 90, 2))
    ]
    async with relaying(client):
        await store(machine, instance_series("f1", f"{job}-0"), busy)
        for gpu in agent.inventory.gpus[:2]:
            await store(machine, ("gpu", gpu.uuid), [(began + s, {"power": 1000}) for s in range(1, 90, 2)])
    history = StoredUsage(client)
    first, second = [await with_figures(history, "f1", e) for e in ledger.entries_in(rig.core.fleet, batch)]
    await close(client)
    await close(machine)

    assert (first.attempt, first.exit_code, first.gpu_models, first.gpu_mean) == (1, 1, (A100[0],) * 2, 20)
    assert first.ended_at - first.started_at == pytest.approx(20, abs=2)
    assert (second.started_at - began, second.ended_at - began) == (60, 90)
    assert (second.gpu_mean, second.measured_s, second.joules, second.metered_s) == (50, 30, 2 * 100 * 30, 30)


async def test_a_coordinator_enters_the_attempts_of_a_first_format_backup(nats_server, etcd_server, tmp_path):
    settings = {"context": str(nats_server.coordinator_file()), "etcd": [etcd_server.endpoint]}
    settings["key_file"] = key_file(tmp_path)
    await restore(msgspec.convert(settings, CoordinatorConfig), FIRST / "fleet.backup", force=False)
    (config := tmp_path / "coordinator.json").write_text(json.dumps(settings))
    with subprocess.Popen([GPUFLEET, "coordinator", "--config", config]) as coordinator:
        try:
            async with connect_async(nats_server.user()) as fleet:
                fleet.patience_s = 60

                async def listed(job):
                    return [
                        (each.instance, each.attempt, each.exit_code) for each in await fleet.attempts(job)
                    ]

                async def is_complete():
                    return not (await anext(fleet.ledger_pages())).incomplete and len(await listed(2)) == 2

                await eventually(is_complete)
                assert await listed(1) == [("1-0", 1, 0), ("1-1", 1, 0), ("1-2", 1, 0)]  # it is archived
                assert await listed(2) == [("2-0", 1, 3), ("2-0", 2, 3)]
                assert await listed(10) == [("10-0", 1, 143), ("10-1", 1, None), ("10-2", 1, None)]
        finally:
            coordinator.kill()


async def test_an_attempt_that_runs_across_the_upgrade_keeps_its_earlier_use(nats_server):
    rig, began = Rig(), time.time() // 60 * 60 - 7200
    rig.now = rig.now._replace(wall=began)
    rig.add()
    job = rig.submit(gpus=1)
    rig.advance(20)
    for _ in old_jobs.enter_stored(rig.core.fleet):
        rig.flush()
    rig.advance(10)
    rig.exit(job)
    [batch] = ledger.closed_batches(rig.core.fleet)
    [entry] = ledger.entries_in(rig.core.fleet, batch)

    client = await connect(nats_server.coordinator(), "t")
    machine = await connect(nats_server.machine("gpu1"), "t")
    await ensure_streams(client, StreamLimits())
    async with relaying(client):
        busy = [(began + s, {"gpu_utilization": 200}) for s in range(1, 30, 2)]
        await store(machine, instance_series("f1", f"{job}-0"), busy)
    by_agent = [msgspec.structs.replace(entry, gpu_mean=90, measured_s=seconds) for seconds in (10, 31)]
    whole, kept = [await with_figures(StoredUsage(client), "f1", each) for each in by_agent]
    await close(client)
    await close(machine)

    assert (whole.gpu_mean, whole.measured_s) == (20, pytest.approx(30, abs=1))
    assert (kept.gpu_mean, kept.measured_s) == (90, 31)
