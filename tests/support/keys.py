"""A fleet key for tests that have no local fleet to make one."""

import base64

from gpufleet.coordinator.sealing import Keyring

KEYRING = Keyring({"test": bytes(32)})


def key_file(folder):
    (path := folder / "fleet.key").write_bytes(b"test " + base64.b64encode(KEYRING.keys["test"]) + b"\n")
    return str(path)
