import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from streammetrics.io.files import blocks

JOIN = ("report", "shown.csv", "--labels", "clicks.csv")


@pytest.fixture
def feed(run):
    """Generated impressions over 20 days, oldest first, so that day 13 comes late."""
    random = np.random.default_rng(1)
    minutes = np.sort(random.integers(0, 20 * 1440, 600))
    rows = pd.DataFrame({"id": range(600), "score": random.random(600)})
    rows["label"] = (random.random(600) < rows.score).astype(int)
    rows["site"] = random.integers(1, 4, 600)
    rows["time"] = pd.Timestamp("2022-06-01") + pd.to_timedelta(minutes, "min")
    return rows


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_SIZE", 4000)


def by_day(report):
    return {
        row["start"][:10]: (row["count"], pytest.approx(row["log_loss"]))
        for row in report["windows"]
    }


def expected_by_day(rows):
    return {
        str(day): (len(part), metrics.log_loss(part.label, part.score, labels=[0, 1]))
        for day, part in rows.groupby(rows.time.dt.date)
    }


def test_shards_in_three_formats_merge_by_slice_and_window(figures, feed):
    feed[0::3].to_csv("0.csv")
    feed[1::3].astype({"site": float})[::-1].to_parquet("1.parquet")
    feed[2::3].to_json("2.jsonl", orient="records", lines=True, date_format="iso")
    for file, by in (("0.csv", "site"), ("1.parquet", "SITE"), ("2.jsonl", "4")):
        figures("report", file, "--by", by, "--window", "1d", "--save", f"{file}.state")
    report = figures("merge", "*.state")
    assert by_day(report) == expected_by_day(feed)
    assert {row["key"]: row["roc_auc"] for row in report["slices"]} == pytest.approx(
        {str(key): metrics.roc_auc_score(x.label, x.score) for key, x in feed.groupby("site")}
    )


@pytest.mark.parametrize(
    "spell",
    [
        lambda times: times.dt.strftime("%d.%m.%Y"),
        lambda times: times.dt.strftime("%m/%d/%Y %I:%M %p"),
        lambda times: (times - pd.Timestamp("1899-12-30")) / pd.Timedelta("1D"),
        lambda times: (times - pd.Timestamp("1970-01-01")) // pd.Timedelta("1ms"),
    ],
)
@pytest.mark.parametrize("order", [1, -1])
def test_dates_are_settled_by_a_row_in_any_batch(figures, feed, small_blocks, spell, order):
    feed.assign(time=spell(feed.time))[::order].to_csv("f.csv")
    assert by_day(figures("report", "f.csv", "--window", "1d")) == expected_by_day(feed)


def test_dates_that_nothing_settles_name_the_option(run, figures, feed, small_blocks):
    early = feed[feed.time < "2022-06-13"]
    early.to_csv("early.csv", date_format="%d/%m/%Y")
    result = run("report", "early.csv", "--window", "1d")
    assert result.code == 1
    assert "early.csv: At line 2, 'time' is '01/06/2022', which could be 2022-06-01" in result.err
    assert "Set --time-format to day-first or month-first" in result.err
    told = figures("report", "early.csv", "--window", "1d", "--time-format", "day-first")
    assert by_day(told) == expected_by_day(early)

    feed[len(early) :].to_csv("late.csv", date_format="%d/%m/%Y")
    both = figures("report", "early.csv", "late.csv", "--window", "1d")
    assert by_day(both) == expected_by_day(feed)
    feed[len(early) :].to_csv("other.csv", date_format="%m/%d/%Y")
    result = run("report", "late.csv", "other.csv", "--window", "1d")
    assert "other.csv: At line 2, 'time' is '06/13/2022', but earlier times were day" in result.err


def test_sliding_windows(figures, feed):
    feed.to_csv("f.csv")
    windows = figures("report", "f.csv", "--window", "2d", "--step", "1d")["windows"]
    days = feed.groupby(feed.time.dt.date).size()
    assert [row["count"] for row in windows] == np.convolve(days, [1, 1]).tolist()


@pytest.mark.parametrize("dates", ["%Y-%m-%d %H:%M", "%d/%m/%Y %H:%M"])
def test_clicks_join_in_any_order(figures, feed, small_blocks, dates):
    delays = pd.to_timedelta(np.random.default_rng(2).integers(0, 2000, len(feed)), "min")
    clicks = feed.assign(time=feed.time + delays)[feed.label == 1][["id", "time"]]
    feed.drop(columns="label").to_csv("shown.csv", date_format=dates)
    clicks[::-1].to_csv("clicks.csv", index=False, date_format=dates)
    options = (*JOIN, "--timeout", "1d", "--on-timeout", "negative", "--window", "1d")
    joined = feed.assign(label=feed.label * (delays <= pd.Timedelta("1D")))
    is_over = joined.time + pd.Timedelta("1D") <= clicks.time.max()
    report = figures(*options, "--by", "site")
    assert by_day(report) == expected_by_day(joined[is_over])
    assert report["join"]["pending"] == (~is_over).sum()
    assert report["join"]["late_labels"] == (feed.label - joined.label).sum() > 0
    assert by_day(figures(*options, "--labels-until", "2022-07-01")) == expected_by_day(joined)


