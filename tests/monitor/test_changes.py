"""Changing a running monitor: reloads, deleted models, slice fields, tokens and backups."""

import asyncio
import json
import re
import sqlite3
import threading
import time
from contextlib import closing
from pathlib import Path

import httpx
import numpy as np
import pytest
from msgspec.structs import replace
from sklearn import metrics

from streammetrics.core.errors import StreamMetricsError
from streammetrics.monitor import runner
from streammetrics.monitor.api.app import create_app
from streammetrics.monitor.api.guards import check_exposure
from streammetrics.monitor.config import Config, ConfigError, Model
from streammetrics.monitor.engine import Monitor
from streammetrics.monitor.errors import ModelStopped, Unavailable, UnknownNameError
from streammetrics.monitor.pipeline import Pipeline
from streammetrics.monitor.slice_fields import NOT_RECORDED
from tests.monitor.feeds import START, Clicks, model_health, monitor_of
from tests.servers import wait_until

CLICKS = Clicks.generate(600, seconds=1800)
TOKEN, READ_TOKEN = "w" * 16, "r" * 16


def models(**settings):
    return tuple(Model.of(name=name, time="ts", **own) for name, own in settings.items())


def reload(monitor, **settings):
    monitor.reload(replace(monitor.config, models=models(**settings)))


def post(monitor, clicks, model=None, **options):
    return monitor.submit(clicks.lines(), model, **options).result()


def test_models_come_go_and_change_while_events_are_each_counted_once(tmp_path):
    (path := tmp_path / "events.jsonl").touch()
    parts = [CLICKS[start : start + 10] for start in range(0, 600, 10)]
    with Monitor(Config(state=tmp_path, models=models(a={"source": str(path)}))) as monitor:

        def send():
            for posted, written in zip(parts[::2], parts[1::2], strict=True):
                post(monitor, posted, "a")
                with path.open("ab") as file:
                    file.write(written.lines())

        (sender := threading.Thread(target=send)).start()
        for turn in range(6):
            settings = {"source": str(path), "lateness": f"{turn + 1}m"}
            reload(monitor, a=settings, **{f"b{turn}": {}})
            assert post(monitor, CLICKS[:5], f"b{turn}").accepted == 5
        sender.join()
        wait_until(lambda: monitor.total("a").count >= 600)
        assert monitor.total("a").roc_auc() == pytest.approx(
            metrics.roc_auc_score(CLICKS.label, CLICKS.score)
        )
        assert [each["received"] for each in monitor.health()["models"]] == [600, 5]
        with pytest.raises(UnknownNameError):
            post(monitor, CLICKS, "b0")


def test_a_refused_configuration_changes_nothing(tmp_path):
    with Monitor(config := Config(state=tmp_path, models=models(a={}))) as monitor:
        with pytest.raises(StreamMetricsError, match="no ftp"):
            reload(monitor, a={"threshold": 0.1}, b={"source": "ftp://nowhere"})
        with pytest.raises(ConfigError, match="`port` cannot change"):
            monitor.reload(replace(config, port=1, models=models(b={})))
        assert monitor.config is config and monitor.total().threshold == 0.5


def test_a_change_that_cannot_be_honoured_stops_one_model_until_it_is_undone_or_deleted(tmp_path):
    changed = {"a": {"negative_sampling_rate": 0.1}, "b": {}}
    with Monitor(Config(state=tmp_path, models=models(a={}, b={}))) as monitor:
        post(monitor, CLICKS, "a")
        reload(monitor, **changed)
        with pytest.raises(ModelStopped, match=r"negative_sampling_rate.*DELETE /api/models/a"):
            post(monitor, CLICKS, "a")
        assert post(monitor, CLICKS, "b").accepted == 600 and not monitor.health()["ok"]
        reload(monitor, a={}, b={})
        assert monitor.total("a").count == 600 and not monitor.health()["stopped"]
    with Monitor(Config(state=tmp_path, models=models(**changed))) as monitor:
        assert [*monitor.health()["stopped"]] == ["a"] and monitor.total("b").count == 600
        assert monitor.delete_model("a") == 600
        assert post(monitor, CLICKS[:7], "a").accepted == monitor.total("a").count == 7


@pytest.mark.parametrize("step", ["take_posts", "finish"])
def test_a_recurring_fault_refuses_one_models_posts_and_no_others(tmp_path, monkeypatch, step):
    def failing(pipeline, *given):
        result = valid(pipeline, *given)
        return 1 / 0 if pipeline.model.name == "a" else result

    valid = getattr(Pipeline, step)
    monkeypatch.setattr(runner, "RETRY_SECONDS", 0.01)
    with Monitor(Config(state=tmp_path, models=models(a={}, b={}))) as monitor:
        with monkeypatch.context() as patch:
            patch.setattr(Pipeline, step, failing)
            for _ in range(3):
                bad, good = (monitor.submit(CLICKS.lines(), name) for name in "ab")
                assert isinstance(bad.exception(), Unavailable) and good.result().accepted == 600
            health = monitor.health()
            assert health["writable"] and "for a with ZeroDivision" in str(health["problems"])
        assert post(monitor, CLICKS, "a").accepted == monitor.total("a").count == 600
        assert "ZeroDivision" not in str(monitor.health()["problems"])


