import csv
import gzip
import io
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from streammetrics.io.generated import click_feed

CLICK, PCTR = click_feed(600, rate=0.3)
FRAME = pd.DataFrame({"click": CLICK, "pctr": PCTR})
ROOT = Path(__file__).parents[2]


def assert_matches_scikit_learn(found, y=CLICK, p=PCTR, weight=None):
    for name, oracle, predicted in [
        ("roc_auc", metrics.roc_auc_score, p),
        ("log_loss", metrics.log_loss, p),
        ("f1", metrics.f1_score, p >= 0.5),
    ]:
        assert found[name] == pytest.approx(oracle(y, predicted, sample_weight=weight), abs=1e-12)


def test_obvious_columns_are_taken_and_named(run, figures):
    FRAME.to_csv("feed.csv")
    assert_matches_scikit_learn(figures("report", "feed.csv"))
    shown = run("report", "feed.csv").out
    assert all(word in shown for word in ("feed.csv", "click", "pctr", "AUC"))


def test_weights(figures):
    weight = np.random.default_rng(0).random(len(FRAME))
    FRAME.assign(w=weight).to_parquet("feed.parquet")
    assert_matches_scikit_learn(figures("report", "feed.parquet", "--weight", "W"), weight=weight)


def test_aggregated_rows_count_as_their_events(figures):
    Path("sums.csv").write_text('clicks,views,pctr\n1,"1,200",0.1\n3,4,0.6\n0,2,0.7\n')
    found = figures("report", "sums.csv", "--trials", "views")
    y, p = np.repeat([1, 0, 1, 0, 0], [1, 1199, 3, 1, 2]), np.repeat([0.1, 0.6, 0.7], [1200, 4, 2])
    assert found["count"] == 1206
    assert_matches_scikit_learn(found, y, p)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize(
    ("no", "yes", "option"), [(1, 2, "2"), ("ham", "spam", "spam"), ("none", "fraud", "fraud"),
                              (True, False, "FALSE"), ("yes", "no", "no"), ("0", "bad", "bad")]
)  # fmt: skip
def test_positive_label(figures, suffix, no, yes, option):
    frame = FRAME.assign(click=np.where(CLICK, yes, no))
    getattr(frame, f"to_{suffix}")(f"feed.{suffix}")
    assert_matches_scikit_learn(figures("report", f"feed.{suffix}", "--pos-label", option))


def test_settings_reach_the_state(figures):
    FRAME.to_csv("feed.csv")
    asked = {"threshold": 0.25, "max_bins": 256, "negative_sampling_rate": 0.5}
    options = [f"--{name.replace('_', '-')}={value}" for name, value in asked.items()]
    assert figures("report", "feed.csv", *options)["settings"].items() >= asked.items()


def test_missing_values_are_skipped_and_counted(figures):
    holes = ",0.5\n1,\nNA,0.5\n0,NaN\n1,?\nnull,N/A\n"
    Path("feed.csv").write_text(FRAME.to_csv(index=False) + holes + ",\n\n")
    found = figures("report", "feed.csv")
    assert (found["count"], found["skipped"]) == (600, 6)
    assert_matches_scikit_learn(found)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("label,score\n0,0.2\n\n1,1.7\n", ["line 4", "'score'", "1.7", "--score-type"]),
        ("label,score\n0,0.2\n1,0.3\n2,0.4\n", ["line 4", "'label'", "2"]),
        ("label,score\ncat,0.2\ndog,0.3\n", ["line 2", "'cat'", "--pos-label"]),
        ("label,score\n0,0.2\n1,high\n", ["line 3", "'high'", "not a number"]),
        ("label,score\n0,0.2\nlabel,score\n", ["line 3", "header is repeated"]),
        ("won,chance\n0,0.2\n", ["'won'", "'chance'", "--label"]),
        ("label,click,score\n0,0,0.2\n", ["Several", "'label'", "'click'"]),
        ("label,score\n", ["no rows"]),
        ("", ["no rows"]),
        ("label,score\nNA,0.2\n", ["No row has both"]),
    ],
)
def test_bad_input_stops_with_its_cause_and_writes_nothing(run, text, words):
    Path("bad.csv").write_text(text)
    Path("old.json").write_text("kept")
    result = run("report", "bad.csv", "--save", "bad.state", "--output", "old.json")
    assert (result.code, result.out) == (1, "")
    assert [word for word in ["bad.csv", *words] if word not in result.err] == []
    assert sorted(os.listdir()) == ["bad.csv", "old.json"]
    assert Path("old.json").read_text() == "kept"


