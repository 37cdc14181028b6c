"""The dashboard, in a real browser, on a real server that asks for a token."""

import functools
import re
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect
from sklearn.metrics import confusion_matrix, recall_score, roc_auc_score

from streammetrics.io.generated import click_feed
from streammetrics.monitor.config import Config
from streammetrics.monitor.engine import Monitor
from tests.monitor import test_incidents
from tests.monitor.test_incidents import TABLET, Feed, lines
from tests.serving import serving

TOKEN = "a-token-for-these-tests"
START = 1_772_409_300  # 2026-03-01, 23:55 UTC
PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}
POLLED = "**/api/dashboard*"
HOSTILE = "<img src=x onerror=alert(1)> $x$ %{y} &model=b#"
LONG = "a-campaign-whose-name-is-far-too-long-for-a-phone-and-differs-at-its-end"
CONFIG = """
state = "state"

[models.ctr]
by = "campaign"
time = "time"
lateness = 0
idle = "1h"
threshold = 0.3
alerts = ["roc_auc below 0.6"]

[models.ads]
by = ["country", "device", "placement"]
time = "ts"
lateness = 0
idle = "1h"

[models.shops]
by = "shop"
time = "time"
lateness = 0
idle = "1h"
alerts = []
retention = {windows = "3h"}

[models.fresh]
idle = "1h"

[models.pets]
label = "pet"
prediction = "guess"

[models.blind]

[models.clicks]
time = "ts"
lateness = 0
idle = "1h"
join = {timeout = "10m", on_timeout = "negative", id = "id", positives_only = true}
"""
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def events():
    """Ten minutes, in the last four of which the hostile campaign's scores are upside down."""
    label, score = click_feed(36_000, rate=0.5)
    time = START + np.arange(len(label)) / 60
    campaign = np.resize(["books", "books", "books", "shoes", LONG, HOSTILE], len(label))
    score = np.where((campaign == HOSTILE) & (time >= START + 360), 1 - score, score).round(2)
    return pd.DataFrame({"label": label, "score": score, "time": time, "campaign": campaign})


@pytest.fixture(scope="module")
def ads():
    """Country c1 is miscalibrated in minutes 8 to 10, and tablets are noise from minute 22."""
    feed = Feed()
    parts = (8,), (3, {"country": "c1"}, "shift"), (11,), (3, TABLET)
    rows = pd.concat(feed.draw(*part) for part in parts)
    return rows.assign(minute=(rows.ts - test_incidents.START) // 60)


@pytest.fixture(scope="module")
def server(tmp_path_factory, events, ads):
    """It is a restart: an earlier monitor saw the first fault of `ads`, and that was accepted."""
    folder = tmp_path_factory.mktemp("dashboard")
    (folder / "monitor.toml").write_text(CONFIG)
    with Monitor(Config.from_toml(folder / "monitor.toml")) as monitor:
        for minute, rows in ads.groupby("minute"):
            monitor.submit(lines(rows), "ads").result()
            if minute == 11:
                [incident] = monitor.incidents("ads")
                monitor.accept_incident(incident["id"]).result()
        monitor.submit(lines(events), "ctr").result()
    with serving(folder, "--config", "monitor.toml", token=TOKEN) as server:
        yield server


@pytest.fixture(scope="module")
def opened(browser, server):
    """A script's error, a refusal by the page's policy, or a request to elsewhere fails."""

    faults = []

    @functools.cache  # a new tab takes seconds to compile Plotly
    def make_tab(password, is_phone):
        credentials = {"username": "", "password": password}
        page = browser.new_page(http_credentials=credentials, **(PHONE if is_phone else {}))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda m: "Failed to load" in m.text or faults.append(m.text))
        page.on("request", lambda r: r.url.startswith(server.url) or faults.append(r.url))
        return page

    @contextmanager
    def open_page(query="", password=TOKEN, is_phone=False):
        page = make_tab(password, is_phone)
        faults.clear()
        try:
            page.goto(f"{server.url}/{query}")
            yield page
        finally:
            page.unroute_all()
            page.goto(f"{server.url}/healthz")  # where it polls no more
        assert faults == []

    return open_page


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


