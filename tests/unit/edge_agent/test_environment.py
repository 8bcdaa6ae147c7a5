"""What a task sees, with no process."""

import json

import pytest

from gpufleet.edge_agent.core import environment
from gpufleet.edge_agent.core.state import Note, Start
from gpufleet.schemas.messages.link import Assignment, Booking, Gpu, Rendezvous, Script, Spec, Stamp

GANG = Rendezvous(address="10.0.0.1", port=20001, peers={"b": (0,), "a": (0, 1)})


def seen(
    *command,
    env=None,
    totals=(),
    interface="ib0",
    values=None,
    rendezvous=None,
    spec=None,
    first_gpu=0,
    **booking,
):
    gpus = tuple(Gpu(index, f"GPU-{index}", "T4", total) for index, total in enumerate(totals, first_gpu))
    booking = Booking(gpus=tuple(gpu.uuid for gpu in gpus), **booking)
    assignment = Assignment(
        job=1, index=1, attempt=1, spec="s", booking=booking, values=values or {}, rendezvous=rendezvous
    )
    note = Note(incarnation="i", fleet="f", stamp=Stamp(), assignment=assignment, user="u", grace_s=1)
    start = Start(
        note, Spec(user="u", command=command, env=env or {}, stop_grace_s=1, **spec or {}), gpus, interface
    )
    return environment.arguments(start, 64), environment.variables(start, "a", 64, 8)


@pytest.mark.parametrize(
    "text, filled",
    [
        ("{index}:{port}:{model.lr}", "1:20005:0.1"),
        ("{tricky}", r"{index}\1"),
        ('{"a": {index}} {} {other} {vram_fraction} {{port}', '{"a": 1} {} {other} {vram_fraction} {20005'),
        (
            "${index} ${model.lr} ${{index}} ${OUT:-run-{index}}",
            "${index} ${model.lr} ${{index}} ${OUT:-run-1}",
        ),
        ("{{index}} {{model.lr}} {{other}} {{rank}} {rank}", "{index} {model.lr} {{other}} {{rank}} {rank}"),
    ],
)
def test_placeholders_are_replaced_once_and_other_braces_stay(text, filled):
    values = {"model.lr": "0.1", "tricky": r"{index}\1"}
    arguments, env = seen(text, env={"X": text, "PORT": "80"}, values=values, port=20005)
    assert (arguments, env["X"], env["PORT"]) == ([filled], filled, "20005")


def test_a_plain_task_is_told_of_no_port_share_or_rendezvous():
    arguments, env = seen("{port}", totals=[24])
    assert arguments == ["{port}"]
    told = {name for name in env if any(word in name for word in ("PORT", "VRAM", "PET_", "IFNAME"))}
    assert told == {"PET_NPROC_PER_NODE", "PET_MASTER_PORT"}  # which only torchrun reads


@pytest.mark.parametrize(
    "totals, fraction", [([24], "0.6666"), ([16], "1.0"), ([24, 80], "0.2"), ([None], "0.25")]
)
def test_a_share_is_rounded_down_and_holds_on_every_card(totals, fraction):
    arguments, env = seen("{vram_fraction}", totals=totals, vram=16)
    assert (arguments, env["GPUFLEET_VRAM_FRACTION"]) == ([fraction], fraction)
    assert env["GPUFLEET_VRAM_BYTES"] == "16"


@pytest.mark.parametrize("totals, processes", [([], "1"), ([24, 24], "2")])
def test_a_rank_is_told_where_to_meet(totals, processes):
    arguments, env = seen("{port}", totals=totals, rendezvous=GANG, port=20001)
    for name, value in {
        "MASTER_ADDR": "10.0.0.1",
        "MASTER_PORT": "20001",
        "NODE_RANK": "1",
        "NNODES": "2",
    }.items():
        assert env[name] == env[f"PET_{name}"] == value
    assert list(json.loads(env["GPUFLEET_PEERS"]).items()) == [("b", [0]), ("a", [0, 1])]
    assert env["PET_NPROC_PER_NODE"] == processes
    assert env["NCCL_SOCKET_IFNAME"] == env["GLOO_SOCKET_IFNAME"] == "ib0"
    assert arguments == ["20001"] and "PORT" not in env


