"""Writes reference.md from the public names' signatures and docstrings: `make reference`."""

import importlib
import inspect
import re
from pathlib import Path

import streammetrics as sm

PAGE = Path(__file__).with_suffix(".md")
INTRO = """# Python reference

Every public name, with the first sentence of its docstring; `help()` gives the rest.
`make reference` writes this page. `sm` is `import streammetrics as sm`.
"""
SECTIONS = {
    "Accumulators": "BinaryMetrics ScoreHistogram ConfusionMatrix MulticlassMetrics "
    "MultilabelMetrics BinaryDecisions LoggedDecisions Comparison GroupedAUC Accumulator Report",
    "Streams": "Sliced Windowed Rolling Decayed LabelJoin Alerts Reporter",
}
MODULES = {
    "plot": None,
    "alerts": "Alert Change Detector Limit ScoreDrift StalledLabels VolumeFall rule",
    "integrations.spark": None,
    "integrations.dask": "evaluate",
    "integrations.prometheus": "MetricsCollector",
}
# How the package's own parts talk to each other, which may change.
PLUMBING = """
add_split add_state admit_labels approximations as_row binary_labels bins caveats check_counts
check_merge checkpoint class_histograms closing_windows compact confusion_counts described
distribution dump effective_counts event_counts follow_clock has_thin_class
kernel_state label_space last_window leaf limit_part_bins observe_gap pane_length part_bins recency
recent remove_panes restore restore_slices resume room score_histogram set_kernel_state share_bins
split start_from table_rows with_state
""".split()  # noqa: SIM905


def summary(thing):
    figure = getattr(thing, "figure", None)
    paragraph = (inspect.getdoc(thing) or "").split("\n\n")[0].replace("\n", " ")
    if not paragraph or paragraph.startswith(">>>"):
        return f"{figure.title}." if figure else ""
    return re.split(r"(?<=\.) (?=[A-Z`])", paragraph)[0].replace("|", r"\|")


def call(name, thing):
    if not callable(thing) or (inspect.isclass(thing) and issubclass(thing, Exception)):
        return f"`{name}`"
    parameters = inspect.signature(thing).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    shown = re.sub(r"first=.*\*rest", "*event", str(inspect.Signature(bare)))  # a wrapper's update
    return f"`{name}{shown.replace('=<required>', '')}`"


def table(things):
    rows = (f"| {call(name, thing)} | {summary(thing)} |" for name, thing in things.items())
    return "\n".join(("| name | what it is |", "|---|---|", *rows)) + "\n"


def inherits(kind):
    return kind is not sm.Accumulator and issubclass(kind, sm.Accumulator)


def members(kind):
    """Those that every accumulator has stand once, but for the two whose arguments differ."""
    shared = set(dir(sm.Accumulator)) - {"update", "update_many"} if inherits(kind) else set()
    return {
        name: member
        for name, member in inspect.getmembers(kind)
        if not name.startswith("_")
        and name not in shared.union(PLUMBING)
        and (inspect.isroutine(member) or isinstance(member, property))
    }


def parts():
    yield INTRO
    rest = list(sm.__all__)
    for title, names in SECTIONS.items():
        yield f"## {title}\n"
        for name in names.split():
            rest.remove(name)
            kind = getattr(sm, name)
            text = summary(kind)
            if kind not in (sm.Accumulator, sm.Report):  # users make neither
                text = f"{call(f'sm.{name}', kind)}\n\n{text}"
            if inherits(kind):
                text += " It also has the methods of [every accumulator](#accumulator)."
            yield f"### {name}\n\n{text}\n\n{table(members(kind))}"
    yield f"## Functions and errors\n\n{table({f'sm.{n}': getattr(sm, n) for n in rest})}"
    for path, names in MODULES.items():
        module = importlib.import_module(f"streammetrics.{path}")
        things = {n: getattr(module, n) for n in (names.split() if names else module.__all__)}
        yield f"## streammetrics.{path}\n\n{table(things)}"


if __name__ == "__main__":
    PAGE.write_text("\n".join(parts()), "utf-8")