def expect_sides(page, before, after):
    shown = page.locator("#tiles .sm-card").first.locator("strong")
    expect(shown).to_have_count(2)
    expect(page.locator("#tiles")).to_contain_text(f"{len(after):,} in all")
    wanted = [roc_auc_score(each.label, each.score) for each in (before, after)]
    assert [*map(float, shown.all_inner_texts())] == pytest.approx(wanted, abs=1e-3)


def test_it_says_since_when_and_where_and_the_address_keeps_the_view(opened, events):
    with opened() as page:
        expect_figures(page, events)
        expect(page.locator("#covers")).to_have_text(
            "All events · 2026-03-01 23:05 to 2026-03-02 00:05"
        )
        verdict, names = page.locator("#verdict"), page.locator("#slices td a")
        expect(verdict).to_contain_text("1 incident is firing in campaign=<img src=x")
        expect(verdict).to_contain_text("Since 2026-03-02 00:01:00 UTC")
        expect(names.first).to_have_text(HOSTILE)
        expect(page.locator(".sm-chart .cartesianlayer")).to_have_count(9)
        expect(page.locator("#chart-time-0 .xaxislayer-above")).to_contain_text("Mar 2")
        marks = page.evaluate("document.getElementById('chart-time-0').layout.shapes")
        assert [mark["x0"][:19] for mark in marks] == ["2026-03-02T00:01:00"]
        page.locator("#chart-time-0 .annotation rect").hover(force=True)
        expect(page.locator("#chart-time-0 .hovertext")).to_contain_text("'<img")

        page.get_by_role("link", name="Events", exact=True).click()
        expect(names.first).to_have_text("books")
        names.filter(has_text="<img").click()
        chosen = events[events.campaign == HOSTILE]
        expect_figures(page, chosen)
        expect(page.locator("#chart-roc .legend")).to_contain_text("&model=b#")
        expect(page.locator("#chart-roc .legend")).to_contain_text("Threshold 0.3")
        expect(page.locator("#chart-distribution .legend")).to_contain_text("All events")
        assert page.locator("img").count() == 1  # the logo

        expect_matrix(page, chosen, 0.3)
        page.locator("#slider").press("PageUp")
        threshold = float(page.locator("#threshold output").inner_text())
        assert threshold > 0.3
        expect_matrix(page, chosen, threshold)
        page.get_by_label("Metric", exact=True).select_option("recall")
        page.get_by_label("Find a slice").fill("SHOE ")
        expect(names).to_have_text(["shoes"])

        page.reload()
        expect_figures(page, chosen)
        expect_matrix(page, chosen, threshold)
        expect(page.locator("#chart-time-2")).to_have_attribute("aria-label", "Recall")
        expect(page.get_by_label("Find a slice")).to_have_value("SHOE ")
        expect(page.locator("th[aria-sort=descending]")).to_have_text("Events")
        page.go_back()
        page.go_back()
        expect_figures(page, events)

        page.get_by_role("link", name="6h").click(click_count=2)
        expect(page.locator("#ranges [aria-current]")).to_have_text("6h")
        page.go_back()
        expect(page.locator("#ranges [aria-current]")).to_have_text("1h")

        area = page.locator("#chart-time-0 .nsewdrag")
        width = area.bounding_box()["width"]
        area.hover(position={"x": 0.25 * width, "y": 80}, force=True)
        page.mouse.down()
        area.hover(position={"x": 0.55 * width, "y": 80}, force=True)
        page.mouse.up()
        expect_figures(page, events[events.time.between(START + 120, START + 360, "left")])
        expect(page.locator(".pulse")).to_have_text("Past")
        expect(page.locator("#slices tr.firing")).to_have_count(0)  # it was well until then
        area.dblclick(force=True)
        expect_figures(page, events)
        expect(page.locator(".pulse")).to_have_text("Live")
        ranges = page.evaluate(
            "[...document.querySelectorAll('#timeline .sm-chart')].map(c => c.layout.xaxis.range)"
        )
        assert {start[:16].replace(" ", "T") for start, _ in ranges} == {"2026-03-01T23:55"}


