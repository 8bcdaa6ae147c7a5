"""Names in subjects."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpufleet.bus import subjects


@pytest.mark.parametrize(
    ("name", "token"),
    [("Gpu-1", "Gpu-1"), ("gpu1.lab", "gpu1_2elab"), ("a_b", "a_5fb"), ("* >", "_2a_20_3e"), ("é", "_c3_a9")],
)
def test_a_name_is_one_literal_token(name, token):
    assert subjects.token(name) == token
    assert subjects.agent(name, name, "logs") == f"gpufleet.agent.{token}.{token}.logs"


@given(st.text(min_size=1))
def test_every_name_comes_back_from_its_token(name):
    token = subjects.token(name)
    assert re.fullmatch("[A-Za-z0-9_-]+", token)
    assert subjects.name_of(token) == name


@pytest.mark.parametrize("text", ["", "_61", "_2E", "a_b", "_ff", "a.b", "*"])
def test_a_name_has_no_second_token(text):
    assert subjects.name_of(text) is None
