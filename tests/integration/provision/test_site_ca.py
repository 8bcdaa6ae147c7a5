"""The controller's step with the site's own CA, and with an existing etcd or NATS."""

import subprocess

import msgspec
import pytest

from gpufleet.bus.connection import close, connect
from gpufleet.bus.context import load_context
from gpufleet.provision.__main__ import prepare
from gpufleet.provision.plan import DeploymentPlan
from gpufleet.schemas.errors import FleetError
from tests.support.servers import NatsServer
from tests.support.tools import needs

pytestmark = needs("openssl")

HOST = {"name": "c1.lab", "address": "127.0.0.1"}


def plan(folder, **changes):
    fleet = {"etcd": [HOST], "nats": [HOST], "coordinators": ["c1.lab"], "agents": []}
    fleet |= {"secrets_dir": str(folder / "secrets"), "users": [{"name": "admin", "role": "admin"}]}
    return msgspec.convert(fleet | changes, DeploymentPlan)


def site_ca(folder, parts, *limits):
    """Makes a root and an intermediate, and joins these of their files into gpufleet_ca_cert."""
    signed = ["-CA", "root.pem", "-CAkey", "root.key", *limits]
    for name, more in (("root", []), ("issuing", signed)):
        argv = ["openssl", "req", "-x509", "-config", "/dev/null", "-subj", f"/CN={name}", "-noenc", *more]
        argv += ["-newkey", "rsa:2048", "-keyout", f"{name}.key", "-out", f"{name}.pem"]
        argv += ["-addext", "basicConstraints=critical,CA:TRUE", "-addext", "keyUsage=critical,keyCertSign"]
        subprocess.run(argv, cwd=folder, check=True, capture_output=True)
    (folder / "chain").write_bytes(b"".join((folder / part).read_bytes() for part in parts))
    return {"ca_cert": str(folder / "chain"), "ca_key": str(folder / "issuing.key")}


async def test_a_user_trusts_nats_under_an_intermediate(tmp_path):
    prepare(plan(tmp_path, **site_ca(tmp_path, ["issuing.pem", "root.pem"])), with_programs=False)
    server, own = NatsServer(tmp_path / "nats"), tmp_path / "secrets/hosts/c1.lab/nats-server.pem"
    plain = server.command()
    server.command = lambda: [*plain, "--tls", f"--tlscert={own}", f"--tlskey={own}"]
    ca = load_context(tmp_path / "secrets/users/admin/gpufleet.json").ca
    with server:
        context = msgspec.structs.replace(server.user(), url=f"tls://127.0.0.1:{server.port}", ca=ca)
        client = await connect(context, "test")
        assert client.is_connected
        await close(client)


@pytest.mark.parametrize(
    ("parts", "limits", "complaint"),
    [
        (["issuing.pem"], [], "up to the root"),
        (["root.pem", "issuing.pem"], [], "fits its first certificate"),
        (["issuing.pem", "root.pem", "issuing.key"], [], "holds a private key"),
        (
            ["issuing.pem", "root.pem"],
            ["-addext", "nameConstraints=permitted;IP:192.0.2.0/255.255.255.0"],
            "permitted subtree",
        ),
    ],
)
def test_a_ca_that_would_fail_or_leak_is_refused_before_anything_is_written(
    tmp_path, parts, limits, complaint
):
    with pytest.raises(FleetError, match=complaint):
        prepare(plan(tmp_path, **site_ca(tmp_path, parts, *limits)), with_programs=False)
    assert not (tmp_path / "secrets").exists()


def test_a_key_beside_an_existing_nats_ca_is_not_handed_out(tmp_path):
    ca = site_ca(tmp_path, ["root.pem", "root.key"])["ca_cert"]
    with pytest.raises(FleetError, match="holds a private key"):
        prepare(
            plan(tmp_path, nats=[], existing_nats=["tls://n:4222"], existing_nats_ca=ca), with_programs=False
        )


@pytest.mark.parametrize(
    "existing",
    [{"existing_etcd": ["https://e:2379"]}, {"existing_etcd": ["e:2379"], "existing_etcd_cert": "/cert"}],
)
def test_an_existing_etcd_does_not_fall_back_to_plain_text(tmp_path, existing):
    with pytest.raises(msgspec.ValidationError, match="needs gpufleet_existing_etcd_ca"):
        plan(tmp_path, etcd=[], **existing)


def test_the_secrets_cannot_lie_where_ansible_reads_inventories(tmp_path):
    with pytest.raises(msgspec.ValidationError, match="as an inventory"):
        plan(tmp_path, inventories=[str(tmp_path)])
    assert plan(tmp_path, inventories=[str(tmp_path / "inventory.yml")])
    assert plan(tmp_path, inventories=[str(tmp_path)], secrets_dir=str(tmp_path / ".secrets"))