def test_an_incident_opens_at_its_cause_with_the_numbers_of_its_message(opened, server, ads):
    [incident] = server.get("/api/incidents", model="ads", firing=True)["incidents"]
    with opened(incident["link"]) as page:
        tablets = ads[ads.device == "d1"]
        sides = tablets[tablets.minute.between(14, 21)], tablets[tablets.minute == 22]
        expect_sides(page, *sides)
        told = incident["metrics"]["roc_auc"]
        shown = page.locator("#tiles .firing strong").all_inner_texts()[:2]
        assert [*map(float, shown)] == pytest.approx([told["before"], told["after"]], abs=1e-3)
        expect(page.locator("#chart-roc .legend")).to_contain_text("Before")
        expect(page.locator("#slices tr.firing a")).to_have_text(["d1"])

        page.get_by_role("link", name="country", exact=True).click()
        page.locator("#slices td a", has_text="c0").click()
        expect_sides(page, *(each[each.country == "c0"] for each in sides))
        expect(page.locator("#subject .chip span")).to_have_text(["country=c0", "device=d1"])
        expect(page.locator("#slices thead th").first).to_have_text("placement")

        alert = max(incident["alerts"], key=lambda each: (each["since"], each["events"]))
        page.locator("[data-key=alerts]").click()
        page.get_by_role("link", name=alert["message"]).click()
        expect(page.locator("#tiles")).to_contain_text(f"{alert['events']:,} in all")
        after = page.locator("#tiles strong").nth(1).inner_text()
        assert float(after) == pytest.approx(alert["value"], abs=0.005)

        page.get_by_role("link", name="Close").click()
        expect(page.locator("#tiles strong").last).to_have_text(f"{len(ads):,}")
        # Its country recovered afterwards, which is no fault, and the monitor has restarted.
        expect(page.locator("#resolved .badge")).to_have_text(["Accepted"])
        expect(page.locator("#verdict li")).to_have_count(1)
        page.get_by_role("link", name="country", exact=True).click()
        page.locator("#slices td a", has_text="c0").click()
        expect(page.locator("#resolved")).to_be_empty()


def test_a_phone_scrolls_over_charts_and_cuts_nothing(opened, events):
    with opened(is_phone=True) as page:
        expect(page.locator(".sm-chart .cartesianlayer")).to_have_count(9)
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        name = page.locator("#slices td", has_text=LONG)
        assert name.evaluate("cell => cell.scrollWidth <= cell.clientWidth")
        buttons, legend = (
            page.locator(f"#chart-roc {each}").bounding_box() for each in (".modebar", ".legend")
        )
        assert buttons["y"] + buttons["height"] <= legend["y"]

        chart, touch = page.locator("#chart-time-1"), page.context.new_cdp_session(page)
        chart.scroll_into_view_if_needed()
        box, top = chart.bounding_box(), page.evaluate("scrollY")
        for step, kind in enumerate(["touchStart", *["touchMove"] * 5]):
            point = {"x": 150 + 8 * step, "y": box["y"] + 120 - 20 * step}
            touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [point]})
        touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        page.wait_for_function(f"() => scrollY > {top} + 30")
        assert "start" not in page.url
        name.tap()
        expect_figures(page, events[events.campaign == LONG])
        assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_the_keyboard_chooses_a_range_and_a_threshold_under_a_slow_server(opened, events):
    with opened() as page:
        expect_figures(page, events)
        held = []
        page.route(POLLED, lambda route: held.append(route))
        page.get_by_text("Range", exact=True).press("Enter")
        page.keyboard.press("Tab")
        expect(page.get_by_label("From (UTC)")).to_be_focused()
        page.get_by_label("From (UTC)").fill("2026-03-01T23:58")
        page.get_by_label("To (UTC)").fill("2026-03-02T00:03")
        page.keyboard.press("Enter")
        expect(page.get_by_text("Loading…")).to_be_visible()
        expect(page.locator("#content")).to_have_css("opacity", "0.4")
        page.unroute(POLLED)
        chosen = events[events.time.between(START + 180, START + 480, "left")]
        expect_figures(page, chosen)
        expect(page.get_by_text("Loading…")).to_be_hidden()
        expect(page.locator("#slices tr.firing a")).to_have_text([HOSTILE])

        page.get_by_label("Threshold", exact=True).fill("0.415")
        page.keyboard.press("Enter")
        expect_matrix(page, chosen, 0.415)
        page.get_by_label("or recall").fill("0.9")
        page.keyboard.press("Enter")
        cuts = sorted(set(chosen.score[chosen.label == 1]))
        best = max(x for x in cuts if recall_score(chosen.label, chosen.score >= x) >= 0.9)
        expect_matrix(page, chosen, best)

        page.locator("#chart-roc .modebar-btn").first.focus()
        expect(page.locator("#chart-roc .modebar-group")).to_have_css("opacity", "1")


