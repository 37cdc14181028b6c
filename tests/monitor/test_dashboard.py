"""The dashboard, in a real browser, on a real server that asks for a token."""

import re
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect
from sklearn.metrics import confusion_matrix, roc_auc_score

from streammetrics.io.generated import click_feed
from tests.serving import serving

TOKEN = "a-token-for-these-tests"
START = 1_772_409_600  # 2026-03-02, 00:00 UTC
HOSTILE = "<img src=x onerror=alert(1)> $x$ %{y} &model=b#"
CONFIG = """
[models.ctr]
by = "campaign"
time = "time"
lateness = 0
idle = "1h"
threshold = 0.3
alerts = ["roc_auc below 0.6"]

[models.fresh]
idle = "1h"
[models.silent]
idle = "1h"

[models.pets]
label = "pet"
prediction = "guess"

[models.blind]
"""
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def events():
    """Ten minutes, in the last four of which the hostile campaign's scores are upside down."""
    label, score = click_feed(36_000, rate=0.5)
    time = START + np.arange(len(label)) / 60
    campaign = np.resize(["books", "books", "books", "shoes", "shoes", HOSTILE], len(label))
    score = np.where((campaign == HOSTILE) & (time >= START + 360), 1 - score, score).round(2)
    return pd.DataFrame({"label": label, "score": score, "time": time, "campaign": campaign})


@pytest.fixture(scope="module")
def server(tmp_path_factory, events):
    folder = tmp_path_factory.mktemp("dashboard")
    (folder / "monitor.toml").write_text(CONFIG)
    with serving(folder, "--config", "monitor.toml", token=TOKEN) as server:
        server.post(events.to_dict("records"), model="ctr")
        yield server


@contextmanager
def opened(browser, url, password=TOKEN):
    """A script's error, a refusal by the page's policy, or a request to elsewhere fails."""
    context = browser.new_context(http_credentials={"username": "", "password": password})
    page, faults, origin = context.new_page(), [], re.match(r"http://[^/]+", url)[0]
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda m: "Failed to load" in m.text or faults.append(m.text))
    page.on("request", lambda r: r.url.startswith(origin) or faults.append(r.url))
    try:
        page.goto(url)
        yield page
    finally:
        context.close()
    assert faults == []


