"""Saved states: golden files, and bytes that are damaged in every way."""

import datetime
import decimal
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest

import streammetrics as sm

GOLDEN = Path(__file__).parents[1] / "golden"
STEPS = np.arange(200)
Y, P, W = STEPS * 7 % 11 < 4, STEPS * 37 % 101 / 100, STEPS % 5 / 2


def golden_states():
    """What the files of format 1 hold. Those files never change."""
    states = {
        "binary": (sm.BinaryMetrics(), Y, P),
        "binary-weighted": (sm.BinaryMetrics(0.3, max_bins=16), Y, P, W),
        "binary-logits": (sm.BinaryMetrics(None, "b", "logit", 16), np.where(Y, "b", "a"), P - 0.5),
        "histogram": (sm.ScoreHistogram(16), None, P),
    }
    for state, *events in states.values():
        state.update_many(*events)
    return {name: state for name, (state, *_) in states.items()}


@pytest.mark.parametrize("name", ["binary", "binary-weighted", "binary-logits", "histogram"])
def test_golden_files_open_whole(name):
    data = (GOLDEN / f"1-{name}.state").read_bytes()
    saved, fresh = sm.from_bytes(data), golden_states()[name]
    assert (saved.settings, saved.count) == (fresh.settings, 200)
    assert saved.figures() == pytest.approx(fresh.figures(), rel=1e-12, nan_ok=True)
    assert np.array_equal(saved.distribution(), fresh.distribution())
    assert saved.to_bytes() == data


def test_sums_come_back_bit_for_bit():
    rng = np.random.default_rng(0)
    for scores, weights in rng.random((100, 2, len(Y))):  # their varints have 9 or 10 bytes
        state = sm.BinaryMetrics()
        state.update_many(Y, scores, weights)
        assert sm.from_bytes(state.to_bytes()).confusion_counts() == state.confusion_counts()


@pytest.fixture(params=["binary-logits", "binary-weighted"])
def data(request):
    return (GOLDEN / f"1-{request.param}.state").read_bytes()


def resealed(data):
    return data[:-4] + struct.pack("<I", zlib.crc32(data[:-4]))


def test_every_truncation_is_named(data):
    for length in range(1, len(data)):
        with pytest.raises(sm.StateError, match="truncated"):
            sm.from_bytes(data[:length])


def test_every_changed_byte_is_noticed(data):
    for at in range(len(data)):
        with pytest.raises(sm.StateError):
            sm.from_bytes(data[:at] + bytes([data[at] ^ 16]) + data[at + 1 :])


def test_other_and_newer_files_are_named(data):
    for other in (b"", b"label,score\n1,0.5\n"):
        with pytest.raises(sm.StateError, match="not a streammetrics state"):
            sm.from_bytes(other)
    with pytest.raises(sm.StateError, match=r"version 2, newer .* Upgrade"):
        sm.from_bytes(resealed(data[:4] + b"\2" + data[5:]))
    with pytest.raises(sm.StateError, match="holds a 'BinaryMetricz'"):
        sm.from_bytes(resealed(data.replace(b"BinaryMetrics", b"BinaryMetricz")))


def test_damage_under_a_good_checksum_is_refused_or_harmless(data):
    rng, refused = np.random.default_rng(0), 0
    for _ in range(3000):
        damaged = bytearray(data)
        for at in rng.integers(14, len(data) - 4, rng.integers(1, 4)):
            damaged[at] = rng.integers(256)
        try:
            state = sm.from_bytes(resealed(bytes(damaged)))
        except sm.StateError:
            refused += 1
            continue
        bins = (state + state).bins()
        assert np.all(bins.high[:-1] < bins.low[1:])
    assert refused > 1000


@pytest.mark.parametrize(
    "label",
    [("a", (1, None)), 2**80, b"raw", 1.5, datetime.date(2020, 1, 2), decimal.Decimal("0.1")],
)
def test_labels_come_back_as_they_were(label):
    restored = sm.from_bytes(sm.BinaryMetrics(pos_label=label).to_bytes()).settings["pos_label"]
    assert (restored, type(restored)) == (label, type(label))
