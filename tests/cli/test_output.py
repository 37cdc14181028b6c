"""Outputs that cannot be written, and text that an output could mangle or obey."""

import csv
import io
import os
import sys
from pathlib import Path

import pandas as pd
import pytest
from rich.cells import cell_len

needs_a_full_disk = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="no /dev/full")


def write_sites(*sites):
    pd.DataFrame({"label": 1, "score": 0.9, "site": sites}).to_parquet("f")
    return "report", "f", "--by", "site"


@needs_a_full_disk
def test_files_appear_together_or_not_at_all(run):
    result = run(*write_sites("a"), "--save", "s", "--output", "/dev/full")
    assert (result.code, os.listdir()) == (1, ["f"])


@needs_a_full_disk
@pytest.mark.parametrize("kind", ["table", "json"])
def test_a_full_standard_output(run, monkeypatch, kind):
    with open("/dev/full", "wb", buffering=0) as full:
        monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(full))
        assert "Cannot write standard output" in run(*write_sites("a"), "--format", kind).err


@pytest.mark.parametrize("name", ["x" * 300, "report.xlsx"], ids=["too long", "a workbook"])
def test_names_that_cannot_be_written(run, name):
    assert (run(*write_sites("a"), "--output", name).code, os.listdir()) == (1, ["f"])


def test_closed_standard_streams(run, monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)
    assert (run("report").code, run("report", "-").code) == (2, 1)
    monkeypatch.setattr(sys, "stdout", None)
    assert "output is closed" in run(*write_sites("a")).err


@pytest.mark.parametrize(("kind", "shown"), [("table", "??"), ("csv", "中文"), ("json", "中文")])
def test_an_output_in_a_narrow_code_page(run, monkeypatch, kind, shown):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(printed := io.BytesIO(), "cp1252"))
    assert run(*write_sites("中文"), "--format", kind).code == 0
    assert shown.encode() in printed.getvalue()


def test_no_control_character_reaches_a_terminal(run, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert "\\x1b[2J" in run(*write_sites("\x1b[2J"), "--format", "csv").out
    Path("\x1b[2J.csv").touch()
    assert "\\x1b[2J.csv" in run("report", "*.csv").err


def test_a_line_break_starts_no_new_csv_row(run):
    run(*write_sites("a\r=1+1"), "--output", "out.csv")
    with open("out.csv", newline="") as file:
        assert [row["key"] for row in csv.DictReader(file)] == ["", "a\r=1+1"]


def test_wide_spaces_and_joiners_are_shown_and_line_up(run):
    sites = ("東京\u3000支店", "a\u202fb", "\u0645\u06cc\u200c\u0631\u0648\u0645")
    lines = run(*write_sites(*sites)).out.splitlines()
    rows = [line for line in lines if line.startswith(sites)]
    assert len(rows) == 3
    assert len({cell_len(row) for row in rows}) == 1


def test_what_a_join_says_of_its_limits(run, figures):
    Path("p.csv").write_text("id,time,score\na,2024-01-01,0.5\nb,2024-01-09,0.5\n")
    Path("l.csv").write_text("id,time\nA,2024-01-05\n")
    join = ("report", "p.csv", "--labels", "l.csv", "--on-timeout", "negative", "--timeout")
    assert "would lose 1 predictions" in run(*join, "1d", "--save", "s").err
    assert not Path("s").exists()
    saving = (*join, "1d", "--save", "s", "--labels-until")
    assert "Note: The saved state leaves out 1 pending" in run(*saving, "2024-01-05", "-o", "o").err
    assert figures(*saving, "2024-01-10")["count"] == figures("merge", "s")["count"] == 2
    assert figures(*join, "none")["notes"][0].endswith("spell ids alike.")


def test_notes_reach_standard_error_where_the_output_hides_them(run):
    Path("f.csv").write_text("label,pred\ncat,cat\ndog,Cat\n")
    options = ("report", "f.csv", "--prediction", "pred")
    note = "Note: The classes 'Cat' and 'cat' are spelt almost alike"
    assert note in run(*options, "--format", "csv").err
    assert note in run(*options, "--output", "o.json").err
    assert not run(*options).err


def test_slices_that_would_look_alike_are_one(figures):
    report = figures(*write_sites("New York", "New\xa0York"))
    assert [(row["key"], row["count"]) for row in report["slices"]] == [("New York", 2)]


def test_merge_reads_a_column_of_states(run, figures):
    figures(*write_sites("a", "b"), "--save", "s")
    pd.DataFrame({"state_bytes": [Path("s").read_bytes(), None] * 2}).to_parquet("states")
    assert figures("merge", "states", "s")["count"] == 6
    assert "no column 'state_bytes'" in run("merge", "f").err


@pytest.mark.skipif(not os.path.exists("/dev/zero"), reason="no /dev/zero")
def test_merge_reads_only_the_start_of_a_file_that_is_no_state(run):
    assert "not a streammetrics state" in run("merge", "/dev/zero").err
