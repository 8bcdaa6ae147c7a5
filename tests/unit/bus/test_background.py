"""Background answers are bounded for each user and for all."""

import asyncio

from gpufleet.bus.background import BoundedTasks


async def test_tasks_take_up_room_until_they_end():
    tasks, never = BoundedTasks(in_all=3, per_user=2), asyncio.Event()
    for _ in range(2):
        tasks.start("alice", never.wait())
    assert [tasks.has_room_for(user) for user in ("alice", "bob")] == [False, True]
    tasks.start("bob", never.wait())
    assert not tasks.has_room_for("carol")
    tasks.cancel()
    await asyncio.wait(asyncio.all_tasks() - {asyncio.current_task()})
    assert tasks.has_room_for("alice")
