"""A fleet whose streams are too small says so beforehand, and its answers say where history was cut."""

import pytest

from tests.support.waiting import until

SETTINGS = {
    "GPUFLEET_COORDINATOR_STREAMS": "{archive_size: 6K, minutes_size: 2K, samples_size: 2K}",
    "GPUFLEET_COORDINATOR_ARCHIVE_AFTER": "0s",
    "GPUFLEET_COORDINATOR_ARCHIVE_SETTLE": "0s",
    "GPUFLEET_AGENT_TELEMETRY_INTERVAL": "0.1s",
}


@pytest.mark.slow
def test_it_warns_first_and_then_each_answer_names_the_cut(make_fleet):
    fleet = make_fleet(coordinators=1, env=SETTINGS).up()
    until(lambda: len(fleet.items("warnings")) == 3)
    findings = [each for each in fleet.json("doctor")["findings"] if each["check"] == "history"]
    assert [each["level"] for each in findings] == ["warning"] * 3
    assert "streams.archive_size" in findings[0]["remedy"] and "will keep only" in findings[0]["message"]
    assert "streams.minutes_size" in fleet.cli("warnings").stdout
    assert fleet.call("usage", {"machine": "gpu1"})["cut_at"] is None

    def sweep():
        job = fleet.wait(fleet.submit("sleep", "1", array=4))["id"]
        until(lambda: fleet.call("jobs", {"all": True})["items"] == [], what="the job to leave etcd")
        return job

    def is_cut():
        sweep()
        archived = fleet.call("jobs", {"all": True, "cursor": "archive:1"})
        return "cut_at" in archived and fleet.call("usage", {"machine": "gpu1"})["cut_at"]

    first = sweep()
    until(is_cut)
    assert "dropped jobs that ended before 20" in fleet.cli("jobs", "--all", "--json").stderr
    error = fleet.json("job", first, check=False)["error"]
    assert (error["code"], error["cut_at"] > 0) == ("not_found", True)
    assert f"job {first} is no longer kept" in error["message"]
    said = fleet.cli("usage", "--machine", "gpu1", "--json")
    assert "is no longer kept" in said.stderr and '"samples_cut_at":1' in said.stdout
