"""The page, in a real browser with no network."""

import json

import numpy as np
from playwright.sync_api import expect

import streammetrics as sm
from streammetrics.io.generated import click_feed
from streammetrics.render import specs, text
from streammetrics.render.curves import models_of


def test_charts_draw_follow_the_theme_and_fit_a_phone(show, clicks):
    page = show(clicks.report())
    assert page.locator(".sm-tiles strong").first.inner_text() == f"{clicks.roc_auc():.4f}"
    expect(page.locator(".sm-chart .cartesianlayer")).to_have_count(6)
    cells = page.locator("#chart-matrix .textpoint").all_text_contents()
    assert sorted(cells) == sorted(f"{count:,}" for count in clicks.confusion_matrix().flat)

    page.locator("#chart-roc .point").hover(force=True)
    expect(page.locator("#chart-roc .hovertext")).to_contain_text("True-positive rate: 0.")
    with page.expect_download():
        page.locator("#chart-roc .modebar-btn").first.click()

    chart = page.locator("#chart-roc")
    area = chart.locator(".nsewdrag")
    area.hover(position={"x": 20, "y": 20}, force=True)
    page.mouse.down()
    area.hover(position={"x": 120, "y": 120}, force=True)
    page.mouse.up()
    page.wait_for_function("() => document.getElementById('chart-roc').layout.xaxis.range[1] < 0.9")

    paper = page.locator("#chart-roc .main-svg").first
    expect(paper).to_have_css("background-color", "rgb(255, 255, 255)")
    page.emulate_media(color_scheme="dark")
    expect(paper).to_have_css("background-color", "rgb(24, 29, 39)")
    assert chart.evaluate("chart => chart.layout.xaxis.range[1]") < 0.9  # redrawn, still zoomed
    page.set_viewport_size({"width": 360, "height": 700})
    expect(paper).to_have_attribute("width", "302")
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_slices_sort_and_filter_and_windows_have_bands(show, feed, awkward):
    report = feed.report()
    page = show(report)
    expect(page.locator("#chart-windows-roc_auc .js-fill")).to_have_count(1)
    expect(page.locator("#chart-windows-roc_auc .point")).to_have_count(4)
    assert "00:00" in page.locator("#chart-windows-roc_auc .xtick").first.text_content()

    page.locator("#chart-windows-roc_auc .point").first.hover(force=True)
    first = text.span(report.tables["windows"].rows[0]["intervals"]["roc_auc"])
    expect(page.locator("#chart-windows-roc_auc .hoverlayer")).to_contain_text(first)

    card = page.locator(".sm-card", has=page.get_by_role("button", name="campaign"))
    rows = report.tables["slices"].rows
    aucs = sorted(row["roc_auc"] for row in rows if row["roc_auc"] == row["roc_auc"])
    for expected in (aucs[::-1], aucs):
        card.get_by_role("button", name="ROC AUC").click()
        shown = card.locator("td:nth-child(6)").all_text_contents()
        assert shown == [f"{auc:.4f}" for auc in expected] + ["n/a"] * (len(rows) - len(aucs))
    card.get_by_role("searchbox").fill("</SCRIPT>")
    assert card.locator("td.sm-name:visible").all_text_contents() == awkward[:1]


def test_names_stay_text(show, classified, awkward):
    report = classified(awkward).report()
    report.title = report.source["file"] = awkward[0]
    report.notes.append(awkward[0])
    page, names = show(report), list(map(text.printable, awkward))
    assert page.locator("#chart-matrix .xtick").all_text_contents() == names
    legend = page.locator("#chart-roc .legendtext").all_text_contents()
    assert [entry.split(" (AUC")[0] for entry in legend] == names
    assert page.locator("h1").inner_text() == awkward[0]
    assert page.locator("b").count() == 0
    page.evaluate("Plotly.Fx.hover('chart-roc', [{curveNumber: 2, pointNumber: 9}])")
    expect(page.locator("#chart-roc .hovertext")).to_contain_text(names[1])


def test_a_comparison_overlays_both_models(show):
    y, p = click_feed(2000, rate=0.3)
    comparison = sm.Comparison()
    comparison.update_many(y, p, p**2)
    legend = show(comparison.report()).locator("#chart-calibration .legendtext")
    assert [entry[0] for entry in legend.all_text_contents()] == ["A", "B"]


def test_only_a_difference_is_titled_as_one():
    y, p = click_feed(2000, rate=0.3)
    state = sm.Windowed(sm.Comparison(), "1h")
    state.update_many(y, p, p**2, time=1.7e9 + 5 * np.arange(len(y)))
    titles = [spec["title"] for spec in specs.time_specs({"": state.report()})]
    assert titles[0] == "ROC AUC, A minus B" and "ROC AUC of A" in titles


def test_each_field_has_a_table_and_only_exports_tell_of_the_slices_of_windows(monkeypatch):
    monkeypatch.setattr("streammetrics.streams.tables.MAX_NESTED_ROWS", 4)
    y, p = click_feed(600, rate=0.3)
    state = sm.Windowed(sm.Sliced(sm.BinaryMetrics(), by=["site", "device"]), "1h")
    keys = {"site": np.arange(600) % 3, "device": np.arange(600) % 2}
    state.update_many(y, p, key=keys, time=1.7e9 + 10 * np.arange(600))
    report = state.report()
    page = report.to_html()
    assert "<h2>Slices by site</h2>" in page and "<h2>Slices by device</h2>" in page
    assert "largest slices" not in page and "largest slices" in report.to_dict()["notes"][-1]


def test_printing_fits_every_chart_and_table_on_a4(show, feed, classified):
    # This runs after the page's own listener, and so sees what is printed.
    measure = """addEventListener("beforeprint", () => {
        const edge = (element) => element.getBoundingClientRect().right;
        const parts = [...document.querySelectorAll(".main-svg, table")];
        window.printed = {
            overflow: Math.max(...parts.map((each) => edge(each) - edge(each.closest(".sm-card")))),
            width: Math.max(...parts.map(edge)) - document.querySelector("main").offsetLeft,
            paper: document.querySelector(".main-svg").style.background,
        };
    })"""
    for state in (feed, classified([f"class number {at}" for at in range(20)])):
        page = show(state.report())
        page.emulate_media(color_scheme="dark")
        chart = page.locator(".main-svg").first
        width = chart.get_attribute("width")
        page.evaluate(measure)
        assert page.pdf(format="A4").startswith(b"%PDF")
        printed = page.evaluate("printed")
        assert printed["overflow"] <= 0 and printed["width"] < (210 - 2 * 12) / 25.4 * 96
        assert printed["paper"] == "rgb(255, 255, 255)"
        expect(chart).to_have_attribute("width", width)


def test_edge_cases_have_plain_specifications_and_a_page(edge):
    report = edge.report()
    charts = specs.score_specs(models_of(report))
    assert json.loads(json.dumps(charts, allow_nan=False)) == charts
    assert bool(charts) == bool(edge.count)
    assert report.to_html().count('<div class="sm-chart') >= len(charts)
