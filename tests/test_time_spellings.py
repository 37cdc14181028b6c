"""A time means the same instant however it is spelt, in any batch, through any interface."""

import csv
import json
from collections import Counter
from datetime import UTC, datetime, timedelta, timezone
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import streammetrics as sm
from streammetrics.io.columns.dates import parse_times
from streammetrics.io.evaluate import evaluate_files
from streammetrics.io.files import blocks
from streammetrics.io.job import Job
from streammetrics.streams.times import instant, instants
from tests.monitor.feeds import monitor_of

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MICROSECOND, SECOND, MINUTE, DAY = (timedelta(microseconds=n) for n in (1, 1e6, 6e7, 864e8))
INDIA = timezone(timedelta(hours=5, minutes=30))


def written(layout, zone=UTC, kind=str):
    return lambda moment: kind(moment.astimezone(zone).strftime(layout))


def counted(per_second, kind):
    return lambda moment: kind((moment - EPOCH) // SECOND * per_second)


# Each with the finest unit that it keeps.
SPELLINGS = [
    *((DAY, written(layout)) for layout in ("%Y-%m-%d", "%d-%b-%Y", "%G-W%V-%u")),
    (DAY, written("%Y%m%d")),
    *((MINUTE, written("%Y%m%d%H%M", kind=kind)) for kind in (str, int, float)),
    *((SECOND, written("%Y%m%d%H%M%S", kind=kind)) for kind in (str, int, float)),
    *((SECOND, counted(1000**power, kind)) for power in range(4) for kind in (str, int)),
    (SECOND, counted(1, float)),
    (SECOND, counted(1, "{:,}".format)),
    (SECOND, written("%Y%m%dT%H%M%SZ")),
    (SECOND, written("%a, %d %b %Y %H:%M:%S %z", INDIA)),
    (MINUTE, written("%B %d, %Y at %I:%M %p")),
    (MICROSECOND, written("%Y-%m-%dT%H:%M:%S.%fZ")),
    (MICROSECOND, written("%Y-%m-%d %H:%M:%S.%f999")),
    (MICROSECOND, written(" %Y/%m/%d %H:%M:%S,%f UTC")),
    (MICROSECOND, lambda moment: moment.astimezone(INDIA).isoformat()),
]


def spell(moment, spelling):
    """The value, and the moment that it stands for."""
    unit, write = spelling
    moment -= (moment - EPOCH) % unit
    return write(moment), moment


MOMENTS = st.datetimes(datetime(1977, 1, 1), datetime(2099, 1, 1), timezones=st.just(UTC))
BATCHES = st.lists(st.sampled_from(SPELLINGS), min_size=1, max_size=3).flatmap(
    lambda some: st.lists(st.builds(spell, MOMENTS, st.sampled_from(some)), min_size=1, max_size=6)
)


@given(BATCHES)
def test_every_parser_gives_each_value_its_own_instant(batch):
    values = [value for value, _ in batch]
    expected = [(moment - EPOCH) // MICROSECOND for _, moment in batch]
    text = pa.array([*map(str, values)])
    assert [instant(value) for value in values] == expected
    for column in (values, values * 300, text, text.dictionary_encode()):
        assert instants(column)[: len(values)].tolist() == expected
    assert parse_times(pa.array([None, *map(str, values)]))[1:].tolist() == expected


@pytest.mark.parametrize("kind", [int, float, np.int64])
def test_a_program_may_count_seconds_from_its_own_origin(kind):
    seconds = [kind(each) for each in (19_000_001, 20_250_131, 20_250_231)]
    expected = [int(each) * 1_000_000 for each in seconds]
    assert [instant(each) for each in seconds] == expected
    for column in (seconds, np.array(seconds), pa.array(seconds)):
        assert instants(column).tolist() == expected
    assert parse_times(pa.array(seconds[1:2]))[0] == instant("2025-01-31")  # but not a file


def counts(windowed):
    return {start: state.count for start, *_, state in windowed.windows() if state.count}


@pytest.mark.parametrize("seed", range(2))
def test_any_mix_in_any_batches_falls_in_the_same_windows(seed, tmp_path, monkeypatch):
    random, values, expected = np.random.default_rng(seed), [], Counter()
    for choice in random.permutation(2 * len(SPELLINGS)):
        for _ in range(random.integers(1, 5)):
            moment = datetime(2025, 1, 30, tzinfo=UTC) + 1.5 * random.random() * DAY
            value, moment = spell(moment, SPELLINGS[choice // 2])
            values.append(value)
            expected[moment.replace(second=0, microsecond=0)] += 1
    cuts = [0, *np.flatnonzero(random.random(len(values) - 1) < 0.3) + 1, len(values)]
    batches = [values[start:end] for start, end in pairwise(cuts)]

    one_by_one, batched = (sm.Windowed(sm.BinaryMetrics(), "1m") for _ in range(2))
    for batch in batches:
        batched.update_many([1] * len(batch), [0.5] * len(batch), time=batch)
        for value in batch:
            one_by_one.update(1, 0.5, time=value)
    assert counts(one_by_one) == counts(batched) == expected

    def as_lines(batch):
        return "".join(json.dumps({"label": 1, "score": 0.5, "ts": ts}) + "\n" for ts in batch)

    (tmp_path / "events.jsonl").write_text(as_lines(values))
    with (tmp_path / "events.csv").open("w") as file:
        csv.writer(file).writerows([("label", "score", "ts"), *((1, 0.5, ts) for ts in values)])
    for block_size in (64, 1 << 20):
        monkeypatch.setattr(blocks, "BLOCK_SIZE", block_size)
        for name in ("events.csv", "events.jsonl"):
            result = evaluate_files(Job(window="1m"), [str(tmp_path / name)])
            assert counts(result.state) == expected and not result.notes

    with monitor_of(tmp_path / "state", by=None, lateness="3d") as monitor:
        for batch in batches:
            assert monitor.submit(as_lines(batch).encode()).result().accepted == len(batch)
        for start, count in expected.items():
            assert monitor.total(start=start, end=start + MINUTE).count == count
        midnight = datetime(2025, 1, 31, tzinfo=UTC)
        later = sum(count for start, count in expected.items() if start >= midnight)
        for _, write in SPELLINGS:  # a URL holds only text
            assert monitor.total(start=str(write(midnight))).count == later


def test_a_feed_never_guesses_from_its_batch(tmp_path):
    times = ["13/02/2025", "01/02/2025", "01/02/2025 09:30", 20250231, 20250230]
    body = json.dumps([{"label": 1, "score": 0.5, "ts": ts} for ts in times]).encode()
    with monitor_of(tmp_path / "unset", by=None) as monitor:
        receipt = monitor.submit(body).result()
    assert receipt.accepted == 1
    for time, error in zip(times[1:], receipt.errors, strict=True):
        fix = "time_format to day-first or month-first" if type(time) is str else "to epoch"
        assert str(time) in error and fix in error
    with monitor_of(tmp_path / "set", by=None, time_format="day-first") as monitor:
        assert monitor.submit(body).result().accepted == 3


@pytest.mark.parametrize("block_size", [32, 1 << 20])
@pytest.mark.parametrize(
    ("times", "first", "note"),
    [
        (["1/2/2025"] * 9 + ["2025-03-01", "13/2/2025"], "2025-02-01T00", None),
        (["45688.375"] * 9 + ["20250301", "2025-03-01"], "2025-01-31T09", "Excel dates"),
        (["45688"] * 9 + ["90000"], "1970-01-01T12", "seconds since 1970"),
        (["2025013109"] * 9, "2025-01-31T09", "hours"),
    ],
)
def test_a_whole_file_is_evidence_however_it_is_cut(
    times, first, note, block_size, tmp_path, monkeypatch
):
    monkeypatch.setattr(blocks, "BLOCK_SIZE", block_size)
    (path := tmp_path / "f.csv").write_text("label,score,ts\n1,0.5," + "\n1,0.5,".join(times))
    result = evaluate_files(Job(window="1h"), [str(path)])
    assert counts(result.state)[datetime.fromisoformat(first + "Z")] == 9
    assert [note in each for each in result.notes] == [True] * bool(note)
