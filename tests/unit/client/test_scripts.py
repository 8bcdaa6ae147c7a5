"""Which script a command runs, and which commands are refused before they are sent."""

import base64
import hashlib
import json
import os
import shlex

import msgspec
import pytest

from gpufleet.client.submission.request import task_request
from gpufleet.client.submission.retry import script_change
from gpufleet.console.terminal import say
from gpufleet.schemas.errors import BadUsage, FleetError
from gpufleet.schemas.fields import MAX_REQUEST_BYTES
from gpufleet.schemas.messages.link import BATCH
from gpufleet.schemas.messages.views import JobView
from tests.support.requests import build_request, build_service
from tests.support.rig import Rig

TEXT = b"#!/bin/sh\necho one\n"


@pytest.fixture(autouse=True)
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(text=TEXT, name="job", mode=0o755):
        (tmp_path / name).write_bytes(text)
        (tmp_path / name).chmod(mode)

    return write


@pytest.mark.parametrize(
    ("line", "argument"),
    [
        ("./job job", 0),
        ("bash job", 1),
        ("/bin/bash -euo pipefail +x --norc -- job", 6),
        ("env A=1 zsh ./job", 3),
        ("python3.12 -u -W ignore job", 4),
        ("nice bash job", 2),
        ("nice -n 5 env -u X ./job", 6),
        ("timeout -s INT 1h python job", 5),
        ("uv run t.py", 2),
        ("uv run --python python3.12 --no-sync python job", 6),
        ("conda run -n x python job", 5),
        ("torchrun --standalone --nproc-per-node gpu t.py", 4),
        ("python -m torch.distributed.run t.py", 3),
        ("accelerate launch --debug t.py", 3),
        ("torchrun -m pkg t.py", None),
        ("env -C elsewhere bash job", None),
        ("nice grep bash job", None),
        ("env", None),
        ("bash -ec job", None),
        ("python -um job", None),
        ("cat job", None),
        ("./missing", None),
        ("/bin/true", None),
    ],
)
def test_the_script_is_found_among_the_words(write, line, argument):
    write()
    write(name="t.py", mode=0o644)
    sent = {"sha256": hashlib.sha256(TEXT).hexdigest(), "content": base64.b64encode(TEXT).decode()}
    expected = None if argument is None else sent | {"argument": argument}
    assert build_request(line.split(), {}).get("script") == expected


@pytest.mark.parametrize("flags", [{"upload": "."}, {"image": "debian", "workdir": "."}])
def test_an_upload_or_an_image_holds_its_own_script(write, flags):
    write()
    assert "script" not in build_request(["./job"], flags)


@pytest.mark.parametrize(("script_kib", "env_kib"), [(300, 0), (100, 150)])
def test_a_script_that_would_crowd_the_request_is_sent_as_its_hash(write, script_kib, env_kib):
    write(text := TEXT + b"#" * 1024 * script_kib)
    request = build_request(["./job"], {"env": ["BIG=" + "x" * 1024 * env_kib]})
    assert request["script"] == {"argument": 0, "sha256": hashlib.sha256(text).hexdigest()}
    assert len(json.dumps(request)) < MAX_REQUEST_BYTES


@pytest.mark.parametrize("flags", [{}, {"upload": "."}])
@pytest.mark.parametrize(
    ("line", "text", "mode", "cause"),
    [
        ("./job", TEXT, 0o644, r"chmod \+x ./job"),
        ("./job", b"#!/usr/bin/env python\r\n", 0o755, "CRLF"),
        ("./job", b"#!/bin/bash\ncd out\r\n", 0o755, "CRLF"),
        ("bash job", b"cd out\r\n", 0o644, "CRLF"),
        ("./job", b"\xef\xbb\xbf" + TEXT, 0o755, "byte order mark"),
        ("./job", b"echo one\n", 0o755, "-- bash ./job"),
    ],
)
def test_a_script_that_cannot_run_is_refused_with_the_cause(write, flags, line, text, mode, cause):
    write(text, mode=mode)
    with pytest.raises(BadUsage, match=cause):
        build_request(line.split(), flags)
    with pytest.raises(BadUsage, match=cause):
        build_service(line.split(), {"name": "chat", "upload": "."})


