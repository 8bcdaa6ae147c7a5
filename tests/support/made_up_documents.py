"""The API's documents, with only what a test cares about spelt out."""

from gpufleet.schemas.inputs.request import GpuAsk, JobRequest
from gpufleet.schemas.messages.link import Isolation
from gpufleet.schemas.messages.views import GpuView, InstanceView, JobView, MachineView, Totals

GIB = 2**30


def gpu(index, model="A100", **changes):
    fields = {
        "machine": "gpu1",
        "uuid": f"GPU-{index}",
        "memory_total": 80 * GIB,
        "state": "free",
        "jobs": [],
    }
    fields |= dict.fromkeys(("memory_used", "memory_free", "utilization", "reason"))
    fields |= {"job_count": 0, "mig": False, "outsiders": (), "simulated": False}
    return GpuView(index=index, model=model, **fields | changes)


def machine(name="gpu1", **changes):
    fields = {"state": "ready", "draining": False, "simulated": False, "pool": "default", "labels": {}}
    fields |= {"address": "192.0.2.1", "version": "1", "cpus": 8, "cpus_booked": 0.0, "instance_count": 0}
    fields |= {"memory": 64 * GIB, "memory_booked": 0, "isolation": Isolation(), "problems": []}
    return MachineView(name=name, token=name, **fields | {"gpus": [gpu(0), gpu(1)]} | changes)


def instance(started_at, ended_at, **changes):
    fields = {"id": "1-0", "attempt": 1, "machine": "gpu1", "gpus": [0], "simulated": False, "version": 1}
    fields |= dict.fromkeys(("address", "cause", "exit_code", "reason"))
    fields |= {"ready": False, "state": "running" if ended_at is None else "succeeded"}
    return InstanceView(started_at=started_at, ended_at=ended_at, **fields | changes)


def job(id="1", gpus=1, size=1, vram=None, **changes):
    fields = {"name": "train", "kind": "task", "user": "ana", "state": "running", "submitted_at": 0.0}
    fields |= dict.fromkeys(("model_id", "ended_at", "reason", "exit_code"))
    fields |= {"counts": {"running": size}, "instances": [], "priority": 0}
    request = JobRequest(gpus=(GpuAsk(count=gpus),), vram=vram)
    totals = Totals(instances=size, gpus=gpus * size, cpus=size, memory=0)
    return JobView(id=id, request=request, totals=totals, **fields | changes)