def test_a_request_does_not_wait_for_the_backlogs_of_other_models(tmp_path):
    def work(pipeline):
        done.append(time.sleep(0.05))

    done = []
    with Monitor(Config(state=tmp_path, models=models(a={}, b={}, c={}))) as monitor:
        backlog = [monitor.run_task(name, work) for name in "ab" * 12]
        wait_until(lambda: done)
        assert monitor.run_task("c", lambda _: len(done)).result() <= 8
        assert [each.result() for each in backlog] == [None] * 24 == done


@pytest.mark.parametrize(("keep_positions", "count"), [(False, 600), (True, 200)])
def test_a_deleted_model_reads_its_source_again_unless_told(tmp_path, keep_positions, count):
    (path := tmp_path / "events.jsonl").write_bytes(CLICKS[:400].lines())
    with monitor_of(tmp_path, source=str(path)) as monitor:
        wait_until(lambda: monitor.total().count == 400)
        assert monitor.delete_model("default", keep_positions) == 400
        with path.open("ab") as file:
            file.write(CLICKS[400:].lines())
        wait_until(lambda: monitor.total(start=START + 1740).count)
        assert monitor.total().count == model_health(monitor)["received"] == count


def test_deleting_a_model_that_has_left_frees_its_space(tmp_path):
    join = {"timeout": "1h", "on_timeout": "negative"}
    with Monitor(Config(state=tmp_path, models=models(a={"join": join}, b={}))) as monitor:
        post(monitor, Clicks.generate(90_000), "a", feed="predictions", idempotency_key="k")
        post(monitor, CLICKS, "b")
    with Monitor(Config(state=tmp_path, models=models(b={}))) as monitor:
        before = monitor.health()["store_bytes"]
        monitor.delete_model("a")
        wait_until(lambda: monitor.health()["store_bytes"] < before / 4)
        assert monitor.total().count == 600
        with pytest.raises(UnknownNameError):
            monitor.delete_model("a")


def test_a_wrong_negative_label_has_a_remedy_that_works(tmp_path):
    body = json.dumps([{"label": y, "score": 0.5, "ts": START} for y in ("Spam", "ham", "spam")])
    with Monitor(Config(state=tmp_path, models=models(a={"pos_label": "spam"}))) as monitor:
        [error] = monitor.submit(body.encode()).result().errors
        assert re.search("'ham'.*negative_label.*DELETE /api/models/a", error)
        reload(monitor, a={"pos_label": "spam", "negative_label": "ham"})
        assert "was 'Spam' and is now 'ham'" in monitor.health()["stopped"]["a"]
        monitor.delete_model("a")
        [error] = monitor.submit(body.encode()).result().errors
        assert "is 'Spam'" in error
        assert monitor.total().confusion_matrix().sum(axis=1).tolist() == [1, 1]
    for settings in ({}, {"pos_label": "ham"}, {"prediction": "guess"}):
        with pytest.raises(ConfigError, match="negative_label"):
            Model.of(negative_label="ham", **settings)


@pytest.mark.parametrize("has_join", [False, True])
def test_slice_fields_come_and_go_and_the_history_stays(tmp_path, has_join):
    def lines(clicks):
        return clicks.lines().replace(b'"score"', b'"device":"phone","score"')

    def check(expected):
        for start in (None, 0):
            state = monitor.state(start=start)
            assert {key: state[key].count for key in state} == expected
            assert state.total().roc_auc() == pytest.approx(auc)

    auc = metrics.roc_auc_score(CLICKS.label, CLICKS.score)
    join = {"join": {"timeout": "20m", "on_timeout": "unknown"}} if has_join else {}
    with Monitor(Config(state=tmp_path, models=models(a=join))) as monitor:
        for part, by in enumerate([None, "campaign", ["device", "campaign"]]):
            reload(monitor, a=join | {"by": by})
            body = lines(CLICKS[200 * part :][:200])
            monitor.submit(body, feed="predictions" if has_join else None).result()
        if has_join:
            later = Clicks.generate(3000, 3000, 1800, first_id=10**6)
            monitor.submit(CLICKS.lines() + later.lines(), feed="labels").result()
            wait_until(lambda: monitor.total().count == 600, 15)
        expected = {(NOT_RECORDED, NOT_RECORDED): 200}
        for device, clicks in ((NOT_RECORDED, CLICKS[200:400]), ("phone", CLICKS[400:])):
            counts = enumerate(np.bincount(clicks.campaign))
            expected |= {(device, f"c{n:04}"): count for n, count in counts}
        check(expected)
        for key, count in expected.items():
            assert monitor.total(start=0, slice=key).count == count
        for start, fields in ((None, 2), (0, 2), (START + 900, 1), (START + 1260, 0)):
            assert sum(NOT_RECORDED in note for note in monitor.report(start=start).notes) == fields
        reload(monitor, a=join | {"by": "device"})
        check({NOT_RECORDED: 400, "phone": 200})
        reload(monitor, a=join)
        assert monitor.state(start=0).roc_auc() == pytest.approx(auc)


