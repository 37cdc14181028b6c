"""Each kind of source, through the whole monitor, against scikit-learn."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from sklearn.metrics import confusion_matrix, roc_auc_score

from streammetrics.monitor import inbox, pump, runner
from streammetrics.monitor.config import Config, Model
from streammetrics.monitor.engine import Monitor
from streammetrics.monitor.intake import Intake
from streammetrics.monitor.pipeline import Pipeline
from tests.servers import wait_until

START = 1_700_000_000


class Files:
    """A folder of logs, with a broker's manners."""

    def __init__(self, folder):
        self._folder = folder

    def new_topic(self):
        path = self._folder / f"log{len(list(self._folder.iterdir()))}.jsonl"
        path.touch()
        return path

    def url(self, path):
        return str(path)

    def send(self, path, events):
        with path.open("ab") as file:
            file.writelines(event + b"\n" for event in events)


@pytest.fixture
def file(tmp_path_factory):
    return Files(tmp_path_factory.mktemp("logs"))


@pytest.fixture(params=["file", "kafka", "redis"])
def carrier(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["kafka", "redis"])
def broker(request):
    return request.getfixturevalue(request.param)


def generated(count):
    chance = np.random.default_rng(count)
    scores = chance.random(count)
    return (chance.random(count) < scores).astype(int).tolist(), scores.tolist()


def encoded(events):
    return [json.dumps(event).encode() for event in events]


def scored(labels, scores):
    return encoded({"label": y, "score": p} for y, p in zip(labels, scores, strict=True))


def monitor_of(folder, source, **settings):
    return Monitor(Config(state=folder, models=(Model.of(source=source, **settings),)))


def health(monitor):
    return monitor.health()["models"][0]


def settled(monitor, received):
    """The model's health, once this many events are stored and no feed has more."""

    def found():
        model = health(monitor)
        is_over = all(feed["caught_up"] for feed in model["feeds"])
        return is_over and model["received"] >= received and model

    return wait_until(found)


def assert_agrees(state, labels, scores):
    predicted = [int(score >= 0.5) for score in scores]
    assert state.confusion_matrix().tolist() == confusion_matrix(labels, predicted).tolist()
    assert state.roc_auc() == pytest.approx(roc_auc_score(labels, scores), abs=1e-12)


def test_five_messages_count_once_through_a_restart(carrier, tmp_path):
    topic, (labels, scores) = carrier.new_topic(), generated(5)
    carrier.send(topic, scored(labels, scores))
    url = carrier.url(topic)
    respelt = url.replace("127.0.0.1", "localhost") if "://" in url else os.path.relpath(url)
    for source in (url, respelt):
        with monitor_of(tmp_path, source) as monitor:
            assert settled(monitor, 5)["counted"] == 5
    # Sent again, they are new messages: it is the position that counts once, not the content.
    carrier.send(topic, scored(labels, scores))
    with monitor_of(tmp_path, carrier.url(topic)) as monitor:
        settled(monitor, 10)
        assert_agrees(monitor.total(), labels * 2, scores * 2)


def test_a_run_on_another_source_does_not_lose_the_place_in_this_one(carrier, tmp_path):
    one, other = carrier.new_topic(), carrier.new_topic()
    carrier.send(one, scored(*generated(5)))
    carrier.send(other, scored(*generated(3)))
    for topic, received in ((one, 5), (other, 8), (one, 8)):
        with monitor_of(tmp_path, carrier.url(topic)) as monitor:
            settled(monitor, received)
    with monitor_of(tmp_path, None) as monitor:
        assert monitor.total().count == 8


def test_with_no_time_field_a_backlog_goes_by_the_brokers_stamps(broker, tmp_path):
    topic = broker.new_topic()
    events = [b"oops", *scored(*generated(11))]
    broker.send(topic, events, stamps=[1000 * (START + 30 * n) for n in range(12)])
    with monitor_of(tmp_path, broker.url(topic)) as monitor:
        settled(monitor, 12)
        points = monitor.series()["points"]
    assert [point["count"] for point in points] == [1, 2, 2, 2, 2, 2]
    assert points[0]["start"] == "2023-11-14T22:13:00+00:00"


