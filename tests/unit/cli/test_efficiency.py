"""The last line of `gpufleet job`."""

from types import SimpleNamespace

import pytest

from gpufleet.cli.commands.jobs.show import _efficiency
from gpufleet.schemas.messages.ledger import Entry, attempt_view
from gpufleet.schemas.messages.views import Page

WHOSE = {"job": 7, "index": 0, "attempt": 1, "name": "train", "user": "ana", "machine": "gpu1"}
SHARE = Entry(
    **WHOSE, gpu_models=("A100",), share=0.5, started_at=1, ended_at=7201, gpu_mean=20, measured_s=60
)


@pytest.mark.parametrize(
    ("entries", "more", "line"),
    [
        ([SHARE], None, "efficiency: 1.0 GPU-hours booked, 40% used"),
        ([SHARE] * 2, "more", "efficiency of its latest 2 attempts only: 2.0 GPU-hours booked, 40% used"),
        ([], "more", "efficiency: not known; see `gpufleet attempts 7`"),
        ([], None, None),
    ],
)
async def test_it_says_when_it_does_not_cover_every_attempt(entries, more, line):
    async def pages(_job):
        yield Page(list(map(attempt_view, entries)), more)

    assert await _efficiency(SimpleNamespace(attempt_pages=pages), "7") == line
