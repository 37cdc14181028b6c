"""A report as one interactive page, which holds all that it needs."""

from __future__ import annotations

import base64
import hashlib
import json
import math
import re
from collections.abc import Iterable, Sequence
from html import escape
from importlib import resources

from .. import __version__
from ..core.errors import import_extra
from ..core.report import Report
from . import markup, text
from .curves import models_of
from .sheets import confusions, sheet
from .specs import Spec, matrix_spec, score_specs, time_specs
from .thresholds import lacks_positives, tables

MAX_ROWS = 10_000


def plotly_script() -> str:
    """The copy of plotly.js that comes with the installed package."""
    package = resources.files(import_extra("plotly", "plot"))
    script = (package / "package_data" / "plotly.min.js").read_text(encoding="utf-8")
    # Unless it finds it there already, it adds a stylesheet for maps, which a policy would refuse.
    return re.sub(r'if\(!document\.getElementById\("[0-9a-f]{64}"\)\)', "if(false)", script)


def style_hashes(*sheets: str) -> str:
    """What a policy's `style-src` must allow: these, and the empty element that Plotly fills."""
    return " ".join(map(_hash, ("", *sheets)))


def to_html(report: Report) -> str:
    """The page that `streammetrics report --html` writes.

    >>> from streammetrics import BinaryMetrics
    >>> m = BinaryMetrics()
    >>> m.update_many([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8])
    >>> to_html(m.report())[:15]
    '<!doctype html>'
    """
    scores, times = score_specs(models_of(report)), time_specs({"": report})
    if lacks_positives(report):
        scores = [spec for spec in scores if spec["key"] == "roc"]
    cards = [chart_card(spec) for spec in scores]
    matrices, large_matrix = [], []
    if report.matrix is not None and report.matrix.labels:
        matrices = [matrix_spec(report.matrix)]
        if matrices[0]["size"] == "usual":
            cards.append(chart_card(matrices[0]))
        else:
            mistakes = markup.table(confusions(report.matrix), interactive=True)
            large_matrix = [chart_card(matrices[0]), mistakes]
    parts = [
        markup.heading(report),
        _tiles(report),
        section("", cards),
        section("Over time", map(chart_card, times)),
        section("All metrics", markup.metric_cards(report)),
        section("Mistakes", large_matrix),
    ]
    for table in tables(report):
        shown = markup.table(sheet(table, MAX_ROWS), interactive=True, titled=False)
        parts.append(section(table.title, [shown]))
    settings = ", ".join(f"{name}={value!r}" for name, value in report.state.settings.items())
    footer = f"streammetrics {__version__} · {text.shortened(settings, 300)}"
    parts.append(f"<footer>{markup.safe(footer)}</footer>")
    title = " · ".join((report.title, *list(report.source.values())[:1]))
    return document(title, "".join(parts), [*scores, *times, *matrices])


def section(title: str, cards: Iterable[str]) -> str:
    """Cards in as many columns as fit, under a heading. Nothing, if there are no cards."""
    body = "".join(cards)
    heading = f"<h2>{markup.safe(title)}</h2>" if title else ""
    return f'{heading}<div class="sm-grid">{body}</div>' if body else ""


def chart_card(spec: Spec) -> str:
    """The place where charts.js draws a specification."""
    place = (
        f'<div class="sm-chart sm-{spec["size"]}" id="chart-{escape(spec["key"])}" role="figure" '
        f'aria-label="{escape(spec["title"])}"></div>'
    )
    return markup.card(spec["title"], place, spec["caption"], wide=spec["size"] == "tall")


def document(title: str, body: str, specs: Sequence[Spec]) -> str:
    """A whole page around `body`, which is HTML. Its policy lets it fetch nothing."""
    style = markup.asset("tables.css") + markup.asset("page.css")
    scripts = (plotly_script(), markup.asset("charts.js"))
    policy = (
        f"default-src 'none'; script-src {' '.join(map(_hash, scripts))}; "
        f"style-src {style_hashes(style)}; img-src data: blob:; base-uri 'none'; form-action 'none'"
    )
    data = json.dumps(specs, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<title>{markup.safe(title)}</title><link rel="icon" href="data:,">'
        f'<style>{style}</style></head>\n<body><main class="sm-report">{body}</main>\n'
        f'<script type="application/json" id="sm-charts">{data}</script>\n'
        + "".join(f"<script>{script}</script>\n" for script in scripts)
        + "</body></html>\n"
    )


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _tiles(report: Report) -> str:
    tiles = []
    for name in report.headline[: text.MAX_TILES]:
        interval = text.span(report.intervals.get(name, (math.nan, math.nan)))
        body = (
            f'<span class="sm-quiet">{markup.safe(text.metric_title(report, name))}</span>'
            f"<strong>{text.number(report.figures[name])}</strong>"
            f'<small class="sm-quiet" title="{text.INTERVAL_HEADING}">{interval}</small>'
        )
        tiles.append(markup.card("", body))
    return f'<div class="sm-tiles">{"".join(tiles)}</div>' if tiles else ""
