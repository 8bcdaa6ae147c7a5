"""The key file, and what a key opens."""

import stat

import pytest

from gpufleet import key_file
from gpufleet.coordinator.sealing import Keyring, MissingKey
from gpufleet.schemas.errors import FleetError


def test_after_a_rotation_the_new_key_seals_and_both_open(tmp_path):
    key_file.create_if_missing(path := tmp_path / "fleet.key")
    old, name = Keyring.load(path), key_file.rotate(path)
    key_file.create_if_missing(path)
    new = Keyring.load(path)
    assert (list(new.keys), stat.S_IMODE(path.stat().st_mode)) == ([name, old.current], 0o600)
    assert new.open(old.seal(b"value")) == new.open(new.seal(b"value")) == b"value"
    assert new.seal(b"value") != new.seal(b"value")
    with pytest.raises(MissingKey):
        old.open(new.seal(b"value"))


def test_no_changed_or_shortened_bytes_open():
    sealed = (keyring := Keyring({"k": bytes(32)})).seal(b"value")
    for at in range(1, len(sealed)):
        for damaged in (sealed[:at], sealed[:at] + bytes([sealed[at] ^ 1]) + sealed[at + 1 :]):
            with pytest.raises(MissingKey):
                keyring.open(damaged)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("# none\n", "no fleet key"),
        ("\nk hunter2\n", "line 2"),
        (f"k {'A' * 43}=\nk {'Q' * 43}=", "two keys"),
    ],
)
def test_a_bad_key_file_is_refused_and_left_alone(tmp_path, text, problem):
    (path := tmp_path / "fleet.key").write_text(text)
    with pytest.raises(FleetError, match=problem) as refusal:
        key_file.rotate(path)
    assert ("hunter2" in refusal.value.message, path.read_text()) == (False, text)
