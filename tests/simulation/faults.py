"""The faults that strike one part. Each passes by itself."""


def kill_coordinator(world, seconds):
    host = world.pick_coordinator()
    world.story.add(f"{host.name} is killed for {seconds:.1f} s")
    host.restart(seconds)


def pause_coordinator(world, seconds):
    host, noticed = world.pick_coordinator(), world.chance.random() < 0.5
    world.story.add(f"{host.name} is paused for {seconds:.1f} s{'' if noticed else ', and so is its clock'}")
    host.term.pause(seconds, noticed)


def cut_off_from_etcd(world, seconds):
    for host in world.chance.choice(([world.pick_coordinator()], world.coordinators)):
        world.story.add(f"{host.name} cannot reach etcd for {seconds:.1f} s")
        world.etcd.cut_off[host.name] = world.clock.now + seconds


def revoke_lease(world, _seconds):
    world.story.add("the lease is revoked behind the leader's back")
    world.etcd.expire_lease(early=True)


def cut_off_from_bus(world, seconds):
    host = world.chance.choice([world.pick_coordinator(), *world.machines])
    way = world.chance.choice(("send", "receive", "send or receive"))
    world.story.add(f"{host.name} cannot {way} for {seconds:.1f} s")
    if "send" in way:
        world.bus.mute[host.name] = world.clock.now + seconds
    if "receive" in way:
        world.bus.deaf[host.name] = world.clock.now + seconds


def kill_agent(world, seconds):
    machine = world.chance.choice(world.machines)
    world.story.add(f"{machine.name}: its agent is killed for {seconds:.1f} s")
    machine.restart_agent(seconds)


def pause_agent_or_keeper(world, seconds):
    machine, part = world.chance.choice(world.machines), world.chance.choice(("agent", "keeper"))
    world.story.add(f"{machine.name}: its {part} is paused for {seconds:.1f} s")
    getattr(machine, part).pause(seconds)


def kill_keeper(world, seconds):
    machine = world.chance.choice(world.machines)
    world.story.add(f"{machine.name}: its keeper is killed for {seconds:.1f} s")
    machine.restart_keeper(seconds)


def reboot(world, seconds):
    machine = world.chance.choice(world.machines)
    world.harm(machine, f"it loses power for {seconds:.1f} s", "lost")
    machine.reboot(seconds)


def wipe(world, seconds):
    machine = world.chance.choice(world.machines)
    world.harm(machine, "its state directory is wiped", "lost")
    machine.wipe(seconds)


def fill_disk(world, seconds):
    machine = world.chance.choice(world.machines)
    world.harm(machine, f"its disk is full for {seconds:.1f} s", "start_failed")
    machine.full_until = world.clock.now + seconds


def skew_clock(world, _seconds):
    host = world.chance.choice([*world.machines, *world.coordinators])
    far = (600, -600, -1.7e9) if host in world.machines else (20, -20)
    host.skew_s = world.chance.choice((0, 1, -3, *far))
    world.story.add(f"{host.name}: its clock is now off by {host.skew_s:g} s")


FAULTS = (
    kill_coordinator,
    pause_coordinator,
    cut_off_from_etcd,
    revoke_lease,
    cut_off_from_bus,
    cut_off_from_bus,
    kill_agent,
    pause_agent_or_keeper,
    kill_keeper,
    reboot,
    wipe,
    fill_disk,
    skew_clock,
)