def test_the_users_own_rendezvous_values_win_and_reach_torchrun():
    own = {"MASTER_ADDR": "head", "NCCL_SOCKET_IFNAME": "^docker", "PET_NPROC_PER_NODE": "4"}
    _, env = seen(env=own, rendezvous=GANG)
    assert env.items() >= (own | {"PET_MASTER_ADDR": "head", "GLOO_SOCKET_IFNAME": "ib0"}).items()


def test_an_unknown_interface_is_left_to_the_libraries():
    assert "GLOO_SOCKET_IFNAME" not in seen(rendezvous=GANG, interface="")[1]


def test_a_job_of_one_instance_has_no_index_to_replace_or_escape():
    assert seen("{index} {{index}}", spec={"single": True})[0] == ["{index} {{index}}"]


def test_inherited_variables_are_never_rewritten():
    _, env = seen(env=dict.fromkeys("AB", "{index} {{index}}"), spec={"inherited": ("A",)})
    assert (env["A"], env["B"]) == ("{index} {{index}}", "1 {index}")


def test_a_gang_has_placeholders_for_launchers_and_a_grid_may_use_their_names():
    text = "{rank}/{nodes} {master_addr}:{master_port}"
    assert seen(text, rendezvous=GANG)[0] == ["1/2 10.0.0.1:20001"]
    assert seen(text, values={"rank": "64"})[0] == ["64/{nodes} {master_addr}:{master_port}"]


def test_torchrun_on_one_machine_gets_a_worker_for_each_gpu_and_a_port_of_its_own():
    one, other = (seen(totals=[24, 24], first_gpu=first)[1] for first in (0, 2))
    assert one["PET_NPROC_PER_NODE"] == "2"
    assert len({one["PET_MASTER_PORT"], other["PET_MASTER_PORT"], "29500"}) == 3
    assert seen(totals=[24], env={"MASTER_PORT": "1234"})[1]["PET_MASTER_PORT"] == "1234"


@pytest.mark.parametrize(
    "command, script, cpus, told",
    [
        ("python train.py", b"", 8, ("8", "8")),
        ("python train.py", b"", 2.5, ("2.5", "2")),
        ("python train.py", b"", 0.25, ("0.25", "1")),
        ("python train.py", b"", None, ("1", None)),
        ("python train.py --deepspeed ds.json", b"", 8, ("8", "8")),
        ("python train.py", b'"""Or: torchrun train.py"""\nimport torch\n', 8, ("8", "8")),
        ("torchrun train.py", b"", 8, ("8", "4")),
        ("torchrun --nproc-per-node=4 train.py", b"", 8, ("8", "2")),
        ("bash job.sh", b"cd src\ntorchrun train.py\n", 8, ("8", "4")),
        ("bash job.sh", b"# torchrun train.py\npython train.py\n", 8, ("8", "8")),
    ],
)
def test_a_tasks_workers_share_the_cpus_that_it_is_capped_at(command, script, cpus, told):
    spec = {"cpu_limit": cpus, "script": Script(argument=1, sha256="0" * 64, content=script)}
    _, env = seen(*command.split(), totals=[24, 24], spec=spec, pieces=int(100 * (cpus or 1)))
    assert (env["GPUFLEET_CPUS"], env.get("OMP_NUM_THREADS")) == told


def test_the_users_own_settings_win_and_are_not_listed_as_ours():
    own = {"OMP_NUM_THREADS": "3", "PYTHONUNBUFFERED": ""}
    _, env = seen(env=own, spec={"cpu_limit": 8}, port=20005)
    assert env.items() >= own.items()
    assert json.loads(env["GPUFLEET_ADDED"]) == {"PORT": "20005"}


@pytest.mark.parametrize("spec", [{}, {"service": True}, {"image": "python"}])
def test_python_holds_no_output_back(spec):
    assert seen(spec=spec)[1]["PYTHONUNBUFFERED"] == "1"