def test_a_slices_alert_is_withdrawn_when_the_fields_change(tmp_path):
    clicks, rules = Clicks.generate(20_000, 300, campaigns=2), {"alerts": ["roc_auc below 0.95"]}
    with Monitor(Config(state=tmp_path, models=models(a=rules | {"by": "campaign"}))) as monitor:
        post(monitor, clicks)
        assert any(alert["slice"] for alert in monitor.alerts(firing=True))
        reload(monitor, a=rules)
        assert not any(alert["slice"] for alert in monitor.alerts(firing=True))


@pytest.mark.parametrize(
    ("before", "after", "name"),
    [("campaign", "campaign,id", "campaign=c0001"), ("campaign,id", "campaign", "c0001")],
)
def test_a_fault_that_outlasts_a_change_of_fields_fires_again(tmp_path, before, after, name):
    def firing():
        return [alert["slice"] for alert in monitor.alerts(firing=True)]

    clicks, rules = Clicks.generate(60_000, 900, campaigns=20), {"alerts": ["roc_auc falls 0.15"]}
    clicks.campaign, clicks.id = clicks.campaign % 5, 0 * clicks.id
    clicks.billionths[(clicks.campaign == 1) & (clicks.time >= (START + 480) * 1000)] = 2 * 10**8
    before, after = (rules | {"by": fields.split(",")} for fields in (before, after))
    with Monitor(Config(state=tmp_path, models=models(a=before))) as monitor:
        post(monitor, clicks.during(0, 700))
        wait_until(firing)
        reload(monitor, a=after)
        assert "as the slice fields changed" in monitor.alerts()[0]["resolution"]
        post(monitor, clicks.during(700, 900))
        assert wait_until(firing) == [name]


def test_the_read_only_token_reads_every_route_and_changes_nothing(tmp_path):
    async def ask(method, path, token):
        transport, headers = httpx.ASGITransport(app), {"Authorization": f"Bearer {token}"}
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            return (await client.request(method, path, headers=headers)).status_code

    with Monitor(Config(state=tmp_path, token=TOKEN, read_token=READ_TOKEN)) as monitor:
        post(monitor, CLICKS)
        app, writes = create_app(monitor), []
        monitor.run_task = monitor.delete_model = lambda *given: writes.append(given)
        paths = app.app.openapi()["paths"]
        assert {"/api/events", "/api/models/{name}", "/metrics"} <= paths.keys()
        for template in {*paths, "/", "/docs", "/openapi.json"} - {"/healthz", "/readyz"}:
            path = re.sub("{.*?}", "1", template.replace("{name}", "default"))
            for method in ("POST", "PUT", "PATCH", "DELETE"):
                assert asyncio.run(ask(method, path, READ_TOKEN)) == 403
            statuses = [asyncio.run(ask("GET", path, token)) for token in (READ_TOKEN, TOKEN, "x")]
            assert statuses[0] == statuses[1] not in (401, 403) and statuses[2] == 401
        assert not writes
        monitor.reload(replace(monitor.config, read_token=None))
        assert asyncio.run(ask("GET", "/metrics", READ_TOKEN)) == 401
    for token in (None, READ_TOKEN):
        with pytest.raises(StreamMetricsError, match="needs another token"):
            check_exposure("127.0.0.1", token, READ_TOKEN)


def test_the_documented_backup_under_load_restores_to_every_event_once(tmp_path):
    manual = (Path(__file__).parents[2] / "docs/deployment.md").read_text()
    [statement] = re.findall(r'monitor\.sqlite "(VACUUM INTO) \'.*\'"', manual)
    (path := tmp_path / "events.jsonl").write_bytes(CLICKS[:100].lines())
    (restored := tmp_path / "restored").mkdir()
    is_done, posts = threading.Event(), []
    with monitor_of(tmp_path / "state", source=str(path)) as monitor:

        def load():
            while not is_done.is_set() and len(posts) < 100:
                key = str(len(posts))
                posts.append(post(monitor, CLICKS[500 + len(posts) :][:1], idempotency_key=key))

        wait_until(lambda: monitor.total().count == 100)
        (loader := threading.Thread(target=load)).start()
        wait_until(lambda: posts)
        with closing(sqlite3.connect(tmp_path / "state/monitor.sqlite")) as db:
            db.execute(f"{statement} ?", (str(restored / "monitor.sqlite"),))
        is_done.set()
        loader.join()
    with path.open("ab") as file:
        file.write(CLICKS[100:500].lines())
    with monitor_of(restored, source=str(path)) as monitor:
        again = [post(monitor, CLICKS[500 + n :][:1], idempotency_key=str(n)) for n in range(100)]
        assert again[0].duplicate
        wait_until(lambda: monitor.total().count >= 600)
        expected = metrics.confusion_matrix(CLICKS.label, CLICKS.score >= 0.5)
        assert monitor.total().confusion_matrix().tolist() == expected.tolist()
