from datetime import date, datetime

import numpy as np
import pyarrow as pa
import pytest

from streammetrics.core.errors import InputError
from streammetrics.io.columns import dates


def read(column, time_format=None):
    (times,) = dates.readings(pa.array(column), time_format).values()
    return times.view("M8[us]").tolist()


@pytest.mark.parametrize(
    "spelling",
    [
        "2022-06-16 15:04",
        "2022-06-16T17:04:00+02:00",
        " 2022-06-16 15:04:00.000000000 UTC",
        "2022-06-16T15:04:00.000000123Z",
        "2022/6/16 15:04",
        "16.06.2022 15:04:00,0",
        "16/06/22 15:04",
        "6/16/2022 3:04 PM",
        "6/16/2022, 3:04:00\N{NARROW NO-BREAK SPACE}p.m.",
        "June 16th, 2022 at 3:04pm",
        "Thu, 16 Jun 2022 10:04:00 -0500",
        "16/Jun/2022:15:04:00 +0000",
        "2022年6月16日 15:04",
        "1655391840",
        "1655391840.0",
        "1,655,391,840",
        "1655391840000",
        "20220616150400",
        1655391840,
        1655391840000.0,
        datetime(2022, 6, 16, 15, 4),
    ],
)
def test_one_moment_however_it_is_spelt(spelling):
    gap = "N/A" if isinstance(spelling, str) else None
    assert read([spelling]) == [datetime(2022, 6, 16, 15, 4)]
    assert read([gap, spelling]) == [None, datetime(2022, 6, 16, 15, 4)]


@pytest.mark.parametrize(
    "spelling",
    ["2022-06-16", "16-Jun-22", "20220616", 20220616, date(2022, 6, 16), "6/16/22 12:00 AM"],
)
def test_one_day_however_it_is_spelt(spelling):
    assert read([spelling]) == [datetime(2022, 6, 16)]


def test_random_moments_come_back_from_every_layout():
    moments = np.random.default_rng(0).integers(1e15, 2e15, 300).astype("M8[us]").tolist()
    for layout in ("%d.%m.%Y %H:%M:%S.%f", "%m/%d/%Y %I:%M:%S.%f %p", "%d %B %Y %H:%M:%S.%f"):
        texts = [moment.strftime(layout) for moment in moments]
        assert read(texts) == read(texts, layout) == moments


def test_a_time_format_settles_what_rows_do_not():
    with pytest.raises(InputError, match=r"2022-02-01 or 2022-01-02.*day-first or month-first"):
        dates.parse_times(pa.array(["13/1/2022", "1/2/2022"]))
    assert read(["1/2/2022"], "day-first") == [datetime(2022, 2, 1)]
    assert read(["1/2/2022"], "month-first") == [datetime(2022, 1, 2)]
    assert read(["22/06/16"], "year-first") == [datetime(2022, 6, 16)]
    assert read(["44728,375"], "excel") == [datetime(2022, 6, 16, 9)]
    assert read([14102100], "%y%m%d%H") == [datetime(2014, 10, 21)]
    assert list(dates.readings(pa.array(["22-06-16"]))) == ["day-first", "year-first"]


@pytest.mark.parametrize(
    "text",
    [
        "31/02/2022",
        "soon",
        "15:04",
        "13/6/2022 25:00",
        "13/6/2022 13:00 PM",
        "13/6/2022 9:00 EST",
        "6/13/2022",
    ],
)
def test_what_is_no_time_is_refused_with_its_position(text):
    with pytest.raises(InputError) as refusal:
        read(["16/06/2022", "", text])
    assert (refusal.value.position, refusal.value.value) == (2, text)
