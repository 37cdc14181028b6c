"""Seeded damage to saved states and to text, and what must hold of whatever is let through.

A long run, under a cap on memory and on each case's time: python -m tests.fuzzing FIRST COUNT
Set NUMBA_BOUNDSCHECK=1 and an empty NUMBA_CACHE_DIR to catch a kernel that strays.
"""

import contextlib
import copy
import datetime
import decimal
import faulthandler
import functools
import json
import math
import random
import re
import resource
import struct
import sys
import traceback
import zlib

import msgspec
import numpy as np

import streammetrics as sm
from streammetrics.alerts import rule
from streammetrics.core import codec
from streammetrics.streams.times import as_datetime, duration, format_duration, instant, instants
from tests.test_golden import GOLDEN, KINDS, MORE, SAVED, binary, keys, scored, times, update

WHOLE = (0, 1, -1, 2, 3, 63, 64, 255, 4096, 2**16, 2**24, 2**31, 2**53, 2**62, -(2**62), 2**63 - 1)
REAL = (0.0, -0.0, 0.5, -1.0, 5e-324, 1e-200, 1e100, 1e149, 1e308, -1e308, math.inf, math.nan)
ODD = (
    *(None, True, "", "x", "1h", "9999w", "skip", "rank", b"", b"\xff", 2**80, [], {}, ()),
    *([None], [[]], {"x": 1}, {1: 1}, ("uk", 0, 0), ("x",), np.zeros(0), np.ones((2, 2), "u1")),
    *(np.array(1), datetime.date(2020, 1, 1), decimal.Decimal("sNaN"), sm.BinaryMetrics()),
)


def weights(n):
    return {"sample_weight": n % 5 / 2}


NESTS = {
    "sliced-windowed": (
        lambda: sm.Sliced(sm.Windowed(binary(), "10m", lateness=0), 3),
        update(scored, weights, keys, times),
    ),
    "windowed-comparison": (
        lambda: sm.Windowed(sm.Comparison(max_bins=16), "10m"),
        lambda state, n: state.update_many(*scored(n).values(), n % 7 / 7, n % 3, **times(n)),
    ),
    "rolling-classes": (
        lambda: sm.Rolling(sm.MulticlassMetrics(["cat", "dog", "fox"]), 50),
        KINDS["multiclass"][1],
    ),
    "weighted-confusion": (
        lambda: sm.Sliced(sm.ConfusionMatrix(), 2),
        update(lambda n: {"y_true": n % 3, "y_pred": n % 4}, weights, keys),
    ),
}


@functools.cache
def seeds():
    """The bytes of every kind of state, and a function that feeds that kind."""
    found = {}
    for path in sorted(GOLDEN.glob("*.state")):
        name = path.stem.removeprefix("1-")
        found[name] = path.read_bytes(), KINDS[name][1] if name in KINDS else update(scored)
    for name, (new, feed) in NESTS.items():
        feed(state := new(), SAVED)
        found[name] = state.to_bytes(), feed
    return found


class Unchecked:
    """A state's settings and fields as they were saved. A subclass has the state's name."""

    def __getstate__(self):
        return self.saved

    def __setstate__(self, saved):
        self.saved = list(saved)

    def _restore(self, fields):
        """The codec knows a state by this method."""


def opened(data):
    return codec.decode(data, lambda name: type(name, (Unchecked,), {}))


def sealed(body):
    head = struct.pack("<4sHQ", b"SMST", 1, len(body)) + body
    return head + struct.pack("<I", zlib.crc32(head))


def damaged_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at, length = rng.randrange(len(data) + 1), rng.choice((1, 1, 1, 2, 8))
        other = rng.randrange(len(data) + 1)
        new = rng.choice((rng.randbytes(length), b"\xff" * length, data[other:][:length], b"\xdd"))
        data[at : at + rng.choice((len(new), len(new), len(new), 0, length))] = new
    return bytes(data)


def varint(number):
    groups = [
        number % 2**64 >> bit & 127 for bit in range(0, (number % 2**64).bit_length() or 1, 7)
    ]
    return bytes([group | 128 for group in groups[:-1]] + groups[-1:])


def damaged_events(rng, data):
    """One varint replaced, most often among the counts and the sums."""
    numbers = re.findall(rb"[\x80-\xff]*[\0-\x7f]|[\x80-\xff]+", data) or [b""]
    as_sum = int.from_bytes(struct.pack(">d", rng.choice(REAL)), "little")
    at = rng.randrange(min(len(numbers), rng.choice((6, 28, len(numbers)))))
    numbers[at] = varint(as_sum if 6 <= at < 28 else rng.choice(WHOLE))
    return b"".join(numbers)


def damaged_array(rng, array):
    way = rng.randrange(6) if array.size else rng.randrange(3, 6)
    if way < 3:
        array = array.astype(rng.choice(("i8", "u8", "f8"))) if way == 2 else array.copy()
        where = rng.choice((rng.randrange(array.size), slice(None)))
        number = np.array(rng.choice(REAL if array.dtype.kind == "f" else WHOLE))
        array.reshape(-1)[where] = number.astype(array.dtype)
        return array
    if way == 3:
        return array.astype(rng.choice("?bBiIqQfd"))
    rows = np.atleast_1d(array)
    return rng.choice(
        (rows[1:], rows[:1], rows[:0], rows[::-1], rows.T, rows[:, None], rows.ravel())
    )


