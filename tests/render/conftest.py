import matplotlib
import numpy as np
import pytest

import streammetrics as sm
from streammetrics.io.generated import click_feed

matplotlib.use("Agg")


@pytest.fixture(scope="session")
def awkward():
    """Names that HTML, Plotly, Matplotlib, Rich, a terminal or a spreadsheet would obey."""
    return ["</script><b>b</b>", r"_$\oops$ %{x}", "[red]r[/red]\x1b[2J", "=1+1 &amp;"]


@pytest.fixture(scope="session")
def clicks():
    y, p = click_feed(30_000, rate=0.02)
    state = sm.BinaryMetrics(threshold=0.05)
    state.update_many(y, p)
    return state


@pytest.fixture(scope="session")
def classified():
    def make(labels, events=2000):
        random = np.random.default_rng(0)
        actual = random.integers(len(labels), size=events)
        scores = random.random((events, len(labels)))
        scores[np.arange(events), actual] += random.random(events) ** 0.2
        state = sm.MulticlassMetrics(labels)
        state.update_many([labels[at] for at in actual], scores / scores.sum(axis=1)[:, None])
        return state

    return make


@pytest.fixture(scope="session")
def feed(awkward):
    """Six hours of clicks for 300 campaigns, with no events in the third and fourth."""
    y, p = click_feed(20_000, rate=0.1)
    random = np.random.default_rng(0)
    hours = random.choice([0, 1, 4, 5], len(y)).astype("m8[h]")
    names = np.array([*awkward, *(f"campaign {n}" for n in range(296))])
    keys = names[(300 * random.random(len(y)) ** 3).astype(int)]
    state = sm.Windowed(sm.Sliced(sm.BinaryMetrics(), by="campaign"), size="1h")
    state.update_many(y, p, key=keys, time=np.datetime64("2026-03-02T00") + hours)
    return state


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report's page. An error, a refusal by the page's policy, or a request fails."""
    context, faults, file = browser.new_context(offline=True), [], tmp_path / "report.html"

    def open_page(report):
        file.write_text(report.to_html(), encoding="utf-8")
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: faults.append(message.text))
        page.on("request", lambda r: r.url.startswith(("file:", "blob:")) or faults.append(r.url))
        page.goto(file.as_uri())
        page.evaluate("streammetrics.ready.then(() => null)")
        return page

    yield open_page
    context.close()
    assert faults == []


def _binary(labels, scores, **settings):
    state = sm.BinaryMetrics(**settings)
    state.update_many(labels, scores)
    return state


_EDGES = {
    "empty": sm.BinaryMetrics,
    "one event": lambda: _binary([1], [0.3]),
    "no positives": lambda: _binary([0] * 4, [1e-4, 1e-3, 2e-3, 3e-3]),
    "constant": lambda: _binary([0, 1, 0], [0.5] * 3),
    "hard": lambda: _binary([0, 1, 1], [0, 1, 0]),
    "zeros": lambda: _binary([0, 0, 0, 1, 0, 1], [0, 0, 5e-324, 1e-5, 1e-4, 1e-3]),
    "both ends": lambda: _binary([0, 1, 0, 1, 1, 0], [0, 1, 1e-30, 1 - 1e-16, 1 - 1e-9, 1e-9]),
    "logits": lambda: _binary([0, 1, 0, 1], [-900, -8, -7, -6], score_type="logit"),
    "ranks": lambda: _binary([0, 1, 0, 1], [-1e300, 2, 3, 1e300], score_type="rank"),
    "close": lambda: _binary([0, 1, 0], [0.3, 0.30000000000000004, 0.3000000000000001]),
    "no classes": sm.ConfusionMatrix,
    "no class scores": sm.MulticlassMetrics,
    "no labels": lambda: sm.MultilabelMetrics(["a", "b"]),
    "no scores": sm.ScoreHistogram,
    "no windows": lambda: sm.Windowed(sm.Sliced(sm.BinaryMetrics())),
    "no comparison": sm.Comparison,
}


@pytest.fixture(params=_EDGES)
def edge(request):
    return _EDGES[request.param]()
