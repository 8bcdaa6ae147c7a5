"""The fence, unknown outcomes and large commits, against a real etcd."""

import asyncio
import itertools

import pytest

from gpufleet.coordinator.etcd.client import Etcd, EtcdError
from gpufleet.coordinator.etcd.keyspace import Keyspace
from gpufleet.coordinator.etcd.lease import Deposed, Lease
from gpufleet.coordinator.etcd.mirror import Mirror
from gpufleet.coordinator.etcd.store import EtcdStore
from gpufleet.schemas.records import Job
from tests.support.keys import KEYRING
from tests.support.servers import EtcdServer

KEYS = Keyspace("/test/")


class Faulty(Etcd):
    """The real client. `fault(send)` stands between a transaction and etcd."""

    fault = None

    async def write_if(self, *arguments):
        def send():
            return Etcd.write_if(self, *arguments)

        return await (self.fault(send) if self.fault else send())


@pytest.fixture
async def etcd(etcd_server):
    yield (client := Faulty([etcd_server.endpoint]))
    await client.close()


async def elect(etcd):
    lease = await Lease.grant(etcd, 60)
    store = EtcdStore(etcd, KEYS, lease, await etcd.create(KEYS.leader, b"me", lease.id), KEYRING)
    await store.open()
    return store, lease


def jobs(ids, name="job"):
    return {job.key: job for job in (Job(id=i, name=name, user="u", submitted_at=0) for i in ids)}


async def stored(etcd):
    mirror = Mirror(KEYS, KEYRING)
    async for revision, entries in etcd.pages(KEYS.root):
        mirror.apply(revision, entries)
    return mirror.state.records


async def test_a_deposed_leader_that_trusts_its_lease_writes_nothing(etcd):
    old, lease = await elect(etcd)
    await etcd.revoke(lease.id)
    with pytest.raises(Deposed):
        await old.commit(jobs([1]))
    assert lease.is_valid
    assert await stored(etcd) == {}


@pytest.mark.parametrize("landed", [False, True])
async def test_a_timeout_is_settled_and_the_late_copy_cannot_land(etcd, landed):
    store, _ = await elect(etcd)
    late = []

    async def time_out_once(send):
        etcd.fault = None
        late.append(send)
        if landed:
            await send()
        raise EtcdError("timed out")

    etcd.fault = time_out_once
    await store.commit(jobs([1], "first"))
    assert await stored(etcd) == jobs([1], "first")
    await store.commit(jobs([1], "second"))
    assert not await late[0]()
    assert await stored(etcd) == jobs([1], "second")


@pytest.mark.parametrize(("count", "name"), [(300, "many"), (5, "x" * 700_000)], ids=["keys", "bytes"])
async def test_a_large_commit_is_whole_or_absent_wherever_the_leader_dies(etcd, count, name):
    outcomes = []
    for allowed in itertools.count():
        store, lease = await elect(etcd)
        await store.commit(before := jobs(range(count), "old"))
        budget = iter(range(allowed))

        async def die_later(send, budget=budget):
            if next(budget, None) is None:
                raise Deposed("died")
            return await send()

        etcd.fault, after = die_later, jobs(range(count), name)
        (died,) = await asyncio.gather(store.commit(after), return_exceptions=True)
        etcd.fault = None
        await lease.revoke()
        _, lease = await elect(etcd)
        outcomes.append([before, after].index(await stored(etcd)))
        assert [page async for _, page in etcd.pages(KEYS.staged)] == [[]]
        await lease.revoke()
        if died is None:
            break
    assert outcomes == sorted(outcomes)
    assert (outcomes[0], outcomes[-2]) == (0, 1)


async def test_calls_and_watches_move_on_from_a_dead_endpoint(etcd_server, tmp_path_factory):
    dead = EtcdServer(tmp_path_factory.mktemp("never-started"))
    etcd = Etcd([dead.endpoint, etcd_server.endpoint])
    changes = etcd.watch(KEYS.root, 1)
    with pytest.raises(EtcdError, match="never-started"):
        await etcd.get(KEYS.leader)
    await elect(etcd)
    assert (await anext(changes))[1][0].key == KEYS.leader
    await changes.aclose()
    await etcd.close()