def poll(page):
    """Refresh now, as on coming back to the tab."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def expect_figures(page, events):
    tiles = page.locator("#tiles strong")
    expect(tiles.last).to_have_text(f"{len(events):,}")
    expect(tiles.first).to_have_text(f"{roc_auc_score(events.label, events.score):.4f}")


def expect_matrix(page, events, threshold):
    expect(page.locator("#threshold output")).to_have_text(str(threshold))
    counts = confusion_matrix(events.label, events.score >= threshold).flat
    expect(page.locator("#confusion tbody td")).to_have_text([f"{n:,}" for n in counts])


def test_a_blind_monitor_names_the_field_and_the_remedy(browser, server):
    server.post([{"label": 1, "score": 0.5}], model="blind")
    receipt = server.post([{"label": 1, "scroe": 0.5}] * 1761, model="blind")
    assert (receipt["accepted"], receipt["skipped"], receipt["rejected"]) == (0, 1761, 0)
    with opened(browser, f"{server.url}/?model=blind") as page:
        banner = page.locator("#verdict .verdict.warning")
        expect(banner).to_contain_text("The monitor cannot see all events")
        expect(banner).to_contain_text(receipt["errors"][0])
        page.on("dialog", lambda dialog: dialog.accept())
        banner.get_by_role("button", name="Accept").click()
        expect(banner).to_have_count(0)


def test_it_says_since_when_and_where_and_the_url_keeps_the_view(browser, server, events):
    with opened(browser, server.url) as page:
        expect_figures(page, events)
        verdict, names = page.locator("#verdict"), page.locator("#slices td a")
        expect(verdict).to_contain_text("1 alert is firing in campaign <img src=x")
        expect(verdict).to_contain_text("Since 2026-03-02 00:06:00 UTC")
        expect(names).to_have_text([HOSTILE, "books", "shoes"])
        expect(page.locator(".sm-chart .cartesianlayer")).to_have_count(9)
        marks = page.evaluate("document.getElementById('chart-time-0').layout.shapes")
        assert [mark["x0"][:19] for mark in marks] == ["2026-03-02T00:06:00"]
        page.locator("#chart-time-0 .annotation rect").hover(force=True)
        expect(page.locator("#chart-time-0 .hovertext")).to_contain_text("'<img src=x")

        page.get_by_role("link", name="Events", exact=True).click()
        expect(names).to_have_text(["books", "shoes", HOSTILE])
        names.last.click()
        chosen = events[events.campaign == HOSTILE]
        expect_figures(page, chosen)
        expect(page.locator("#chart-roc .legendtext").last).to_contain_text("$x$ %{y} &model=b#")
        assert page.locator("img").count() == 1  # the logo

        expect_matrix(page, chosen, 0.3)
        page.locator("#slider").press("PageUp")
        threshold = float(page.locator("#threshold output").inner_text())
        assert threshold > 0.3
        expect_matrix(page, chosen, threshold)
        page.get_by_label("Metric", exact=True).select_option("recall")
        page.get_by_label("Find a slice").fill("S")

        page.reload()
        expect_figures(page, chosen)
        expect_matrix(page, chosen, threshold)
        expect(page.locator("#chart-time-2")).to_have_attribute("aria-label", "Recall")
        expect(page.get_by_label("Find a slice")).to_have_value("S")
        expect(page.locator("th[aria-sort=descending]")).to_have_text("Events")
        page.go_back()
        page.go_back()
        expect_figures(page, events)

        area = page.locator("#chart-time-0 .nsewdrag")
        width = area.bounding_box()["width"]
        area.hover(position={"x": 0.25 * width, "y": 80}, force=True)
        page.mouse.down()
        area.hover(position={"x": 0.55 * width, "y": 80}, force=True)
        page.mouse.up()
        expect_figures(page, events[events.time.between(START + 120, START + 360, "left")])
        assert "start=2026-03-02T00%3A02" in page.url

        page.emulate_media(color_scheme="dark")
        page.set_viewport_size({"width": 360, "height": 700})
        page.wait_for_function("() => document.documentElement.scrollWidth <= innerWidth")
        page.once("dialog", lambda dialog: dialog.accept())
        page.get_by_role("button", name="Accept").click()
        expect(verdict).not_to_contain_text("is firing in")
        assert server.get("/api/alerts", model="ctr", firing=True) == []


def test_empty_and_wrong_views_say_what_to_do_and_fill_in_live(browser, server):
    with opened(browser, f"{server.url}/?model=gone") as page:
        expect(page.locator("#trouble")).to_contain_text("The models are: ctr, fresh, silent, pets")
        page.get_by_role("link", name="Start again").click()
        page.get_by_label("Model").select_option("fresh")
        empty = page.locator("#empty")
        expect(empty).to_contain_text(f"curl '{server.url}/api/events?model=fresh'")
        assert TOKEN not in page.content()

        server.post([{"label": 1, "score": "<b>high</b>"}], model="fresh")
        poll(page)
        expect(empty).to_contain_text("The newest was rejected")
        expect(page.locator(".letters")).to_contain_text("<b>high</b>")
        server.post([{"label": 1, "score": 0.9}, {"label": 0, "score": 0.4}], model="fresh")
        expect(page.locator("#tiles strong").first).to_have_text("1.0000")
        expect(empty).to_be_empty()

        server.post([{"pet": pet, "guess": "cat"} for pet in ("cat", "dog", "eel")], model="pets")
        page.get_by_label("Model").select_option("pets")
        expect(page.locator("#chart-matrix .ytick")).to_have_text(["cat", "dog", "eel"])
        expect(page.locator("#threshold")).to_be_hidden()

        page.goto(f"{server.url}/?slice=hats")
        expect(empty).to_contain_text("No events for this slice")


def test_the_token_is_asked_for_and_a_lost_server_is_found_again(browser, server):
    url, polled = f"{server.url}/?model=silent", "**/api/dashboard*"
    with opened(browser, url, password="not-the-token") as page:
        expect(page.locator("body")).to_contain_text("Send the token")
    with opened(browser, url) as page:
        expect(page.locator("#empty")).to_contain_text("No events yet")
        page.route(polled, lambda route: route.abort("connectionrefused"))
        poll(page)
        expect(page.locator("#trouble")).to_contain_text("cannot be reached")
        expect(page.locator(".pulse")).to_have_text("Offline")
        page.unroute(polled)  # it asks again by itself
        expect(page.locator("#trouble")).to_be_empty()
        expect(page.locator(".pulse")).to_have_text("Live")
        page.route(polled, lambda route: route.fulfill(status=401))
        poll(page)
        expect(page.locator("#trouble")).to_contain_text("needs its token")
