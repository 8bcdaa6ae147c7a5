"""Background answers are bounded for each user and for all."""

import asyncio

from gpufleet.coordinator.concurrency import Errands


async def test_errands_take_up_room_until_they_end():
    errands, never = Errands(in_all=3, per_user=2), asyncio.Event()
    for _ in range(2):
        errands.start("alice", never.wait())
    assert [errands.has_room_for(user) for user in ("alice", "bob")] == [False, True]
    errands.start("bob", never.wait())
    assert not errands.has_room_for("carol")
    errands.cancel()
    await asyncio.wait(asyncio.all_tasks() - {asyncio.current_task()})
    assert errands.has_room_for("alice")
