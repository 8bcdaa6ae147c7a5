"""`gpufleet doctor` on a real fleet whose parts fail one after another, and its judgement of the rest."""

import subprocess
import time

import msgspec
import pytest

from gpufleet.bus.streams import STREAMS
from gpufleet.cli.commands.fleet.doctor import finding_lines
from gpufleet.coordinator import certificates
from gpufleet.doctor import control, members
from gpufleet.doctor.findings import ok, warning
from gpufleet.schemas.messages.checkup import Checkup, EtcdEndpoint, EtcdState, JetStreamState, StreamState
from tests.support.made_up_picture import picture
from tests.support.tools import needs
from tests.support.waiting import until

DAY_S = 86400


def doctor(fleet, *flags):
    """The messages of each level, with their checks."""
    reply = fleet.json("doctor", *flags, check=False)
    assert all(bool(each["remedy"]) == (each["level"] != "ok") for each in reply["findings"])
    return {
        level: "\n".join(f"{f['check']}: {f['message']}" for f in reply["findings"] if f["level"] == level)
        for level in ("ok", "warning", "failure")
    }


@pytest.mark.slow
def test_it_says_what_is_wrong_as_one_part_after_another_fails(make_fleet):
    fleet = make_fleet().up()
    said = doctor(fleet)
    assert (said["warning"], said["failure"]) == ("", "")
    for words in ("it has a quorum", "standbys", "1 ready, 1 simulated", "clocks", "versions", *STREAMS):
        assert words in said["ok"]
    refused = fleet.json("doctor", "--context", fleet.user_file("ana"), check=False)
    assert refused["error"]["code"] == "forbidden"

    fleet.call("gpu-quarantine", {"machine": "gpu1", "index": 2, "reason": "loud fan"})
    assert "gpufleet gpu clear gpu1:2" in fleet.cli("doctor").stdout

    fleet.kill("etcd")
    until(lambda: fleet.call("status")["leader"] is None)
    said = doctor(fleet)
    assert "leader: there is none" in said["failure"] and "no quorum" in said["failure"]
    assert STREAMS[0] in said["ok"]

    fleet.up().kill("nats")
    done = fleet.cli("doctor", check=False, env={"GPUFLEET_CONTEXT": None})
    assert (done.returncode, "ended: nats\n" in done.stdout) == (1, True)
    said = doctor(fleet, "--config", fleet.dir / "coordinators/coordinator-1/settings.json")
    assert "cannot reach NATS" in said["failure"] and "it has a quorum" in said["ok"]


@needs("openssl")
@pytest.mark.parametrize("days", [40, 20_000])  # from 2050 on, X.509 writes its times differently
def test_a_certificate_warns_before_it_expires_and_fails_after(tmp_path, days):
    command = f"openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -days {days} -keyout key -out cert"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    (found,) = certificates.in_file("test", str(tmp_path / "cert"))
    assert found.expires_at == pytest.approx(time.time() + days * DAY_S, abs=600)
    moments = [found.expires_at + offset * DAY_S for offset in (-31, -29, 1)]
    levels = [next(control.check_certificates([found], now)).level for now in moments]
    assert levels == ["ok", "warning", "failure"]


def checkup(endpoint=None, names=STREAMS, **stream):
    healthy = {"size": 0, "limit": 100, "replicas": 3, "has_leader": True, "lagging": ()}
    endpoints = (EtcdEndpoint(endpoint="a"), EtcdEndpoint(endpoint="b", **(endpoint or {})))
    return Checkup(
        coordinator="c1",
        version="0.1.0",
        asked_at=0,
        answered_at=0,
        etcd=EtcdState(problem=None, members=("a", "b", "c"), endpoints=endpoints, quota=100),
        jetstream=JetStreamState(
            replicas=3, streams=tuple(StreamState(name=n, **healthy | stream) for n in names)
        ),
        certificates=(),
    )


@pytest.mark.parametrize(
    ("seen", "levels"),
    [
        (checkup(), set()),
        (checkup({"problem": "refused"}), {"warning"}),
        (checkup({"size": 70}), {"warning"}),
        (checkup({"size": 90, "size_in_use": 90}), {"failure"}),
        (checkup({"alarms": ("memberID:1 alarm:NOSPACE",)}), {"failure"}),
        (checkup(size=95), set()),  # the leader judges whether that is enough history
        (checkup(names=(*STREAMS, "OBJ_ana"), size=95), {"warning"}),
        (checkup(replicas=1), {"warning"}),
        (checkup(lagging=("n2",)), {"warning"}),
        (checkup(has_leader=False), {"failure"}),
    ],
)
def test_a_lack_of_room_or_of_replicas_is_found(seen, levels):
    assert {f.level for f in [*control.check_etcd([seen]), *control.check_streams([seen])]} - {"ok"} == levels


def test_silence_skew_and_mixed_versions_are_named():
    ready = msgspec.structs.replace(picture(1).machines[0], name="a", simulated=False, version="0.0.1")
    silent = msgspec.structs.replace(ready, name="b", state="silent")
    assert [f.level for f in members.check_machines([ready, silent])] == ["warning"]
    assert [f.level for f in members.check_machines([silent])] == ["failure"]
    assert [f.message for f in members.check_clocks({"c1": 0.1, "c2": -9.9}, "c1")] == [
        "c2 is 10 s behind c1"
    ]
    assert "0.0.1: a" in members.check_versions({}, [ready]).message


def test_findings_wrap_under_their_column_and_keep_commands_whole():
    findings = [
        ok("etcd", "it has a quorum"),
        warning("GPUs", "GPU 1 of gpu1 is quarantined: Xid 79", "reset it, then `gpufleet gpu clear a:1`"),
    ]
    assert finding_lines(findings, 44) == [
        "ok       etcd  it has a quorum",
        "warning  GPUs  GPU 1 of gpu1 is quarantined:",
        "               Xid 79",
        "               remedy: reset it, then",
        "                 `gpufleet gpu clear a:1`",
    ]
    assert len(finding_lines(findings, None)) == 3