def test_python_needs_neither_a_run_bit_nor_unix_line_ends(write):
    write(b"print(1)\r\n", mode=0o644)
    assert build_request(["python", "job"], {})["script"]["argument"] == 1


def test_a_job_file_gives_an_octal_umask_and_no_script(write, tmp_path):
    write(b"command: [ls]\numask: 027\nulimits: {nofile: 99}\n")
    request = build_request(None, {}, tmp_path / "job")
    assert (request["umask"], request["ulimits"]["nofile"], len(request["ulimits"])) == (0o027, 99, 3)
    for key in ("script", "inherited"):
        write(f"command: [ls]\n{key}: job.sh\n".encode())
        with pytest.raises(FleetError, match=f"line 2: {key} is not a key"):
            build_request(None, {}, tmp_path / "job")


PLACE = "--num_machines {nodes} --machine_rank {rank} --main_process_ip {master_addr}"
PLACE += " --main_process_port {master_port}"


@pytest.mark.parametrize(
    ("line", "right"),
    [
        (
            "accelerate launch t.py --lr 1",
            f"accelerate launch --multi_gpu --num_processes 8 {PLACE} t.py --lr 1",
        ),
        (
            "uv run accelerate launch --num_processes 4 --config_file f.yaml t.py",
            f"uv run accelerate launch --num_processes 8 {PLACE} --config_file f.yaml t.py",
        ),
        ("accelerate launch --cpu t.py", "env ACCELERATE_USE_CPU=true torchrun t.py"),
        ("sh -c 'cd src && deepspeed --num_gpus 4 t.py | tee log'", "torchrun t.py"),
        ("mpirun -np 8 python t.py", "torchrun t.py"),
        ("torchrun --standalone --nproc-per-node 4 t.py", "torchrun --nproc-per-node 4 t.py"),
        ("python -m torch.distributed.run --nnodes=1 t.py", "python -m torch.distributed.run t.py"),
    ],
)
def test_a_launcher_that_would_split_a_gang_is_refused_with_a_line_that_is_taken(line, right):
    gang = {"nodes": "2", "gpus": ["4"]}
    with pytest.raises(BadUsage) as refusal:
        build_request(shlex.split(line), gang)
    assert refusal.value.message.split("`")[1] == right
    build_request(right.split(), gang)
    build_request(shlex.split(line), gang | {"nodes": "1"})


def test_a_launcher_is_found_in_a_script_unless_that_tells_the_machines_apart(write):
    write(b"#!/bin/bash\n# not $NODE_RANK\nA=1 accelerate launch \\\n  t.py\n")
    with pytest.raises(BadUsage, match=r"--machine_rank \$NODE_RANK"):
        build_request(["./job"], {"nodes": "2", "gpus": ["1"]})
    write(b"#!/bin/bash\nARGS='--num_machines 2'\naccelerate launch $ARGS --machine_rank $NODE_RANK t.py\n")
    build_request(["./job"], {"nodes": "2"})


@pytest.mark.parametrize(
    "line",
    [
        "pip install deepspeed",
        "python -m pip install deepspeed",
        "uv pip install deepspeed",
        "torchrun t.py --standalone",
        "torchrun -m pkg --standalone",
        "timeout 1h pip install deepspeed",
        "uv run --with deepspeed torchrun t.py",
        "python -m pkg --backend deepspeed --config c.py",
    ],
)
def test_a_launchers_name_elsewhere_in_a_command_is_just_a_word(line):
    assert build_request(line.split(), {"nodes": "2"})["command"] == tuple(line.split())


