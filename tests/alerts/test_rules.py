import tomllib

import pytest

from streammetrics.alerts import (
    Change,
    Limit,
    RuleError,
    ScoreDrift,
    StalledLabels,
    VolumeFall,
    rule,
)


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("roc_auc below 0.7", Limit("roc_auc", below=0.7)),
        ("  Log_Loss  above 4e-1 overall", Limit("log_loss", above=0.4, slices=False)),
        ("calibration_ratio below .9 or above 1.1", Limit("calibration_ratio", 0.9, 1.1)),
        ("f1 worsens", Change("f1")),
        ("log_loss rises by 5 % from history", Change("log_loss", "5%", "rises", "history")),
        ("scores drift 0.25 from reference", ScoreDrift(0.25, "reference")),
        ("volume falls 30%", VolumeFall("30%")),
        ("labels stall for 1h30m", StalledLabels("1h30m")),
    ],
)
def test_a_phrase_is_a_rule(text, wanted):
    assert rule(text) == wanted


def test_a_toml_table_is_a_rule():
    tables = tomllib.loads("""
        [[rules]]
        kind = "limit"
        figure = "lift"
        below = 2
        [[rules]]
        kind = "change"
        name = "Ranking"
        figure = "roc_auc"
        by = "3%"
    """)["rules"]
    assert list(map(rule, tables)) == [Limit("lift", 2), Change("roc_auc", "3%", name="Ranking")]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("roc_auc >= 0.7", 'names the trouble, as in "roc_auc below 0.7"'),
        ("roc_auc", "is not a rule"),
        ("9" * 100_000 + " below x", "is not a rule"),
        ("roc_auc below 0.9 above 0.1", "`below` the smaller"),
        ("roc_auc falls -0.02", "by is -0.02"),
        ("volume falls 50", "is a share"),
        ("labels stall 3 months", "not a length of time"),
        ({"figure": "f1", "below": 0.5}, "The kinds are: limit, change"),
        ({"kind": "limit", "figure": "f1", "under": 0.5}, "unknown field `under`"),
        ({"kind": "limit", "figure": "f1", "below": float("nan")}, "A limit needs"),
        ({"kind": "change", "figure": "f1", "by": "lots"}, "by is 'lots'"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_rule_is_explained(source, message):
    with pytest.raises(RuleError, match=message):
        rule(source)


def test_only_rivers_detectors_can_be_named():
    pytest.importorskip("river")
    table = {"kind": "detector", "figure": "log_loss"}
    assert rule(table | {"parameters": {"delta": 0.01}}).new().delta == 0.01
    with pytest.raises(RuleError, match=r"Choose from: .*'ADWIN'"):
        rule(table | {"detector": "binary"})
    with pytest.raises(RuleError, match="speed"):
        rule(table | {"parameters": {"speed": 1}})
