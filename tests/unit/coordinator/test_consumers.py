"""What a user's request for a consumer of telemetry becomes before JetStream sees it."""

import json

import pytest

from gpufleet.bus.streams import TELEMETRY_STREAM
from gpufleet.coordinator.jetstream.consumers import MAX_IDLE_NS, Refused, confined, owned, signals_own


def config_of(name="", **config):
    return confined("ana", name, json.dumps({"stream_name": TELEMETRY_STREAM, "config": config}).encode())[
        "config"
    ]


def test_a_name_is_marked_once_and_for_one_user():
    assert config_of("x")["name"] == config_of(name=owned("ana", "x"))["name"] != owned("bob", "x")
    assert config_of()["name"] != config_of()["name"]


@pytest.mark.parametrize(
    ("asked", "given"), [(None, MAX_IDLE_NS), (-1, MAX_IDLE_NS), (2**62, MAX_IDLE_NS), (5, 5)]
)
def test_a_durable_consumer_does_not_stay_for_ever(asked, given):
    assert config_of(durable_name="x", inactive_threshold=asked)["inactive_threshold"] == given


def test_unknown_settings_are_dropped_as_jetstream_would_take_them_in_any_case():
    assert config_of("x", direct=True, Deliver_Subject="gpufleet.api.bob.x").keys() == {"name"}


@pytest.mark.parametrize(
    "config",
    [
        {"deliver_subject": "_INBOX.user.anabel.x"},
        {"deliver_subject": "_INBOX.user.ana.x y"},
        {"deliver_subject": ["_INBOX.user.ana.x"]},
        {"durable_name": "a.b"},
        {"durable_name": 7},
    ],
)
def test_a_bad_name_or_destination_is_refused(config):
    with pytest.raises(Refused):
        config_of(**config)


@pytest.mark.parametrize("before", [[], ["_", "account"]])
def test_only_the_owner_acknowledges(before):
    tokens = [*before, TELEMETRY_STREAM, owned("ana", "x"), "1", "2"]
    assert signals_own("ana", tokens)
    assert not signals_own("bob", tokens)
