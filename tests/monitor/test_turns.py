"""Work is cut into short turns, and still counts once."""

import numpy as np
import pytest
from sklearn import metrics

from streammetrics.io.sources import Piece
from streammetrics.monitor import pump, reads
from streammetrics.monitor.config import Config, Model
from streammetrics.monitor.delta import MAX_TURN_WINDOWS
from streammetrics.monitor.engine import Monitor
from streammetrics.monitor.pipeline import Pipeline
from tests.monitor.feeds import START, Clicks, model_health, monitor_of
from tests.servers import wait_until

SPARSE = Clicks.generate(1200, seconds=300 * 60, campaigns=2)
SHUFFLED = SPARSE[np.random.default_rng(0).permutation(len(SPARSE))]
BAD = b'{"ts": "soon", "score": 0.5, "label": 1}\n{"label": 1, "sco\n'


def shared_monitor(folder, **settings):
    busy = Model.of(name="busy", time="ts", alerts=[], **settings)
    return Monitor(Config(state=folder, models=(busy, Model())))


def assert_counted_once(monitor):
    wait_until(lambda: model_health(monitor)["feeds"][0]["caught_up"])
    health, total = model_health(monitor), monitor.total("busy", start=0)
    assert (health["counted"], health["rejected"], total.count) == (1200, 2, 1200)
    assert total.log_loss() == pytest.approx(metrics.log_loss(SPARSE.label, SPARSE.score))
    assert monitor.total("busy", START + 6000, START + 6060).count == 4


@pytest.mark.parametrize("clicks", [SPARSE, SHUFFLED], ids=["in order", "shuffled"])
def test_a_turn_stores_few_of_a_reads_windows(tmp_path, monkeypatch, clicks):
    (path := tmp_path / "events.jsonl").write_bytes(clicks.lines() + BAD)
    stored, place = [], Pipeline._placed
    monkeypatch.setattr(
        Pipeline, "_placed", lambda self, fresh: stored.append(len(fresh)) or place(self, fresh)
    )
    with shared_monitor(tmp_path, source=str(path)) as monitor:
        assert_counted_once(monitor)
        assert model_health(monitor)["late"] == 0
    assert 0 < max(stored) < 2 * MAX_TURN_WINDOWS


def test_a_read_that_was_cut_short_is_finished_from_the_store(tmp_path, monkeypatch):
    (path := tmp_path / "events.jsonl").write_bytes(SPARSE.lines() + BAD)

    def fail_halfway(pipeline, feed):
        assert pipeline.metadata.feeds[feed].parts_left > 3
        reads.drop_part(pipeline, feed)

    with monkeypatch.context() as patch:
        patch.setattr(pump, "drop_part", fail_halfway)
        with shared_monitor(tmp_path, source=str(path)) as monitor:
            wait_until(lambda: "Counting failed" in str(monitor.health()["problems"]))
            assert 0 < model_health(monitor)["counted"] < 1200
    with shared_monitor(tmp_path, source=str(path)) as monitor:
        assert_counted_once(monitor)


def test_parts_keep_each_events_partition_and_timestamp(tmp_path):
    lines = SPARSE.lines().splitlines()
    times = SPARSE.time.tolist()
    pieces = [Piece(str(n), lines[n::3], None, timestamps=times[n::3]) for n in range(3)]
    [read] = pump._join_pieces(pieces)

    def split(pipeline):
        parsed = pipeline.intakes["events"].parse(read.events, read.timestamps)
        return reads.split_read(pipeline, "events", read, parsed)

    with monitor_of(tmp_path, time=None) as monitor:
        parts = monitor.run_task(None, split).result()
    found = [
        (part.timestamps[place], part.partitions[np.searchsorted(part.cuts, place, "right")], event)
        for part in parts
        for place, event in enumerate(part.events)
    ]
    assert len(parts) > 5
    assert [(time, owner, event.strip()) for time, owner, event in sorted(found)] == [
        (times[n], str(n % 3), lines[n]) for n in range(1200)
    ]


def test_a_range_never_loses_events_that_it_has_shown(tmp_path):
    clicks, counts = Clicks.generate(3600, seconds=3600), []
    for turn in range(4):
        with monitor_of(tmp_path) as monitor:
            for client in (0, 2, 1):
                monitor.submit(clicks[1200 * client + 100 * turn :][:100].lines()).result()
                points = monitor.series(start=START, end=START + 3600)["points"]
                counts.append(monitor.total(start=0).count)
                assert sum(point["count"] for point in points) == counts[-1]
    assert counts == [*range(100, 1300, 100)]


def test_the_webhook_hears_that_a_deleted_models_alerts_are_over(tmp_path):
    settings = {"alerts": ["roc_auc below 0.99 overall"], "webhook": "http://127.0.0.1:1/unused"}
    with monitor_of(tmp_path, **settings) as monitor:
        monitor.submit(Clicks.generate(5000, seconds=600).lines()).result()
        monitor.delete_model("default")
        told = [(each["model"], each["figure"], each["status"]) for each in monitor.outbox()]
        assert told == [("default", "roc_auc", "firing"), ("default", "roc_auc", "resolved")]
        assert "its model was deleted" in monitor.outbox()[-1]["message"]