def test_many_slices_keep_the_focus_a_pause_its_moment_and_an_old_range_its_events(opened, server):
    def sell(minute, shops):
        time = START + 300 + 60 * minute
        sales = [
            {"label": n % 2, "score": 0.5, "shop": f"s{shop}", "time": time + n % 60}
            for n, shop in enumerate(shops)
        ]
        server.post(sales, model="shops")

    sell(10, [0] * 7)
    for hour in range(1, 7):
        sell(60 * hour, [0] * 3)
    sell(361, [*range(250), *[7] * 30])
    sell(362, [1] * 4)
    with opened("?model=shops&sort=-count") as page:
        count, names = page.locator("#tiles strong").last, page.locator("#slices td a")
        expect(names).to_have_count(200)
        expect(page.locator("#slices")).to_contain_text("The first 200 of 250")
        names.first.focus()
        sell(362, [9] * 50)
        poll(page)
        expect(names.first).to_have_text("s9")
        expect(page.locator(":focus")).to_have_text("s7")

        page.get_by_role("link", name="Live").click()
        expect(count).to_have_text("283")  # of closed windows
        sell(362, [9] * 50)
        sell(363, [9] * 50)
        page.get_by_label("Find a slice").fill("s249")
        page.reload()
        expect(names).to_have_text(["s249"])
        expect(count).to_have_text("283")
        expect(page.locator(".pulse")).to_have_text("Paused")

        page.goto(f"{server.url}/?model=shops&start=2026-03-02T00:20Z&end=2026-03-02T00:25Z")
        expect(count).to_have_text("7")
        expect(page.locator("#covers")).to_contain_text("2026-03-02 00:00 to 01:00")
        expect(page.locator("#notes")).to_contain_text("no longer kept")


def test_a_blind_monitor_names_the_field_and_the_remedy(opened, server):
    server.post([{"label": 1, "score": 0.5}], model="blind")
    receipt = server.post([{"label": 1, "scroe": 0.5}] * 1761, model="blind")
    assert (receipt["accepted"], receipt["skipped"], receipt["rejected"]) == (0, 1761, 0)
    with opened("?model=blind") as page:
        banner = page.locator("#verdict .verdict.warning")
        expect(banner).to_contain_text("The monitor cannot see all events")
        expect(banner).to_contain_text(receipt["errors"][0])
        assert page.evaluate("document.getElementById('chart-time-0').layout.yaxis.range[1]") < 1.1
        page.once("dialog", lambda dialog: dialog.accept())
        banner.get_by_role("button", name="Accept").click()
        expect(banner).to_have_count(0)


def test_empty_and_wrong_views_say_what_to_do_and_each_model_has_its_own_cards(opened, server):
    with opened("?model=gone") as page:
        expect(page.locator("#trouble")).to_contain_text("The models are: ctr, ads, shops, fresh")
        page.goto(f"{server.url}/?slice=hats")
        empty = page.locator("#empty")
        expect(empty).to_contain_text("No events for this slice")
        page.get_by_label("Model").select_option("fresh")
        expect(empty).to_contain_text(f"curl '{server.url}/api/events?model=fresh&dry_run=true'")
        assert TOKEN not in page.content()

        server.post([{"label": 1, "score": "<b>high</b>"}] * 5, model="fresh")
        poll(page)
        expect(empty).to_contain_text("The newest was rejected")
        page.get_by_role("link", name="See events").click()
        expect(page.locator(".letters")).to_be_in_viewport()
        expect(page.locator(".letters")).to_contain_text("<b>high</b>")

        for size, height in ((3, "290px"), (77, "720px")):
            pets = [{"pet": f"p{n}", "guess": f"p{n // 2}"} for n in range(size)]
            server.post(pets, model="pets")
            page.get_by_label("Model").select_option("pets")
            poll(page)
            expect(page.locator("#chart-matrix")).to_have_css("height", height)
        expect(page.locator("#chart-matrix .textpoint").first).to_have_text(re.compile(r"\d"))
        expect(page.locator("#confusions")).to_contain_text("Commonest confusions")
        expect(page.locator("#threshold")).to_be_hidden()


