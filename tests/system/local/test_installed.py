"""gpufleet installed outside the checkout, and run among a user's own `schemas.py` and `bus/`."""

import importlib.metadata
import os
import signal
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support.checkout import CHECKOUT, copy_source
from tests.support.fleet import Fleet
from tests.support.tools import require

PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
SITE_PACKAGES = Path(sysconfig.get_path("purelib"))


EXAMPLE = """
import asyncio
import gpufleet
import schemas

with gpufleet.connect() as fleet:
    job = fleet.submit(["python", "train.py"], name="train", gpus="a100:2", time="12h", env={"LR": "0.1"})
    job = job.wait()
    print(schemas.WHOSE, job.state, job.instances[0].exit_code, job.logs(), end="")
    print(fleet.jobs(), fleet.job("train").id == job.id, len(fleet.machines()), len(fleet.gpus()))
    print(fleet.usage(job.id).instances[0].id == job.instances[0].id)
    try:
        fleet.job("absent")
    except gpufleet.Error as error:
        print(error.code)


async def main():
    async with gpufleet.connect_async() as fleet:
        print((await fleet.job("train")).state)


asyncio.run(main())
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build(kind, source, folder):
    run(sys.executable, "-m", "build", f"--{kind}", "--no-isolation", "--outdir", folder, source)
    (built,) = folder.glob("*.whl" if kind == "wheel" else "*.tar.gz")
    return built


def files_in(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree's source as it is now, committed or not."""
    require("git")
    folder = tmp_path_factory.mktemp("repository")
    copy_source(folder)
    environment = {"PATH": os.environ["PATH"]}
    for args in [["init"], ["add", "."], ["commit", "-m", "Source"]]:
        run(
            "git",
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@localhost",
            *args,
            cwd=folder,
            env=environment,
        )
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    return build("wheel", repository, tmp_path_factory.mktemp("dist"))


def link_dependencies(requirements, site_packages, extras=("",)):
    """Only what pyproject.toml declares, taken from the tests' own environment so as to need no network."""
    for requirement in map(Requirement, requirements):
        if requirement.marker and not any(requirement.marker.evaluate({"extra": extra}) for extra in extras):
            continue
        distribution = importlib.metadata.distribution(requirement.name)
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site_packages / top).exists():
                (site_packages / top).symlink_to(distribution.locate_file(top))
        link_dependencies(distribution.requires or [], site_packages, ("", *requirement.extras))


@pytest.fixture(scope="module", params=["wheel", pytest.param("git", marks=pytest.mark.slow)])
def program(request, repository, wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    source = wheel if request.param == "wheel" else f"git+file://{repository}"
    venv.create(folder / "venv", symlinks=True)
    pip = [sys.executable, "-m", "pip", "--isolated", "--python", folder / "venv/bin/python", "install"]
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed", "--no-cache-dir"]
    run(*pip, *offline, source, env=os.environ | {"PYTHONPATH": str(SITE_PACKAGES)}, cwd=folder)
    (site_packages,) = folder.glob("venv/lib/python*/site-packages")
    link_dependencies(PROJECT["project"]["dependencies"], site_packages)
    return folder / "venv/bin/gpufleet"


@pytest.fixture
def fleet(program, tmp_path):
    (tmp_path / "bus").mkdir()
    (tmp_path / "tmp").mkdir()
    for decoy in ["schemas.py", "bus/__init__.py", "coordinator.py"]:
        (tmp_path / decoy).write_text(f"raise SystemExit('imported the decoy {decoy}')")
    fleet = Fleet(tmp_path, program=program, env={"PYTHONPATH": tmp_path, "TMPDIR": tmp_path / "tmp"})
    yield fleet
    fleet.close()


def test_the_wheel_has_one_top_level_name_and_says_that_it_is_typed(wheel):
    names = files_in(wheel).keys()
    assert {name.partition("/")[0] for name in names if ".dist-info/" not in name} == {"gpufleet"}
    assert {"gpufleet/py.typed", "gpufleet/schemas/messages/views.py"} <= names


def test_an_sdist_builds_the_same_wheel(wheel, repository, tmp_path):
    run("tar", "-xf", build("sdist", repository, tmp_path), cwd=tmp_path)
    (unpacked,) = tmp_path.glob("gpufleet-*/")
    assert files_in(build("wheel", unpacked, tmp_path)) == files_in(wheel)


def test_the_dashboards_page_is_installed(program):
    (installed,) = program.parents[1].glob("lib/python*/site-packages/gpufleet/web/static")
    assert sorted(os.listdir(installed)) == sorted(os.listdir(CHECKOUT / "gpufleet/web/static"))


def test_the_demo_works_and_leaves_nothing(fleet):
    shown = fleet.cli("demo").stdout
    assert "the GPUs are simulated" in shown or "run on real ones" in shown
    for step in ["kill -9", "took over after", "train still runs as pid", "finished at step"]:
        assert step in shown
    assert fleet.leftovers() == []
    assert list((fleet.folder / "tmp").iterdir()) == []
    assert not (fleet.folder / "state").exists()


def test_a_python_script_and_the_command_each_run_a_job(fleet):
    fleet.up()
    check_run_gives_its_gpus_streams_output_and_returns_the_exit_code(fleet)
    check_python_example(fleet)


def check_python_example(fleet):
    (fleet.folder / "schemas.py").write_text("WHOSE = 'mine'")
    (fleet.folder / "example.py").write_text(EXAMPLE)
    (fleet.folder / "train.py").write_text(
        "import os; print(os.environ['LR'], os.environ['CUDA_VISIBLE_DEVICES'])"
    )
    programs = Path(fleet.program).parent
    environment = os.environ | fleet.env | {"PATH": f"{programs}:{os.environ['PATH']}"}
    printed = run(programs / "python", "example.py", cwd=fleet.folder, env=environment)
    assert printed.splitlines() == [
        "mine succeeded 0 0.1 0,1",
        "[] True 1 4",
        "True",
        "not_found",
        "succeeded",
    ]


def check_run_gives_its_gpus_streams_output_and_returns_the_exit_code(fleet):
    script = 'echo "$CUDA_VISIBLE_DEVICES"; until [ -e seen ]; do sleep 0.05; done; echo oops >&2; exit 7'
    with fleet.spawn("run", "--gpus", "a100:2", "--", "sh", "-c", script) as running:
        try:
            assert running.stdout.readline() == "0,1\n"
            (fleet.folder / "seen").touch()
            assert running.wait(60) == 7
            assert "oops\n" in running.stderr.read()
        finally:
            running.kill()


@pytest.mark.parametrize("program", ["wheel"], indirect=True)
def test_ctrl_c_ends_the_demo_and_leaves_nothing(fleet):
    with fleet.spawn("demo") as demo:
        try:
            assert any(line.startswith("$ gpufleet gpus") for line in demo.stdout)
            demo.send_signal(signal.SIGINT)
            assert demo.wait(60) == 130
            assert demo.stderr.read() == ""
        finally:
            demo.kill()
    assert fleet.leftovers() == []
    assert list((fleet.folder / "tmp").iterdir()) == []
