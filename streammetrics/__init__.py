"""Streaming, mergeable classification metrics in bounded memory."""

from __future__ import annotations

import importlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .accumulators.binary import BinaryMetrics as BinaryMetrics
    from .accumulators.comparison import Comparison as Comparison
    from .accumulators.confusion import ConfusionMatrix as ConfusionMatrix
    from .accumulators.difference import compare as compare
    from .accumulators.histogram import ScoreHistogram as ScoreHistogram
    from .accumulators.logged import BinaryDecisions as BinaryDecisions
    from .accumulators.logged import LoggedDecisions as LoggedDecisions
    from .accumulators.multiclass import MulticlassMetrics as MulticlassMetrics
    from .accumulators.multilabel import MultilabelMetrics as MultilabelMetrics
    from .accumulators.unlabelled import estimate as estimate
    from .accumulators.unlabelled import score_drift as score_drift
    from .alerts.engine import Alerts as Alerts
    from .alerts.gate import check_rules as check_rules
    from .core.accumulator import Accumulator as Accumulator
    from .core.errors import InputError as InputError
    from .core.errors import MergeError as MergeError
    from .core.errors import StateError as StateError
    from .core.errors import StreamMetricsError as StreamMetricsError
    from .core.figures import figure as figure
    from .core.inputs import Input as Input
    from .core.means import Means as Means
    from .core.report import Report as Report
    from .core.summary import SubState as SubState
    from .formulas.pointwise import correct_downsampling as correct_downsampling
    from .io.evaluate import evaluate as evaluate
    from .io.sending.reporter import Reporter as Reporter
    from .streams.decayed import Decayed as Decayed
    from .streams.grouped_auc import GroupedAUC as GroupedAUC
    from .streams.join import LabelJoin as LabelJoin
    from .streams.join_checks import JoinFullError as JoinFullError
    from .streams.rolling import Rolling as Rolling
    from .streams.sliced import Sliced as Sliced
    from .streams.windowed import Windowed as Windowed

__version__ = "0.2.0.dev0"

# Each public name and its module, which is imported when the name is first used.
_MODULES = {
    "Accumulator": "core.accumulator",
    "Alerts": "alerts.engine",
    "BinaryDecisions": "accumulators.logged",
    "BinaryMetrics": "accumulators.binary",
    "Comparison": "accumulators.comparison",
    "ConfusionMatrix": "accumulators.confusion",
    "Decayed": "streams.decayed",
    "GroupedAUC": "streams.grouped_auc",
    "Input": "core.inputs",
    "InputError": "core.errors",
    "JoinFullError": "streams.join_checks",
    "LabelJoin": "streams.join",
    "LoggedDecisions": "accumulators.logged",
    "Means": "core.means",
    "MergeError": "core.errors",
    "MulticlassMetrics": "accumulators.multiclass",
    "MultilabelMetrics": "accumulators.multilabel",
    "Report": "core.report",
    "Reporter": "io.sending.reporter",
    "Rolling": "streams.rolling",
    "ScoreHistogram": "accumulators.histogram",
    "Sliced": "streams.sliced",
    "StateError": "core.errors",
    "StreamMetricsError": "core.errors",
    "SubState": "core.summary",
    "Windowed": "streams.windowed",
    "check_rules": "alerts.gate",
    "compare": "accumulators.difference",
    "correct_downsampling": "formulas.pointwise",
    "estimate": "accumulators.unlabelled",
    "evaluate": "io.evaluate",
    "figure": "core.figures",
    "score_drift": "accumulators.unlabelled",
}
__all__ = ["from_bytes", *_MODULES]


def __getattr__(name: str) -> Any:
    if name == "plot":
        return importlib.import_module(".plot", __name__)
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)
    return value


def __dir__() -> list[str]:
    return sorted(__all__)


def from_bytes(data: bytes, kinds: Iterable[type] = ()) -> Any:
    """The state that `to_bytes` wrote. Nothing is unpickled, so the bytes need not be trusted.

    `kinds` lists any accumulator classes of your own that the bytes may hold.

    >>> import streammetrics as sm
    >>> m = sm.BinaryMetrics()
    >>> m.update(1, 0.9)
    >>> sm.from_bytes(m.to_bytes()).count
    1
    """
    from .core import codec, errors

    own = {kind.__name__: kind for kind in kinds}

    def find_kind(name: str) -> type:
        kind: Any = own.get(name) or (__getattr__(name) if name in _MODULES else None)
        if not hasattr(kind, "_restore"):
            raise errors.StateError(
                f"The state holds a {name!r}, which this streammetrics does not know. "
                "Upgrade it or, for a class of your own, pass that in "
                + errors.Setting("`kinds`")
                + "."
            )
        return kind

    return codec.decode(data, find_kind)