@pytest.mark.parametrize(
    "line",
    [
        "timeout 1h accelerate launch t.py",
        "uv run --extra gpu accelerate launch t.py",
        "nsys profile -o out deepspeed t.py",
        "env A=1 bash -c 'accelerate launch t.py'",
        "bash -c '(accelerate launch t.py)'",
        "deepspeed t.py --out o-{index}",
        "bash -c 'accelerate launch --config_file c.yaml t.py > log.$GPUFLEET_MACHINE'",
        "torchrun --standalone -m pkg",
    ],
)
def test_neither_a_wrapper_nor_a_rank_elsewhere_hides_a_split_gang(line):
    with pytest.raises(BadUsage, match="separate run on each machine"):
        build_request(shlex.split(line), {"nodes": "2", "gpus": ["1"]})


@pytest.mark.parametrize(
    "code",
    [
        'R=$NODE_RANK; A=(--num_machines 2\n--machine_rank $R)\naccelerate launch "${A[@]}" t.py',
        "accelerate launch --num_processes $(ls | wc -l) --num_machines 2 --machine_rank $NODE_RANK t.py",
        "if [ $NODE_RANK = 0 ]; then mpirun --hostfile hosts python t.py; fi",
    ],
)
def test_shell_code_that_makes_one_run_is_taken(code):
    assert build_request(["bash", "-c", code], {"nodes": "2"})["command"][2] == code


def test_a_piped_script_is_refused_behind_a_wrapper(monkeypatch):
    reader, writer = os.pipe()
    pipe, fstat = os.fstat(reader), os.fstat
    os.close(reader)
    os.close(writer)
    monkeypatch.setattr(os, "fstat", lambda fd: fstat(fd) if fd else pipe)
    with pytest.raises(BadUsage, match=r"^bash would read .* `-- env -i bash -c"):
        build_request(["env", "-i", "bash"], {})


@pytest.mark.parametrize("both_fail", [False, True])
def test_a_retry_takes_the_script_of_the_instances_that_it_retries(write, tmp_path, capsys, both_fail):
    (tmp_path / "B").mkdir()
    for name in ("train.py", "fixed.py", "B/train.py", "B/fixed.py"):
        write(name.encode(), name)
    rig, command = Rig(), ["python", "train.py"]
    agent = rig.add()
    script = build_request(command, {})["script"]
    job = rig.submit(array=2, command=command, workdir=str(tmp_path), script=script)

    def fail_and_retry(**keys):
        rig.exit(f"{job}-1", 1)
        view = msgspec.convert(rig.call("job", job=job), JobView)
        rig.call("retry", job=job, changes=keys | script_change(view, keys, say))
        rig.advance(5)

    fail_and_retry(command=["python", "fixed.py"])
    write(b"edited", "fixed.py")
    fail_and_retry()
    assert "fixed.py has changed" in capsys.readouterr().err
    rig.exit(f"{job}-0", int(both_fail))
    fail_and_retry(workdir=str(tmp_path / "B"))
    specs = [agent.specs[each.spec] for each in agent.assignments.values()]
    texts = {s["command"][1]: s.get("script") and base64.b64decode(s["script"]["content"]) for s in specs}
    assert texts == ({"train.py": None, "fixed.py": None} if both_fail else {"fixed.py": b"B/fixed.py"})


def test_a_script_needs_no_run_bit_under_a_runner_until_a_retry_names_another(write):
    write(mode=0o644)
    write(name="other", mode=0o644)
    request = task_request({"command": ["./job"], "runner": {"name": "slurm", "settings": "{}"}}, None, say)
    assert base64.b64decode(request["script"]["content"]) == TEXT
    rig = Rig()
    rig.add(abilities=(BATCH,))
    job = msgspec.convert(rig.job(rig.call("submit", **request)["id"]), JobView)
    assert script_change(job, {"command": ("./job",)}, say)["script"]
    with pytest.raises(BadUsage, match="not executable"):
        script_change(job, {"command": ("./other",)}, say)
