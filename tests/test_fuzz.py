"""A quick, seeded run of `tests.fuzzing`, and bytes that claim more than they hold."""

import tracemalloc

import pytest

import streammetrics as sm
from streammetrics.core import codec
from tests.fuzzing import opened, sealed, try_state, try_text


def test_a_damaged_state_is_refused_or_works():
    assert 20 < sum(map(try_state, range(176))) < 130


def test_damaged_text_is_refused_or_means_one_thing():
    assert 50 < sum(map(try_text, range(1500))) < 750


def many_parts(wrapper, **fields):
    saved = opened(wrapper(sm.MulticlassMetrics(range(200))).to_bytes())
    saved.saved[1] |= fields
    return codec.encode(saved)


@pytest.mark.parametrize(
    "boast",
    [
        lambda: sealed(b"\xdd\0\1\0\0" * 400 + bytes(1 << 16)),
        lambda: many_parts(sm.Sliced, keys=list(range(2000)), cells=[{}] * 2001),
        lambda: many_parts(sm.Windowed, panes=[[pane, {}] for pane in range(2000)]),
    ],
    ids=["lists", "slices", "windows"],
)
def test_few_bytes_claim_little_memory(boast):
    data = boast()
    tracemalloc.start()
    try:
        with pytest.raises(sm.StateError):
            sm.from_bytes(data)
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()