def test_predictions_and_labels_come_apart_with_a_restart_between(carrier, tmp_path):
    predictions, outcomes = carrier.new_topic(), carrier.new_topic()
    labels, scores = generated(200)
    join = {"timeout": "11m", "on_timeout": "unknown", "id": "id", "source": carrier.url(outcomes)}
    settings = {"score": "model.pctr", "time": "at", "by": "site", "idle": 0.1, "join": join}
    carrier.send(
        predictions,
        encoded(
            {"id": i, "at": START + i, "site": "ab"[i % 2], "model": {"pctr": score}}
            for i, score in enumerate(scores)
        ),
    )
    with monitor_of(tmp_path, carrier.url(predictions), **settings) as monitor:
        assert settled(monitor, 200)["counted"] == 0
    spellings = [int, bool, str]
    carrier.send(
        outcomes,
        encoded(
            {"id": str(i), "at": START + i + 600, "label": spellings[i % 3](label)}
            for i, label in enumerate(labels)
        ),
    )
    # A prediction is counted once the labels of every partition have passed its timeout.
    later = encoded({"id": f"later {i}", "at": START + 1000, "label": 0} for i in range(100))
    carrier.send(outcomes, later)
    with monitor_of(tmp_path, carrier.url(predictions), **settings) as monitor:
        wait_until(lambda: health(monitor)["counted"] == 200)
        assert_agrees(monitor.total(), labels, scores)
        assert_agrees(monitor.total(slice="b"), labels[1::2], scores[1::2])
        assert monitor.total(start=START - 20, end=START + 40).count == 40


def test_malformed_events_are_kept_and_stop_nothing(carrier, tmp_path):
    topic, (labels, scores) = carrier.new_topic(), generated(20)
    bad = [b'{"label": 1, "sco', b'{"label": 1, "score": 1.5}', b'{"label": 1, "score": [0, 1]}']
    good = scored(labels, scores)
    carrier.send(topic, good[:10] + bad + good[10:])
    with monitor_of(tmp_path, carrier.url(topic)) as monitor:
        assert settled(monitor, 23)["rejected"] == 3
        assert sorted(letter["event"].encode() for letter in monitor.dead_letters()) == sorted(bad)
        assert_agrees(monitor.total(), labels, scores)


def test_each_partition_keeps_its_own_clock_and_dead_letters(kafka, tmp_path):
    topic = kafka.new_topic(3)
    for number in range(3):
        good = {"label": 1, "score": 0.5, "at": START + 10 * number}
        events = [b"oops %d" % number, *encoded([good | {"score": 2 + number}, good] * 2)]
        kafka.send(topic, events, partition=number)
    with monitor_of(tmp_path, kafka.url(topic), time="at") as monitor:
        (feed,) = settled(monitor, 15)["feeds"]
        letters = monitor.dead_letters()
    clocks = [partition["event_time"][11:19] for partition in feed["partitions"]]
    assert clocks == ["22:13:20", "22:13:30", "22:13:40"]
    assert len(letters) == 9
    for letter in letters:
        number = int(letter["partition"])
        assert letter["event"] == f"oops {number}" or f'"score": {2 + number}' in letter["event"]


def test_an_outage_shows_in_the_health_and_loses_nothing(broker, tmp_path, caplog):
    topic, (labels, scores) = broker.new_topic(), generated(40)
    events = scored(labels, scores)
    broker.send(topic, events[:20])
    with monitor_of(tmp_path, broker.url(topic)) as monitor:
        settled(monitor, 20)
        with broker.outage():
            (problem,) = wait_until(lambda: monitor.health()["problems"])
            assert broker.url(topic) in problem
            assert monitor.total().count == 20
        broker.send(topic, events[20:])
        settled(monitor, 40)
        assert monitor.health()["ok"] and f"{broker.url(topic)}: Cannot" in caplog.text
        assert_agrees(monitor.total(), labels, scores)


def test_events_lost_to_retention_are_accounted_for_once(broker, tmp_path):
    topic, events = broker.new_topic(), scored(*generated(8))
    broker.send(topic, events)
    with monitor_of(tmp_path, broker.url(topic)) as monitor:
        settled(monitor, 8)
    sent = 8 + broker.overflow(topic, events[0])
    for _ in range(2):
        with monitor_of(tmp_path, broker.url(topic)) as monitor:
            model = settled(monitor, 9)
        assert 0 < model["feeds"][0]["lost"] == sent - model["counted"]


def test_a_log_rotated_while_the_monitor_is_down(file, tmp_path):
    path, (labels, scores) = file.new_topic(), generated(30)
    events = scored(labels, scores)
    file.send(path, events[:10])
    with monitor_of(tmp_path, str(path)) as monitor:
        settled(monitor, 10)
    file.send(path, events[10:20])
    path.rename(f"{path}.1")
    file.send(path, events[20:])
    with monitor_of(tmp_path, str(path)) as monitor:
        settled(monitor, 30)
        assert_agrees(monitor.total(), labels, scores)