def test_a_click_file_that_ends_early_makes_no_negatives(figures, feed):
    feed.drop(columns="label").to_csv("shown.csv")
    feed[feed.label == 1][["id", "time"]][:20].to_csv("clicks.csv", index=False)
    report = figures(*JOIN, "--timeout", "1h", "--on-timeout", "negative")
    assert report["join"]["stalled"]
    assert report["count"] + report["join"]["pending"] == len(feed)
    assert report["actual_rate"] == pytest.approx(feed.label[: report["count"]].mean())


def test_labels_with_no_times_are_final(run, figures):
    Path("shown.csv").write_text("key,pred\n1,cat\n2,dog\n3,cat\n,cat\n")
    Path("clicks.csv").write_text("row,label\n2.0,cat\n3,\n1,cat\n9,dog\n")
    options = (*JOIN, "--prediction", "pred", "--id", "key", "--label-id", "row")
    report = figures(*options, "--on-timeout", "unknown")
    assert (report["count"], report["accuracy"]) == (2, 0.5)
    fates = ("timed_out", "unmatched_labels", "incomplete_predictions", "incomplete_labels")
    assert [report["join"][fate] for fate in fates] == [1, 1, 1, 1]
    assert "--on-timeout" in run(*options).err
    assert "Raise --max-pending" in run(*options, "--on-timeout", "unknown", "--max-pending", 2).err


def test_a_join_guesses_neither_its_labels_nor_its_timeout(run, figures):
    Path("shown.csv").write_text("id,score,time\na,0.9,2022-06-16\nb,0.1,2022-06-16\n")
    Path("clicks.csv").write_text("id,time,converted\n,2022-06-16,1\na,2022-06-16,x\n")
    options = (*JOIN, "--on-timeout", "negative")
    assert "give --timeout" in run(*options).err
    options = (*options, "--timeout", "none")
    assert "give --all-positive" in run(*options).err
    assert "clicks.csv: At line 3, 'converted' is 'x'" in run(*options, "--label", "converted").err
    assert figures(*options, "--all-positive")["roc_auc"] == 1


def test_slice_names_stay_text(run):
    Path("f.csv").write_text("label,score,site\n1,0.9,=1+1\n0,0.2,<img src=x>\n0,0.3,[bold]东京\n")
    assert "[bold]东京" in run("report", "f.csv", "--by", "site", "--html", "p.html").out
    page = Path("p.html").read_text(encoding="utf-8")
    assert "&lt;img src=x&gt;" in page
    assert "<img src=x>" not in page
    assert ",'=1+1," in run("report", "f.csv", "--by", "site", "--format", "csv").out


@pytest.mark.parametrize(
    "command",
    [
        "report --score score",
        "report --prediction acted",
        "report --prediction acted --pos-label 1",
        "report --score score --prediction acted",
        "report --score p0,p1 --prediction acted",
        "compare --score score --score p0",
    ],
)
def test_every_kind_joins_slices_windows_merges_and_draws(run, figures, feed, command):
    feed = feed.assign(acted=feed.score > 0.3, p0=1 - feed.score, p1=feed.score)[:200]
    feed.to_csv("whole.csv")
    feed.drop(columns="label").to_csv("shown.csv")
    feed[["id", "label"]][::-1].to_csv("labels.csv")
    options = (*command.split(), "--by", "site", "--window", "3d")
    whole = figures(*options, "whole.csv")
    join = ("--labels", "labels.csv", "--on-timeout", "unknown")
    figures(*options, "shown.csv", *join, "--save", "s")
    twice = figures("merge", "s", shutil.copy("s", "t"), "--html", "p.html")
    name = "accuracy_difference" if "compare" in command else "accuracy"
    for part in ("slices", "windows"):
        expected = [(2 * row["count"], pytest.approx(row[name])) for row in whole[part]]
        assert [(row["count"], row[name]) for row in twice[part]] == expected


def test_a_workbooks_dates_and_numbers(figures, feed):
    feed.loc[0, "time"] = pd.Timestamp("2022-06-01")
    feed.to_excel("f.xlsx")
    report = figures("report", "f.xlsx", "--window", "1d", "--by", "site")
    assert by_day(report) == expected_by_day(feed)
    assert {row["key"] for row in report["slices"]} == {"1", "2", "3"}


def test_aggregated_rows_by_slice_and_window(figures):
    Path("f.csv").write_text(
        "date,site,clicks,n,p\n13.6.2022,a,1,10,.1\n14.6.2022,b,2,5,.3\n,b,1,1,.3"
    )
    report = figures("report", "f.csv", "--trials", "n", "--by", "site", "--window", "1d")
    assert [(row["count"], row["actual_rate"]) for row in report["windows"]] == [
        (10, 0.1),
        (5, 0.4),
    ]
    assert report["skipped"] == 1


@pytest.mark.parametrize("options", [("--by", "site"), ("--where", "site=b")])
def test_text_that_the_job_does_not_read_is_not_kept(figures, monkeypatch, options):
    monkeypatch.setattr(blocks, "BLOCK_SIZE", 1 << 16)
    rows = [f"{n % 2},0.{n % 7},{'ab'[n < 2]},{'word ' * 400}\n" for n in range(10_000)]
    Path("short.csv").write_text("".join(["label,score,site,prompt\n", *rows[:100]]))
    size = Path("long.csv").write_text("".join(["label,score,site,prompt\n", *rows]))
    figures("report", "short.csv", *options)  # so that imports and kernels are not measured
    tracemalloc.start()
    try:
        figures("report", "long.csv", *options)
        assert tracemalloc.get_traced_memory()[1] < size / 4
    finally:
        tracemalloc.stop()