@pytest.mark.parametrize("option", ["--save", "--output"])
def test_output_never_replaces_an_input(run, option):
    FRAME.to_csv("feed.csv")
    assert "would replace" in run("report", "feed.csv", option, "./feed.csv").err
    assert "folder is absent" in run("report", "feed.csv", option, "nowhere/out").err
    assert Path("feed.csv").read_text() == FRAME.to_csv()


def test_output_format_follows_the_file_name(run):
    FRAME.to_csv("feed.csv")
    for name in ("out.json", "out.csv", "out.txt"):
        assert run("report", "feed.csv", "-o", name).out == ""
    auc = json.loads(Path("out.json").read_text())["roc_auc"]
    assert any(str(auc) in row for row in csv.reader(io.StringIO(Path("out.csv").read_text())))
    assert "AUC" in Path("out.txt").read_text()


def test_globs_folders_and_saved_shards_give_the_whole(run, figures):
    os.mkdir("parts")
    Path("parts/_SUCCESS").write_text("not data")
    FRAME[:200].to_csv("parts/a.csv.gz")
    FRAME[200:][["pctr", "click"]].to_parquet("parts/b.parquet")
    for pattern in ("parts", "parts/?.*"):
        assert_matches_scikit_learn(figures("report", pattern))
    run("report", "parts/a.csv.gz", "--save", "a.state")
    run("report", "parts/b.parquet", "--save", "b.state")
    for swept_up in (["*.state"], ["b.state", "a.state"]):
        assert "could count twice" in run("merge", *swept_up, "--save", "a.state").err
    assert_matches_scikit_learn(figures("merge", "a.state", "*.state", "--save", "a.state"))
    found = figures("merge", "a.state", "--threshold", 0.2)
    assert found["recall"] == pytest.approx(metrics.recall_score(CLICK, PCTR >= 0.2))


def test_a_file_that_several_names_fit_counts_once(figures):
    FRAME.to_csv("monday.csv")
    os.symlink("monday.csv", "latest.csv")
    assert figures("report", "*.csv", "./monday.csv")["count"] == len(FRAME)


def test_files_must_agree_on_an_obvious_column(run):
    Path("a.csv").write_text("label,score\n1,0.9\n")
    Path("b.csv").write_text("label,score,proba\n1,0.9,0.1\n")
    assert "Give --score a name" in run("report", "a.csv", "b.csv").err


def test_partition_folders_are_columns(figures):
    frame = FRAME.assign(site=["a/b", "c", None] * 200)
    frame.to_parquet("parts", partition_cols=["site", "click"])
    found = figures("report", "parts", "--by", "Site", "--label", "click")
    assert_matches_scikit_learn(found)
    rows = {row["key"]: row for row in found["slices"]}
    for start, key in enumerate(("a/b", "c", None)):
        assert_matches_scikit_learn(rows[key], CLICK[start::3], PCTR[start::3])


def test_a_repeated_header_is_no_class(run):
    Path("joined.csv").write_text("label,pred\na,a\nlabel,b\nlabel,pred\nb,b\n")
    error = run("report", "joined.csv", "--prediction", "pred").err
    assert "line 4" in error
    assert "header is repeated" in error


@pytest.mark.parametrize("option", ["--score", "--by"])
def test_an_empty_name_is_not_passed_over(run, option):
    FRAME.to_csv("feed.csv")
    assert f"{option} is empty" in run("report", "feed.csv", option, "").err


def test_merge_names_the_state_that_does_not_fit(run):
    FRAME.to_csv("feed.csv")
    run("report", "feed.csv", "--save", "a.state")
    run("report", "feed.csv", "--save", "b.state", "--threshold", 0.3)
    Path("cut.state").write_bytes(Path("a.state").read_bytes()[:-9])
    assert "threshold" in run("merge", "a.state", "b.state").err
    for other in ("b.state", "cut.state", "feed.csv", "absent.state"):
        result = run("merge", "a.state", other)
        assert result.code == 1
        assert other in result.err


def test_demo_says_that_it_is_generated(run, figures):
    assert "generated" in run("demo", "--events", 1000).out
    found = figures("demo", "--events", 600_000)
    assert found["count"] == 600_000
    assert found["roc_auc"] == pytest.approx(0.755, abs=0.02)


