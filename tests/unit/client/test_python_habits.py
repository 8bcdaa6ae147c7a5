"""What people pass from Python by habit gives what they meant, or a refusal that says what to write."""

import pytest

from gpufleet.client.submission.environment import inherited
from gpufleet.client.submission.request import asked, from_python
from gpufleet.schemas.errors import FleetError


def request(**keys):
    return asked(from_python(["true"], keys), None).request


@pytest.mark.parametrize(
    ("keys", "advice"),
    [
        ({"memory": 16}, 'write "16G"'),
        ({"vram": 0.5}, 'write "0.5G"'),
        ({"gpus": [0, 1]}, "how many"),
        ({"gpus": "0,1"}, "how many"),
        ({"gpus": 0.5}, "vram shares a GPU"),
    ],
)
def test_a_likely_mistake_is_refused(keys, advice):
    with pytest.raises(FleetError, match=advice):
        request(**keys)


def test_a_size_may_be_a_float():
    assert request(memory=2e9).memory == 2_000_000_000


def test_a_notebooks_way_of_drawing_is_not_inherited():
    own = {"MPLBACKEND": "agg", "FORCE_COLOR": "1"}
    assert inherited(own) == own
    kernel = own | {"MPLBACKEND": "module://matplotlib_inline.backend_inline", "JPY_PARENT_PID": "7"}
    assert inherited(kernel | {"LR": "1"}) == {"LR": "1"}
