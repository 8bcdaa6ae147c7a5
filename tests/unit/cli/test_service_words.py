"""Which instance is named as the reason that a service is not ready."""

from types import SimpleNamespace

import pytest

from gpufleet.console.service_words import hindrance

CRASHED, REFUSED, RETIRED = "waits to restart: exited with code 1", "answers HTTP 404", "scaled down by ana"


def instance(reason=None, state="running", version=1):
    return {"state": state, "ready": reason is None, "reason": reason, "version": version}


@pytest.mark.parametrize(
    ("size", "update", "instances", "said"),
    [
        (1, None, [instance()], None),
        (1, None, [instance("starting", "starting")], None),
        (1, None, [instance(CRASHED, "starting")], f"1-0: {CRASHED}"),
        (1, None, [instance("gpu1 is silent", "unknown")], None),
        (1, None, [instance(), instance(RETIRED)], None),
        (1, None, [instance(RETIRED), instance(REFUSED)], f"1-1: {REFUSED}"),
        (1, "running", [instance(), instance(REFUSED, version=2)], f"1-1: {REFUSED}"),
        (1, "running", [instance("replaced by 1-1"), instance(version=2)], None),
    ],
)
def test_only_an_instance_that_is_needed_hinders(size, update, instances, said):
    service = {
        "size": size,
        "ready": sum(each["ready"] for each in instances),
        "version": max(each["version"] for each in instances),
        "updates": [SimpleNamespace(under_way=update == "running")] if update else [],
    }
    numbered = [SimpleNamespace(**each, id=f"1-{index}") for index, each in enumerate(instances)]
    assert hindrance(SimpleNamespace(service=SimpleNamespace(**service), instances=numbered)) == said
