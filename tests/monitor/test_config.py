import json
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import streammetrics as sm
from streammetrics.io.job import Job
from streammetrics.monitor.config import Config, ConfigError, Model
from streammetrics.monitor.engine import Monitor
from tests.monitor.test_golden_store import unpack
from tests.serving import json_lines

WHOLE = """
token = "${MONITOR_SECRET}"

[models.ctr]
source = "kafka://127.0.0.1:9092/impressions"
source_settings = { "sasl.password" = "${MONITOR_SECRET}" }
score = "model.pctr"
threshold = 0.05
time = "ts"
by = ["campaign", "device"]
alerts = ["roc_auc falls 0.03", { kind = "limit", figure = "recall", below = 0.8 }]
join = { source = "clicks.jsonl", timeout = "30m", on_timeout = "negative" }

[models.spam]
pos_label = "spam"
"""


def read(tmp_path, text):
    (path := tmp_path / "monitor.toml").write_text(text)
    return Config.from_toml(path)


def test_a_file_describes_several_models_and_shows_no_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("MONITOR_SECRET", "hunter2")
    config = read(tmp_path, WHOLE)
    ctr, spam = config.models
    assert config.token == ctr.feeds["predictions"].settings["sasl.password"] == "hunter2"
    assert ctr.feeds["labels"].source == str(tmp_path / "clicks.jsonl")
    assert config.state.parent == tmp_path
    assert ctr.template().settings["by"] == ("campaign", "device")
    assert spam.template().settings["pos_label"] == "spam"
    assert "hunter2" not in repr((config, ctr.feeds, ctr.join))


def test_the_manual_shows_a_sound_file(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs/monitor.md").read_text("utf-8")
    for name in ("SLACK_WEBHOOK", "KAFKA_PASSWORD"):
        monkeypatch.setenv(name, "secret")
    config = read(tmp_path, re.search("```toml(.*?)```", manual, re.DOTALL)[1])
    assert [model.name for model in config.models] == ["ctr", "spam"]


def test_a_job_may_bring_the_slices_and_windows():
    model = Model(job=Job(by="site", time="ts", window="5m"))
    assert (model.by, model.time, model.window) == (("site",), "ts", "5m")
    assert type(model.template()).__name__ == "Sliced"


@pytest.mark.parametrize(
    ("template", "labels"),
    [
        (sm.BinaryMetrics(), [0, 1, "1.0", None]),
        (sm.BinaryMetrics(pos_label="yes"), ["no", "yes", "yes", None]),
        (sm.ConfusionMatrix(), [0, 1, "1.0", None]),
    ],
)
def test_a_template_takes_the_labels_of_events(tmp_path, template, labels):
    events = [{"label": y, "pred": int(i > 0), "site": 7.0} for i, y in enumerate(labels)]
    model = Model(job=Job(template=template, by="site"))
    with Monitor(Config(state=tmp_path, models=(model,))) as monitor:
        assert monitor.submit(json_lines(events)).result().rejected == 0
        state = monitor.state(slice="7")
    assert (state.count, state.skipped, state.accuracy()) == (3, 1, 1)


def test_an_upgrade_is_no_change_of_settings_so_the_fields_that_were_found_stay(tmp_path):
    def found_fields():
        with closing(sqlite3.connect(tmp_path / "state/monitor.sqlite")) as db:
            rows = db.execute("select * from saved where name = 'ledger' order by model").fetchall()
        return [feed["fields"] for row in rows for feed in json.loads(row[-1])["feeds"].values()]

    unpack("1-monitor", tmp_path)
    before = found_fields()
    with Monitor(Config.from_toml(tmp_path / "monitor.toml")):
        assert found_fields() == before
    assert sum(map(bool, before)) > 5


def test_a_model_has_its_own_default_for_slices():
    assert Model(job=Job(by="site")).template().settings["max_slices"] == 10_000
    assert Model.of(by="site", max_slices=500).template().settings["max_slices"] == 500


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[models.a]\ntreshold = 0.1", r"\[models.a\].*Did you mean 'threshold'"),
        ("label = 'y'", r"go under \[models.NAME\]"),
        ("[[models]]\nlabel = 'y'", r"headed \[models.NAME\]"),
        ("[models.a]\nthreshold = 'high'", "threshold: Expected `float"),
        ("[models.a]\nwindow = '7m'", "must divide a day"),
        ("[models.a]\nlateness = '1 month'", "lateness is '1 month'"),
        ("[models.a]\nalerts = ['auc below 0.7']", "'auc' is not a metric"),
        ("[models.a.join]\ntimeout = '1h'", "Set on_timeout"),
        ("[models.a.join]\non_timeout = 'unknown'", "needs the setting `timeout`"),
        ("[models.a.join]\ntimeout = 9\non_timeout = 'unknown'\nsource = 'a'", "needs `time`"),
        ("[models.a]\nstep = '1m'", "no setting 'step'"),
        ("[models.a]\nprediction = 'p'\nmax_bins = 9", "`max_bins` does not go with"),
        ("[models.a]\naccumulator = 'absent:Own'", "`accumulator` names the module 'absent'"),
        ("[models.a.join]\ntimeout = 9\nmax_pending = 9", "In join: .*no setting 'max_pending'"),
        ("[models.a.retention]\nhours = '1h'", "at least as long as windows"),
        ("[models.'a b']", "cannot name a model"),
        ("token = '${NO_SUCH_VARIABLE}'", "NO_SUCH_VARIABLE is not set"),
        ("port = ", "line 1|end of document"),
    ],
)
def test_a_fault_is_named_with_its_place(tmp_path, text, message):
    with pytest.raises(ConfigError, match=f"monitor.toml: .*({message})"):
        read(tmp_path, text)
