"""Each user has one uid, on every machine and under every leader."""

import pytest

from gpufleet.coordinator.core.machines.uids import first_free
from gpufleet.schemas.errors import FleetError
from gpufleet.schemas.inputs.config import DEFAULT_UIDS, CoordinatorConfig
from gpufleet.schemas.inputs.reader import read
from gpufleet.schemas.messages.link import NO_FREE_UID
from tests.support.rig import Rig


def uid_sent(rig, user, machine):
    job = int(rig.submit(by=user, on=[machine]))
    return rig.core.fleet.attendance[machine].sent[f"{job}-0.1"].uid


def test_a_uid_is_its_users_alone_and_outlasts_the_leader():
    rig = Rig(uid_range=(70000, 70002))
    rig.add("gpu1"), rig.add("gpu2")
    uids = {user: uid_sent(rig, user, "gpu1") for user in ("ann", "bo", "cy")}
    assert sorted(uids.values()) == [70000, 70001, 70002]
    rig.call("quota-set", by="admin", user="bo", gpus=[])
    rig.elect()
    rig.advance(2)
    assert {user: uid_sent(rig, user, "gpu2") for user in ("cy", "bo", "ann")} == uids
    assert uid_sent(rig, "di", "gpu2") == NO_FREE_UID


def test_a_uid_alone_does_not_put_its_user_in_the_list_of_quotas():
    rig = Rig()
    rig.add("gpu1")
    for user in ("ann", "bo"):
        uid_sent(rig, user, "gpu1")
    rig.call("quota-set", by="admin", user="bo", gpus=[{"model": "any", "count": 1}])
    job = rig.submit(by="cy", gpus=1)
    rig.advance(120, step=60)
    rig.exit(job)
    rig.elect()
    assert [each["user"] for each in rig.call("quota-list")["items"]] == ["bo", "cy"]


def test_the_name_decides_the_uid_whoever_came_first():
    others = {first_free(f"user{number}", DEFAULT_UIDS, set()) for number in range(500)}
    assert len(others) == 500
    assert first_free("ann", DEFAULT_UIDS, others) == first_free("ann", DEFAULT_UIDS, set())


@pytest.mark.parametrize("text", ["0-99999", "60000-70000", "80000-70000", "70000-4294967295", "many"])
def test_a_range_with_reserved_uids_is_refused(text):
    with pytest.raises(FleetError, match="FIRST-LAST within 65536-2147483647"):
        read(CoordinatorConfig, {"uid_range": text})