def test_a_compressed_pipe_is_read_without_importing_pandas():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "streammetrics", "report", "--format=json"],
        input=gzip.compress((FRAME.to_csv(index=False) + "1,?\n").encode()),
        capture_output=True,
        check=True,
        cwd=ROOT,
    )
    assert_matches_scikit_learn(json.loads(result.stdout))
    assert b" pandas\n" not in result.stderr


def test_progress_shows_on_a_terminal(run, monkeypatch):
    FRAME.to_csv("feed.csv")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    assert "600 events" in run("report", "feed.csv", "--format", "json").err


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("nannyml_employment.csv", "--label employed", {"log_loss": 0.3814284742}),
        ("churn_predictions.csv", "", {"roc_auc": 0.8363522633}),
        ("fivethirtyeight_nba_games.csv", "--label prob1_outcome --score prob1",
         {"roc_auc": 0.7113027089, "log_loss": 0.6190933545}),
        ("mlnet_predictions.tsv", "",
         {"skipped": 16, "roc_auc": 0.995208, "f1": 0.964657, "log_loss": 0.116898 * math.log(2)}),
        ("mlnet_predictions.tsv", "--score-type logit", {"roc_auc": 0.995208, "f1": 0.964657}),
        ("yardstick_two_class.csv", "--score Class1 --pos-label Class1",
         {"roc_auc": 0.9393138574, "average_precision": 0.9465570240, "mcc": 0.6768475603}),
    ],
)  # fmt: skip
def test_public_files_give_their_known_values(figures, public_data, name, options, expected):
    found = figures("report", public_data / name, *options.split())
    assert {key: found[key] for key in expected} == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        "--by site --by day --window 1d --time day",
        "--by label --where site!=a --score out.1",
        "--by out --score out.1",
        "--by guess --prediction guess",
    ],
)
def test_dictionaries_of_parquet_read_as_their_text(figures, options):
    rng = np.random.default_rng(0)
    choices = {
        "label": ["yes", "no", None],
        "guess": ["yes", "no"],
        "site": ["a", "b", " b", "NULL", None],
        "day": ["2025-01-01", "2025-01-02"],
        "out": ["[0.25, 0.75]", "[0.75, 0.25]"],
    }
    rows = pd.DataFrame({name: rng.choice(np.array(x), 3000) for name, x in choices.items()})
    rows = rows.assign(score=rng.integers(9, size=3000) / 8).sort_values("site")
    rows.to_parquet("rows.parquet", row_group_size=500)
    rows.to_csv("rows.csv", index=False)
    found, expected = (figures("report", f"rows.{x}", *options.split()) for x in ("parquet", "csv"))
    for table in ("slices", "windows"):
        assert {row["name"]: (row["count"], row["accuracy"]) for row in found[table]} == {
            row["name"]: (row["count"], row["accuracy"]) for row in expected[table]
        }


def test_small_files_that_are_counted_together_keep_their_spellings_and_lines(run, figures):
    Path("a.csv").write_text('label,score,w\n1,0.5,"1,000"\n0,0.25,1\n')
    Path("b.csv").write_text("label;score;w\n1;0,75;1,000\n0;1,0000001;1\n")
    report = figures("report", "a.csv", "b.csv", "--weight", "w")
    assert (report["actual_rate"], report["rounded_scores"]) == (pytest.approx(1001 / 1003), 1)
    Path("c.csv").write_text("label,score\n1,0.5\n0,1.7\n")
    Path("d.csv").write_text("label,score\n1,high\n")
    assert "c.csv: At line 3, 'score' is 1.7" in run("report", *(f"{x}.csv" for x in "abcd")).err


@pytest.mark.parametrize("name", ["STREAMMETRICS_THREADS", "STREAMMETRICS_INTERPRET_SECONDS"])
def test_a_variable_that_is_no_number_is_named(run, monkeypatch, name):
    monkeypatch.setenv(name, "off")
    result = run("demo")
    assert result.code == 1 and f"{name} is 'off'" in result.err


def test_compile_fails_if_it_could_save_nothing(run, monkeypatch):
    monkeypatch.setenv("STREAMMETRICS_INTERPRET_SECONDS", "0")  # which the command sets
    monkeypatch.setattr("streammetrics.formulas.jit.find_cache_folder", lambda: None)
    result = run("compile")
    assert result.code == 1 and "NUMBA_CACHE_DIR" in result.err
