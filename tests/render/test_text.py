"""Reports in a terminal, in a notebook, and as JSON and CSV."""

import csv
import io
import json
import re
from html import unescape

import numpy as np
import pytest
from rich.cells import cell_len

import streammetrics as sm
from streammetrics.render import export, text
from streammetrics.render.terminal import as_text


@pytest.mark.parametrize(
    ("sums", "shown"),
    [
        ([197905.0, 0.0], ["197,905", "0"]),
        ([197905.25, 0.0, 3.0], ["197,905.2", "0.0", "3.0"]),
        ([1e6 + 0.5, 1e-9], ["1,000,000.5", "1e-09"]),
        ([0.25, 0.0], ["0.25000", "0.00000"]),
        ([1e100, 2], ["1e+100", "2"]),
    ],
)
def test_sums_of_weights_read_alike(sums, shown):
    assert text.amounts(sums) == shown


def test_a_column_lines_up_and_hides_no_small_value():
    assert text.column([0.0051, 0.0123, 0.0, 0.004]) == ["0.00510", "0.01230", "0.00000", "0.00400"]
    assert text.column([0.5, 0.6, 2e-5, np.nan]) == ["0.5000", "0.6000", "0.0000200", "n/a"]


def test_every_figure_and_interval_is_printed(clicks):
    report = clicks.report()
    for shown in (repr(report), unescape(report._repr_html_())):
        for name, value in report.figures.items():
            assert report.described[name].title in shown and text.number(value) in shown
        assert text.span(report.intervals["roc_auc"]) in shown


def matrix_lines(printed):
    return printed[printed.index("actual \\ predicted") :].split("\n\n")[0].splitlines()


def test_wide_characters_line_up(classified):
    lines = matrix_lines(repr(classified(["猫", "dog", "ネズミ🐭"]).report()))
    assert len(lines) == 5 and len(set(map(cell_len, lines))) == 1


def test_twenty_long_names_are_numbered_to_fit(classified):
    state = classified([f"a.long.class.name.{n}" for n in range(20)], events=500)
    top, _, *rows = matrix_lines(as_text(state.report(), 100))
    assert top.split()[3:] == [str(n + 1) for n in range(20)]
    assert [list(map(int, row.split()[2:])) for row in rows] == state.confusion_matrix().tolist()


def test_a_thousand_classes_print_their_commonest_confusions():
    state = sm.ConfusionMatrix()
    state.update_many([*range(1000), *[7] * 9, 3], [*range(1000), *[999] * 9, 4])
    printed, shown = repr(state.report()), state.report()._repr_html_()
    assert re.search(r"\n7 +999 +9 +0.9000\n3 +4 +1 ", printed)
    assert "The largest 50 of 1,000" in printed and len(printed.splitlines()) < 120
    assert "The largest 200 of 1,000" in shown and len(shown) < 100_000


@pytest.mark.parametrize("width", [40, 60, 80, 200])
def test_no_number_is_cut_at_any_width(feed, width):
    report = feed.report()
    printed = as_text(report, width)
    assert max(map(cell_len, printed.splitlines())) <= width
    rows = [*report.tables["slices"].rows[:50], *report.tables["windows"].rows]
    assert {f"{row['log_loss']:.4f}" for row in rows} <= set(printed.split())


def test_names_stay_text(classified, awkward):
    report = classified(awkward).report()
    printed, shown = as_text(report, 200), report._repr_html_()
    assert "\x1b" not in printed + shown and "<b>" not in shown and "<script" not in shown
    for name in map(text.printable, awkward):
        assert name in printed and name in unescape(shown)
    labels = [row["label"] for row in csv.DictReader(io.StringIO(export.to_csv(report)))]
    assert labels[1:5] == [*awkward[:3], "'=1+1 &amp;"]


def test_csv_has_a_row_for_each_slice_of_each_window(feed):
    rows = list(csv.DictReader(io.StringIO(export.to_csv(feed.report()))))
    for part in ("total", "slices", "windows", "windows/slices"):
        assert sum(int(row["count"]) for row in rows if row["part"] == part) == feed.count
    nested = [(row["start"], row["key"]) for row in rows if row["part"] == "windows/slices"]
    assert all(map(all, nested)) and len(set(nested)) == len(nested)
    assert float(rows[0]["roc_auc"]) == feed.total().total().roc_auc()


def test_edge_cases_show_in_every_format(edge):
    report = edge.report()
    assert json.loads(export.to_json(report))["count"] == edge.count
    assert next(csv.DictReader(io.StringIO(export.to_csv(report))))["count"] == str(edge.count)
    for shown in (repr(report), report._repr_html_()):
        assert report.title in shown and not re.search(r"\bnan\b", shown)
