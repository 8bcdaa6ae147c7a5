"""A scratch folder that passes from one task to the next."""

import math
import os

import pytest

from edge_agent.keeper.scratch import Folders
from tests.support.waiting import until


def test_an_empty_one_is_renamed_for_the_next_task_or_removed_soon(tmp_path):
    folders, first, second = Folders(), str(tmp_path / "first"), str(tmp_path / "second")
    folders.make(first)
    folders.remove(first)
    assert len(folders) == 1
    folders.make(second)
    assert os.listdir(tmp_path) == ["second"]
    folders.remove(second)
    folders.expire(math.inf)
    assert not os.listdir(tmp_path)


def swap_for_a_link(path):
    path.rmdir()
    (elsewhere := path.with_name("elsewhere")).mkdir(0o700)
    path.symlink_to(elsewhere)


@pytest.mark.parametrize(
    "use", [lambda path: (path / "left").touch(), lambda path: path.chmod(0o777), swap_for_a_link]
)
def test_one_that_bears_traces_is_not_kept(tmp_path, use):
    folders, path = Folders(), tmp_path / "scratch"
    folders.make(str(path))
    use(path)
    folders.remove(str(path))
    assert len(folders) == 0
    until(lambda: not os.path.lexists(path))
