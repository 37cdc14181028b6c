"""Rules over closed windows, which fire only for changes that are both large and real."""

from .alert import Alert
from .engine import Alerts
from .explanation import Explanation, explain
from .gate import check_rules
from .rules import (
    Change,
    Detector,
    Limit,
    Rule,
    RuleError,
    ScoreDrift,
    SkippedShare,
    StalledLabels,
    VersionGap,
    VolumeFall,
    rule,
)

__all__ = [
    "Alert",
    "Alerts",
    "Change",
    "Detector",
    "Explanation",
    "Limit",
    "Rule",
    "RuleError",
    "ScoreDrift",
    "SkippedShare",
    "StalledLabels",
    "VersionGap",
    "VolumeFall",
    "check_rules",
    "explain",
    "rule",
]