def test_a_kill_before_the_first_events_are_stored_and_then_rotations(file, tmp_path):
    path, (labels, scores) = file.new_topic(), generated(30)
    events = scored(labels, scores)
    file.send(path, events[:10])
    program = (
        "import os, pathlib, sys\n"
        "from streammetrics.monitor.config import Config, Model\n"
        "from streammetrics.monitor.engine import Monitor\n"
        "config = Config(state=pathlib.Path(sys.argv[1]), models=(Model.of(source=sys.argv[2]),))\n"
        "with Monitor(config):\n"
        "    os._exit(0)\n"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path, path], check=True)
    for age, start in ((2, 10), (1, 20)):
        path.rename(f"{path}.{age}")
        file.send(path, events[start : start + 10])
    with monitor_of(tmp_path, str(path)) as monitor:
        assert settled(monitor, 30)["feeds"][0]["gaps"] == 0
        assert_agrees(monitor.total(), labels, scores)


def test_a_gap_is_counted_once_and_outlasts_restarts(file, tmp_path):
    path, events = file.new_topic(), scored(*generated(20))
    file.send(path, events[:10])
    with monitor_of(tmp_path, str(path)) as monitor:
        settled(monitor, 10)
    path.unlink()
    file.send(path, events[10:])
    for _ in range(2):
        with monitor_of(tmp_path, str(path)) as monitor:
            [feed] = settled(monitor, 20)["feeds"]
        assert feed["gaps"] == 1
        assert "no rotated copy" in feed["last_gap"]


def test_standard_input_is_stored_to_its_last_line(tmp_path):
    labels, scores = generated(5000)
    program = (
        "import pathlib, sys, time\n"
        "from streammetrics.monitor.config import Config, Model\n"
        "from streammetrics.monitor.engine import Monitor\n"
        "config = Config(state=pathlib.Path(sys.argv[1]), models=(Model.of(source='-'),))\n"
        "with Monitor(config) as monitor:\n"
        "    while not monitor.health()['models'][0]['feeds'][0]['ended']:\n"
        "        time.sleep(0.01)\n"
    )
    piped = b"\n".join(scored(labels, scores))
    subprocess.run([sys.executable, "-c", program, tmp_path], input=piped, check=True, timeout=120)
    with monitor_of(tmp_path, None) as monitor:
        assert_agrees(monitor.total(), labels, scores)


def positives(*scores):
    return [b'{"label": 1, "score": %g}' % score for score in scores]


@pytest.mark.parametrize("step", ["_note", "finish"])
def test_a_fault_in_counting_stays_with_its_model(tmp_path, file, monkeypatch, step):
    def failing(pipeline, *given):
        result = valid(pipeline, *given)
        if pipeline.model.name == "bad" and pipeline.metadata.feeds["events"].received in fatal:
            raise ZeroDivisionError
        return result

    def counts():
        return [model["counted"] for model in monitor.health()["models"]]

    fatal, valid = {2, 3}, getattr(Pipeline, step)
    monkeypatch.setattr(Pipeline, step, failing)
    monkeypatch.setattr(runner, "RETRY_SECONDS", 0)
    monkeypatch.setattr(inbox, "LINGER", 0.01)
    monkeypatch.setattr(inbox, "TICK", 0.02)
    bad, good = file.new_topic(), file.new_topic()
    for log in (bad, good):
        file.send(log, positives(0.1, 0.2))
    models = Model.of(name="bad", source=str(bad)), Model.of(name="good", source=str(good))
    with Monitor(Config(state=tmp_path, models=models)) as monitor:
        wait_until(lambda: counts() == [0, 2] and "Counting" in str(monitor.health()["problems"]))
        for log in (bad, good):
            file.send(log, positives(0.9))
        assert monitor.submit(*positives(0.8), "good").result().accepted == 1
        wait_until(lambda: counts() == [0, 4])
        health = monitor.health()
        [problem] = health["problems"]
        assert health["writable"] and "for bad" in problem and "ZeroDivisionError" in problem
        fatal.clear()
        wait_until(lambda: counts() == [3, 4] and monitor.health()["ok"])
        assert monitor.total("bad").confusion_matrix()[1].tolist() == [2, 1]


def test_events_whose_parsing_failed_are_read_again(tmp_path, file, monkeypatch):
    def failing(*given):
        if not failed:
            failed.append(True)
            file.send(log, positives(0.9))
            raise MemoryError
        return parse(*given)

    failed, parse, log = [], Intake.parse, file.new_topic()
    monkeypatch.setattr(Intake, "parse", failing)
    monkeypatch.setattr(pump, "REOPEN", 0)
    file.send(log, positives(0.1, 0.2))
    with Monitor(Config(state=tmp_path, models=(Model.of(source=str(log)),))) as monitor:
        wait_until(lambda: monitor.total().count)
        assert monitor.total().confusion_matrix()[1].tolist() == [2, 1]
