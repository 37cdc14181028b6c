from datetime import UTC, date, datetime, timedelta, timezone

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import streammetrics as sm
from streammetrics.streams.times import (
    MISSING,
    as_datetime,
    duration,
    format_duration,
    instant,
    instants,
)

SECONDS = 1_735_689_600  # 2025-01-01T00:00Z
MOMENT = datetime(2025, 1, 1, tzinfo=UTC)
SPELLINGS = [
    MOMENT,
    datetime(2025, 1, 1),
    datetime(2025, 1, 1, 9, tzinfo=timezone(timedelta(hours=9))),
    date(2025, 1, 1),
    "2025-01-01",
    "20250101",
    "2025-01-01T00:00:00Z",
    "2025-01-01 00:00:00 UTC",
    "2025-01-01 09:00:00+09:00",
    str(SECONDS * 1000),
    np.datetime64("2025-01-01", "ns"),
    np.datetime64("2025-01-01"),
    pd.Timestamp("2025-01-01 09:00", tz="Asia/Tokyo"),
    float(SECONDS),
    np.int32(SECONDS),
    *(SECONDS * 1000**power for power in range(4)),
]


@pytest.mark.parametrize("time", SPELLINGS, ids=repr)
def test_every_spelling_of_a_time_is_the_same_instant_in_every_container(time):
    assert as_datetime(instant(time)) == MOMENT
    columns = [[time], pd.Series([time])]
    if not isinstance(time, np.datetime64):
        columns += [pa.array([time]), pl.Series(pa.array([time]))]
    for column in columns:
        assert instants(column).tolist() == [SECONDS * 10**6]


def test_a_column_may_mix_spellings_and_units():
    assert set(instants(SPELLINGS)) == {SECONDS * 10**6}
    assert set(instants(np.array([SECONDS, SECONDS * 1000]))) == {SECONDS * 10**6}


@pytest.mark.parametrize(
    ("time", "cause"),
    [
        ("01/02/2025", "day and month"),
        (5 * 10**13, "milliseconds"),
        (np.inf, "seconds"),
        ("20250231", "no date"),
        ("2025-Q2", "known form"),
        ("0x10", "known form"),
    ],
)
def test_an_ambiguous_time_is_refused_with_its_cause_and_place(time, cause):
    with pytest.raises(sm.InputError, match=cause):
        instant(time)
    with pytest.raises(sm.InputError, match=cause):
        instants(pa.array([str(time).replace("inf", "1e999")]))
    with pytest.raises(sm.InputError, match=rf"time\[1\].*{cause}"):
        instants([SECONDS, time])


@pytest.mark.parametrize(
    "column",
    [
        [MOMENT, None],
        [SECONDS, np.nan],
        ["2025-01-01", ""],
        pd.Series([MOMENT, pd.NaT]),
        pa.array([MOMENT, None]),
        pa.array(["2025-01-01", None]),
    ],
)
def test_a_missing_time_is_an_error_unless_skipped(column):
    with pytest.raises(sm.InputError, match=r"time\[1\].*missing"):
        instants(column)
    assert instants(column, missing="skip").tolist() == [SECONDS * 10**6, MISSING]


def test_round_seconds_from_an_origin_of_ones_own_are_never_dates():
    hours = np.arange(0, 400 * 86_400, 3600)
    assert np.array_equal(instants(hours), hours * 10**6)
    assert instants(hours[5300:5400] + 0.5).tolist() == [
        instant(h) + 500_000 for h in hours[5300:5400]
    ]


def test_nanoseconds_keep_their_last_microsecond_beside_gaps_and_floats():
    late = SECONDS * 10**9 + 999
    for column in ([late, 0.5], pa.array([late, None]), pa.array([str(late), "0.5"])):
        assert instants(column, missing="skip")[0] == SECONDS * 10**6


def test_durations():
    for given in ("90m", "1h30m", "1.5H", "90 minutes", 5400, "5400", timedelta(minutes=90)):
        assert format_duration(duration(given)) == "90m"
    assert duration(np.timedelta64(5, "ns") * 1000) == duration("5us") == 5
    odd = ("1" * 5000 + "s", "1" * 400 + "s1.5s", np.timedelta64(1, "M"))
    for wrong in ("1M", "1 month", "", "h", -1, None, True, np.nan, *odd):
        with pytest.raises(sm.StreamMetricsError, match="not a length of time"):
            duration(wrong)


@pytest.mark.parametrize("column", [[-1e12], [-(10**12), 10**12], [-(10**15), 5, -(10**12)]])
def test_epoch_numbers_before_1970_are_read_in_any_unit(column):
    assert instants(column).tolist() == [instant(number) for number in column]


@pytest.mark.parametrize("time", [np.datetime64("20000-01-01"), np.datetime64(2**62, "s")])
def test_a_numpy_time_beyond_the_calendar_does_not_wrap_around(time):
    for read in (instant, lambda time: instants(np.array([time]))):
        with pytest.raises(sm.InputError, match="years 1 to 9999"):
            read(time)
