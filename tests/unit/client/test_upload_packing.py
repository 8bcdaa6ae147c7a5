"""What a directory's archive holds, and how flags and job files name directories."""

import io
import os
import tarfile

import pytest

from gpufleet.client.submission import archive
from gpufleet.client.submission.selection import Selection
from gpufleet.schemas.errors import BadUsage, FleetError
from tests.support.requests import build_request, changes


def tree(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def packed(folder):
    entries = archive.entries_of(folder, Selection(folder).takes)
    data = b"".join(archive.chunks(folder, entries))
    assert len(data) == archive.packed_size(entries)
    return data


@pytest.mark.parametrize(
    ("rules", "kept", "dropped"),
    [
        ({}, [".github/x"], [".git/config", "sub/.git"]),
        ({"": "*.log\n!keep.log"}, ["keep.log", "a/keep.log"], ["x.log", "a/x.log"]),
        ({"": "/top"}, ["a/top"], ["top"]),
        ({"": "build/"}, ["a/build"], ["build/x", "b/build/x"]),
        ({"": "out/\n!out/keep"}, [], ["out/keep"]),
        ({"": "data/**\n!data/keep"}, ["data/keep"], ["data/x", "data/a/x"]),
        ({"": "data/*\n!data/keep"}, ["data/keep"], ["data/x"]),
        ({"": "*.bin", "a/": "!*.bin\n/x"}, ["a/m.bin", "x", "a/b/x"], ["m.bin", "a/x"]),
        ({"": "\ufeffa\r\n# b\r\n"}, ["b"], ["a"]),
    ],
)
def test_what_git_would_ignore_is_left_out(tmp_path, rules, kept, dropped):
    tree(tmp_path, dict.fromkeys(kept + dropped, "x") | {f"{k}.gitignore": v for k, v in rules.items()})
    with tarfile.open(fileobj=io.BytesIO(packed(tmp_path))) as tar:
        assert {m.name for m in tar if m.isfile() and ".gitignore" not in m.name} == set(kept)


def test_the_bytes_follow_content_and_the_executable_bit_only(tmp_path):
    one = tree(tmp_path / "one", {"a": "1", "é/" + "b" * 200: "2"})
    other = tree(tmp_path / "other", {"é/" + "b" * 200: "2", "a": "1"})
    os.utime(other / "a", (5, 5))
    (other / "a").chmod(0o600)
    os.mkfifo(other / "pipe")
    assert packed(one) == packed(other)
    (other / "a").chmod(0o700)
    assert packed(one) != packed(other)


def test_entries_and_depth_are_taken_up_to_their_limits(tmp_path, monkeypatch):
    (deepest := tmp_path.joinpath(*"d" * 100)).mkdir(parents=True)
    assert len(archive.entries_of(tmp_path)) == 100
    (deepest / "file").touch()
    with pytest.raises(FleetError, match="more than 100 deep"):
        archive.entries_of(tmp_path)
    monkeypatch.setattr(archive, "MAX_ENTRIES", 99)
    assert len(archive.entries_of(tmp_path / "d" / "d")) == 99
    with pytest.raises(FleetError, match="more than 99 files"):
        archive.entries_of(tmp_path / "d")


def test_a_file_that_shrinks_meanwhile_is_named(tmp_path):
    entries = archive.entries_of(tree(tmp_path, {"log": "long"}))
    tree(tmp_path, {"log": ""})
    with pytest.raises(FleetError, match="log changed"):
        list(archive.chunks(tmp_path, entries))


def test_paths_in_a_job_file_are_relative_to_it_and_flags_win(tmp_path):
    tree(tmp_path, {"code/a": "", "data/b": "", "job.yaml": "command: [ls]\nupload: code\ndataset: data"})
    request = build_request(None, {}, tmp_path / "job.yaml")
    assert (request["upload"], request["dataset"]) == (tmp_path / "code", tmp_path / "data")
    assert "workdir" not in request
    assert "upload" not in build_request(None, {"workdir": "/srv"}, tmp_path / "job.yaml")
    assert changes({"upload": str(tmp_path)}) == {"upload": tmp_path, "workdir": None}


def test_a_wrong_directory_is_refused_by_flag_or_line(tmp_path):
    with pytest.raises(BadUsage, match=r"--dataset: .* is not a directory"):
        build_request(["ls"], {"dataset": str(tmp_path / "none")})
    with pytest.raises(BadUsage, match="leave out workdir"):
        build_request(["ls"], {"upload": str(tmp_path), "workdir": "/srv"})
    with pytest.raises(FleetError, match=r"line 2: upload: .* is not a directory"):
        build_request(None, {}, tree(tmp_path, {"j.yaml": "command: [ls]\nupload: none"}) / "j.yaml")