def test_the_token_is_asked_for_and_a_lost_server_is_found_again(opened):
    with opened(password="not-the-token") as page:
        expect(page.get_by_role("heading")).to_have_text("The monitor needs its token")
    with opened("?start=0&end=1") as page:
        expect(page.locator("#empty")).to_contain_text("runs from 2026-03-01 23:55")
        page.route(POLLED, lambda route: route.abort("connectionrefused"))
        poll(page)
        expect(page.locator("#trouble")).to_contain_text("cannot be reached")
        expect(page.locator(".pulse")).to_have_text("Offline")
        page.unroute(POLLED)  # it asks again by itself
        expect(page.locator("#trouble")).to_be_empty()
        page.route(POLLED, lambda route: route.fulfill(status=401))
        poll(page)
        expect(page.locator("#trouble")).to_contain_text("needs its token")


def test_a_join_shows_estimates_up_to_now_or_only_what_is_final(opened, server):
    label, score = click_feed(9000, rate=0.3)
    shown = pd.DataFrame({"id": range(9000), "ts": START + np.arange(9000) / 5, "score": score})
    delays = np.random.default_rng(1).exponential(90, len(shown)).clip(max=590)
    clicks = shown[["id"]].assign(ts=shown.ts + delays)[label == 1].sort_values("ts")
    for end in range(START + 300, START + 1801, 300):
        for feed, rows in (("predictions", shown), ("labels", clicks)):
            due = rows[rows.ts.between(end - 300, end, "left")]
            server.post(due.to_dict("records"), model="clicks", feed=feed)
    with opened("?model=clicks") as page:
        tiles, arrivals = page.locator("#tiles strong"), page.locator("#chart-time-3")
        expect(tiles.last).to_have_text("9,000")
        expect(page.locator("#covers")).to_contain_text(re.compile(r"provisional, 9\d% mature"))
        assert float(tiles.first.inner_text()) == pytest.approx(roc_auc_score(label, score), 0.01)
        expect(page.locator("#tiles small").first).to_contain_text("final 0.")
        expect(page.locator("#legend .dotted")).to_have_text("Provisional")
        expect(page.locator("#chart-time-0 .js-line[style*=dasharray]")).to_have_count(1)
        expect(page.locator("#confusion tbody td")).to_have_text([re.compile(r"^[\d,]+$")] * 4)
        expect(page.locator("#labels")).to_contain_text("Half of the labels come within")

        page.get_by_label("On arrival").select_option("maturity")
        expect(arrivals).to_have_attribute("aria-label", "Maturity")
        maturity = arrivals.evaluate("chart => chart.data.flatMap((trace) => trace.y)")
        assert maturity[0] == 1 and maturity[-1] < 0.7

        page.get_by_role("link", name="Show only final metrics").click()
        expect(page.locator("#covers")).not_to_contain_text("provisional")
        final = int(tiles.last.inner_text().replace(",", ""))
        assert final == pytest.approx(6000, abs=10)
        assert float(tiles.first.inner_text()) == pytest.approx(
            roc_auc_score(label[:final], score[:final]), abs=2e-4
        )
        expect(page.locator("#chart-time-0 .js-line[style*=dasharray]")).to_have_count(0)


def test_a_monitor_that_is_preparing_says_why_and_then_fills_in(opened, events):
    with opened("healthz") as page:
        page.route(POLLED, lambda route: route.fulfill(status=202, json={"detail": "Compiling."}))
        page.goto(page.url.replace("healthz", "?model=ctr"))
        expect(page.locator("#trouble .idle")).to_contain_text("Getting readyCompiling.")
        page.unroute_all()
        expect_figures(page, events)
        expect(page.locator("#trouble")).to_be_empty()