def damaged(rng, value):
    """The value with one thing in it changed."""
    if rng.random() < 0.04:
        return rng.choice(rng.choice((WHOLE, REAL, ODD, ODD)))
    if isinstance(value, Unchecked):
        part = rng.random() < 0.85
        value.saved[part] = damaged(rng, value.saved[part])
        return value
    if isinstance(value, dict | list | tuple) and value:
        items = list(value.items()) if isinstance(value, dict) else list(enumerate(value))
        sizes = [1 + 3 * isinstance(v, dict | list | bytes | Unchecked) for _, v in items]
        [at], way = rng.choices(range(len(items)), sizes), rng.randrange(30)
        name, item = items[at]
        if way == 0:
            del items[at]
        elif way == 1:
            items.append((damaged(rng, name), copy.copy(item)))
        elif way == 2:
            items[at] = name, rng.choice(items)[1]
        else:
            items[at] = name, damaged(rng, item)
        if not isinstance(value, dict):
            return type(value)(item for _, item in items)
        return {name if isinstance(name, int | str) else 0: item for name, item in items}
    if isinstance(value, np.ndarray):
        return damaged_array(rng, value)
    if isinstance(value, bytes):
        if value.startswith(b"SMST"):  # a join's ledger
            return codec.encode(damaged(rng, opened(value)))
        if value.startswith(b"\x97"):  # an alert's history
            return msgspec.msgpack.encode(
                codec._packable(damaged(rng, msgspec.msgpack.decode(value)))
            )
        return rng.choice((damaged_events, damaged_events, damaged_bytes))(rng, value)
    if type(value) is int:
        return rng.choice((rng.choice(WHOLE), value + 1, value - 1, -value, 1000 * value))
    return rng.choice(REAL if type(value) is float else rng.choice((WHOLE, REAL, ODD, ODD)))


def damaged_state(seed):
    """The name of a kind, and damaged bytes of it under a good checksum."""
    rng = random.Random(seed)
    name = list(seeds())[seed % len(seeds())]
    data = seeds()[name][0]
    if rng.random() < 0.2:
        return name, sealed(damaged_bytes(rng, data[14:-4]))
    with np.errstate(all="ignore"):
        return name, codec.encode(damaged(rng, opened(data)))


def read(state):
    if isinstance(state, sm.Alerts):
        json.dumps([str(state.last_window), *(alert.to_dict() for alert in state.active)])
    else:
        report = state.report()
        json.dumps([str(report), repr(state), report.to_dict()], allow_nan=False)


def kinds(state):
    inner = getattr(state, "sink", getattr(state, "settings", {}).get("template"))
    return [type(state), *([] if inner is None else kinds(inner))]


@np.errstate(all="ignore")  # nonsense may overflow
def try_state(seed):
    """True if the damaged state loads. It must then work, or refuse events in its own words."""
    name, data = damaged_state(seed)
    try:
        state = sm.from_bytes(data)
    except sm.StateError:
        return False
    read(state)
    valid, feed = seeds()[name]
    if isinstance(other := sm.from_bytes(valid), sm.Accumulator):
        with contextlib.suppress(sm.MergeError):
            read(other.merge(state))
    sm.from_bytes(state.to_bytes())
    with contextlib.suppress(sm.StreamMetricsError):
        if kinds(state) == kinds(other):
            feed(state, MORE)
    read(state)
    return True


TEXTS = (
    *("1h30m", "7 days", "0.5s", "90", "1735689600000", "20250131", "2025-W05-5"),
    *("2025-01-31T09:30:00.25+09:00", "0001-01-01 00:00Z", "9999-12-31T23:59:59 UTC"),
    *("roc_auc below 0.7 or above 0.9 overall", "log_loss rises by 5% from reference"),
    *("scores drift 0.1", "volume falls 50%", "labels stall for 30m", "f1 worsens 1e-2"),
)
PIECES = (
    *"0159-+.:%eTZMw \n\0",
    "٣",
    "²",
    "\ud800",
    "İ",
    "nan",
    "inf",
    "9" * 30,
    "1e999",
    "+23:59",
)


def damaged_text(seed):
    rng = random.Random(seed)
    text = list(rng.choice(TEXTS))
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(text) + 1)
        piece = rng.choice((*PIECES, "", "".join(text[at:][:2])))
        text[at : at + rng.randrange(3)] = [piece * rng.choice((1, 1, 1, 1, 1, 1, 2, 5000))]
    return "".join(text) if rng.random() < 0.9 else rng.choice((*WHOLE, *REAL, *ODD, 10**400))


def refused_or(read, *given):
    try:
        return read(*given)
    except sm.StreamMetricsError as error:
        assert len(str(error)) < 1000
        return None


def try_text(seed):
    """True if the damaged text reads as a length, a time or a rule. It must then mean one thing."""
    text = damaged_text(seed)
    if (length := refused_or(duration, text)) is not None:
        assert duration(format_duration(length)) == length
    if (time := refused_or(instant, text)) is not None:
        assert instant(as_datetime(time)) == time
    if isinstance(text, str) and len(text) < 100:
        column = refused_or(instants, [text] * 300)
        assert time == (None if column is None else column[0])
    if (found := refused_or(rule, text)) is not None:
        assert sm.from_bytes(sm.Alerts([found]).to_bytes()).rules == [found]
    return (length, time, found) != (None, None, None)


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30))
    faulthandler.enable()
    for seed in range(first, first + count):
        faulthandler.dump_traceback_later(120, exit=True)  # time enough to compile a kernel
        try:
            try_state(seed), try_text(seed)
        except Exception:
            print(f"Seed {seed}:", traceback.format_exc(-2), flush=True)
