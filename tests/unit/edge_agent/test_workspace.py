"""Telling results from the upload, listing them in pages, and copying them, on real folders with no bus."""

import asyncio
import itertools
import os

import msgspec
import pytest

from gpufleet.bus.files.folder import Folder, stays_inside
from gpufleet.bus.files.transfer import MAX_QUEUED_S, MIN_READ_BYTES, Transfer, entries_of, next_read_bytes
from gpufleet.edge_agent.results import workspace
from gpufleet.schemas.errors import FleetError
from gpufleet.schemas.messages.results import MAX_READ_BYTES, DigestFile, FileEntry, ReadFile, from_wire
from tests.support.file_trees import contents, tree


def paths(folder, after=None):
    return [from_wire(entry.path) for entry in workspace.entries(folder, after)]


def test_a_change_shows_even_at_the_same_size_and_moment(tmp_path):
    work = tree(tmp_path / "work", {"a": "1", "b": "2", "c": "3", "dir/d": "4", "kept/e": "5"})
    workspace.record_upload(tmp_path)
    (work / "a").write_text("9")
    (work / "b").rename(work / "c")
    (work / "dir").rename(work / "other")
    assert paths(tmp_path) == ["a", "c", "other", "other/d"]
    workspace.remove_unchanged(tmp_path)
    assert workspace.record_end(tmp_path, 5.0) == workspace.end_of(tmp_path) == workspace.Tally(3, 3, 5.0)
    assert contents(work) == {"a": "9", "c": "2", "other/d": "4"}
    assert paths(tmp_path) == ["a", "c", "other", "other/d"]


def test_a_listing_goes_on_after_any_path(tmp_path):
    tree(tmp_path / "work", dict.fromkeys(["a/b/c", "a/b.d", "a-b", "a.b/c", "a0", "z/z/z"], ""))
    listed = paths(tmp_path)
    assert len(listed) == 11
    for at, path in enumerate(listed):
        assert paths(tmp_path, path) == listed[at + 1 :]


def test_folders_that_are_too_deep_are_named_and_kept(tmp_path):
    tree(tmp_path / "work", {"d/" * 150 + "file": "deep"})
    assert [entry.kind for entry in workspace.entries(tmp_path)][-2:] == ["folder", "unreadable"]
    assert workspace.record_end(tmp_path, 1.0).files == 1


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_root_does_not_read_another_accounts_file_for_a_task(tmp_path):
    work = tree(tmp_path / "work", {"moved-in": "secret", "private/readable": "secret"})
    os.chown(work, 65534, 65534)
    (work / "moved-in").chmod(0o600)
    (work / "private").chmod(0o700)
    assert [entry.kind for entry in workspace.entries(tmp_path)] == ["unreadable"] * 2
    for path in ("moved-in", "private/readable"):
        with pytest.raises(FleetError, match="another account"):
            workspace.read(tmp_path, ReadFile(instance="1-0", attempt=1, path=path))


def test_no_chain_of_links_that_each_stay_inside_leads_out(tmp_path):
    root = tmp_path / "root"
    (root / "d").mkdir(parents=True)
    steps = ["..", ".", "d", "x", "y"]
    targets = ["/".join(each) for count in (1, 2) for each in itertools.product(steps, repeat=count)]
    kept = [[target for target in targets if stays_inside(path, target)] for path in ("x", "d/y")]
    assert "../x" in kept[1] and "d/y" in kept[0]
    for first, second in itertools.product(*kept):
        links = {root / "x": first, root / "d/y": second}
        for link, target in links.items():
            link.unlink(missing_ok=True)
            link.symlink_to(target)
        assert all(f"{os.path.realpath(link)}/".startswith(f"{root}/") for link in links), links


def test_reads_shrink_on_a_slow_link_and_grow_on_a_fast_one():
    for bytes_per_s, expected in [(1000, MIN_READ_BYTES), (10**9, MAX_READ_BYTES), (200_000, None)]:
        size = 100_000
        for _ in range(30):
            size = next_read_bytes(size, size / bytes_per_s)
        assert size == expected or MAX_QUEUED_S / 2 <= size / bytes_per_s <= MAX_QUEUED_S


def agent_over(folder, before_read=lambda _offset: None, listed=None):
    async def ask(verb, request):
        if verb == "results-list":
            return msgspec.to_builtins({"items": listed or list(workspace.entries(folder)), "next": None})
        if verb == "results-read":
            before_read(request["offset"])
        kind = ReadFile if verb == "results-read" else DigestFile
        return msgspec.to_builtins(workspace.read(folder, kind(instance="1-0", attempt=1, **request)))

    return ask


async def copy(ask, into):
    into.mkdir(exist_ok=True)
    return await Transfer(ask, Folder(into), lambda _count: None, force=False).copy(entries_of(ask))


async def test_a_file_that_is_rewritten_meanwhile_never_arrives_as_a_mix(tmp_path):
    work, versions = tree(tmp_path / "work", {"model": "a" * 50_000}), iter("bcdefghijklmnop")

    def rewrite(offset):
        if offset and (letter := next(versions, None)):
            (work / "model").write_text(letter * 5_000_000)

    copied = await copy(agent_over(tmp_path, rewrite), tmp_path / "into")
    assert (copied.failed, contents(tmp_path / "into")) == ({}, {"model": "p" * 5_000_000})

    versions = itertools.cycle("abcdefghijklmnopqrstuvwxyz")
    copied = await copy(agent_over(tmp_path, rewrite), tmp_path / "never")
    assert (copied.failed, contents(tmp_path / "never")) == ({"model": "the task keeps rewriting it"}, {})


async def test_a_part_of_an_older_version_is_not_trusted(tmp_path):
    work = tree(tmp_path / "work", {"model": "a" * 50_000})

    def break_off(offset):
        if offset:
            raise FleetError("unavailable", "the link is lost")

    with pytest.raises(FleetError, match="lost"):
        await copy(agent_over(tmp_path, break_off), tmp_path / "into")
    assert len(os.listdir(tmp_path / "into")) == 1
    (work / "model").write_text("b" * 50_000)
    await copy(agent_over(tmp_path), tmp_path / "into")
    assert contents(tmp_path / "into") == {"model": "b" * 50_000}


async def test_a_listing_cannot_lead_a_copy_out_of_its_folder(tmp_path):
    tree(tmp_path / "work", {"x": "x"})
    listed = [
        FileEntry(path="out", kind="link", target=".."),
        *(FileEntry(path=path, kind="folder") for path in ("../made", f"{tmp_path}/made", "out/made")),
    ]
    copied = await copy(agent_over(tmp_path, listed=listed), tmp_path / "into")
    assert len(copied.failed) == 2 and copied.in_the_way == ["out/made"]
    assert not (tmp_path / "made").exists()


async def test_two_copies_into_one_folder_do_not_mix_their_files(tmp_path):
    for letter in "ab":
        tree(tmp_path / letter / "work", {"model": letter * 100_000})
    both = await asyncio.gather(*(copy(agent_over(tmp_path / letter), tmp_path / "into") for letter in "ab"))
    assert [(each.files, each.failed) for each in both] == [
        (1, {}),
        (0, {"model": "another fetch is writing it"}),
    ]
    assert contents(tmp_path / "into") == {"model": "a" * 100_000}
