import itertools
import json
import sqlite3
import threading
from contextlib import closing

import numpy as np
import pytest
from sklearn import metrics

import streammetrics as sm
from streammetrics.core.errors import MergeError, StateError
from streammetrics.io.events import BodyError
from streammetrics.io.job import Job
from streammetrics.monitor import health, inbox, intake, notices, repeats
from streammetrics.monitor.errors import (
    ConflictError,
    DiskFull,
    ModelStopped,
    Overloaded,
    StoreError,
    Unavailable,
)
from tests.monitor.feeds import START, Clicks, model_health, monitor_of
from tests.servers import wait_until

CLICKS = Clicks.generate(400, seconds=600)


def post(monitor, clicks, **options):
    return monitor.submit(clicks.lines(), **options).result()


def test_with_no_settings_it_takes_obvious_fields_at_their_arrival(tmp_path):
    with monitor_of(tmp_path, time=None, by=None) as monitor:
        junk = monitor.submit(b'{"greeting": "hello"}').result()
        assert "No field is an obvious choice" in junk.errors[0]
        monitor.submit(b'[{"Clicked": true, "pCTR": 0.7}, {"Clicked": "no", "pCTR": 0.1}]').result()
        monitor.submit(b'{"pCTR": 0.2}').result()
        state = monitor.state(start=model_health(monitor)["closed_until"][:10])
        assert (state.count, state.skipped, state.roc_auc()) == (2, 1, 1.0)


def test_a_retry_counts_once_also_after_a_restart(tmp_path):
    with monitor_of(tmp_path) as monitor:
        twins = [monitor.submit(CLICKS.lines(), idempotency_key="a") for _ in range(2)]
        assert [each.result().duplicate for each in twins] == [False, True]
    with monitor_of(tmp_path) as monitor:
        again = post(monitor, CLICKS, idempotency_key="a")
        assert (again.duplicate, again.accepted) == (True, 400)
        with pytest.raises(ConflictError, match="other events"):
            post(monitor, CLICKS[:5], idempotency_key="a")
        with pytest.raises(BodyError):
            monitor.submit(b'[{"label": 1', idempotency_key="b").result()
        assert not post(monitor, CLICKS[:5], idempotency_key="b").duplicate
        assert monitor.state().count == 405


def test_bad_events_are_kept_with_reasons_and_the_rest_count(tmp_path):
    good = {"label": 0, "score": 0.25, "ts": START}
    faults = {
        "outside 0 to 1": {"score": 1.5},
        "not a number": {"score": "high"},
        "third label": {"label": 2},
        "'ts' is 'noon'": {"ts": "noon"},
        "a list of 2 values": {"campaign": [1, 2]},
    }
    spellings = [good | {"ts": ts} for ts in ("2025-01-01T00:00:01Z", "1 Jan 2025 00:00:02")]
    with monitor_of(tmp_path) as monitor:
        post(monitor, CLICKS)
    with monitor_of(tmp_path) as monitor:  # which remembers the two labels
        events = [*(good | fault for fault in faults.values()), good | {"label": -1}]
        body = "".join(json.dumps(event) + "\n" for event in [*events, good, *spellings])
        receipt = monitor.submit(body.encode() + CLICKS.lines()).result()
        assert (receipt.accepted, receipt.rejected) == (403, 6)
        letters = monitor.dead_letters()[::-1]
        assert [json.loads(letter["event"]) for letter in letters] == events
        assert all(reason in each["reason"] for reason, each in zip(faults, letters, strict=False))
        found = model_health(monitor)
        assert (found["received"], found["counted"], found["rejected"]) == (809, 803, 6)


def test_a_score_inside_a_list_is_reached_also_after_a_restart(tmp_path):
    body = json.dumps({"label": 1, "outputs": [{"data": [0.25, 0.75]}], "ts": START}).encode()
    for _ in range(2):
        with monitor_of(tmp_path, score="outputs.0.data.1") as monitor:
            assert monitor.submit(body).result().accepted == 1
            counted = model_health(monitor)["counted"]
    assert counted == 2


def test_requests_that_share_a_commit_get_their_own_answers(tmp_path):
    bodies = [CLICKS[:3].lines(), b"[", CLICKS[:2].lines() + b"x", CLICKS[:3].lines()]
    for spoiler in (b"", b'{"label": 1, "score": 7, "ts": 0}'):
        with monitor_of(tmp_path / str(len(spoiler))) as monitor:
            post(monitor, CLICKS[:1])
            gate = threading.Event()
            monitor.run_task(None, lambda _, gate=gate: gate.wait())
            first, cut, mixed, twin, last = [
                monitor.submit(body, idempotency_key=key)
                for body, key in zip([*bodies, spoiler], "abcad", strict=True)
            ]
            gate.set()
            receipts = [each.result() for each in (first, mixed, twin, last)]
            found = [(each.accepted, each.rejected, each.duplicate) for each in receipts]
            assert found == [(3, 0, False), (2, 1, False), (3, 0, True), (0, bool(spoiler), False)]
            assert isinstance(cut.exception(), BodyError) and monitor.state().count == 6


def test_dead_letters_are_bounded(tmp_path):
    body = b"".join(b'{"label": 1, "score": %d, "ts": 0}\nx\n' % (2 + n) for n in range(3000))
    with monitor_of(tmp_path) as monitor:
        assert monitor.submit(body + CLICKS.lines()).result().rejected == 6000
        assert len(monitor.dead_letters(limit=10**6)) == notices.MAX_DEAD_LETTERS
        assert monitor.state().count == 400


def test_a_full_disk_refuses_requests_pauses_sources_and_loses_nothing(tmp_path):
    clicks, path = Clicks.generate(30_000, seconds=600), tmp_path / "events.jsonl"
    path.write_bytes(clicks[:100].lines())
    with monitor_of(tmp_path / "state", source=str(path)) as monitor:
        wait_until(lambda: monitor.state().count == 100)
        limit = "pragma max_page_count = {}".format
        monitor._store.writer.execute(limit(1)).fetchall()  # no more than it has
        with path.open("ab") as file:
            file.write(clicks[100:15_000].lines())
        with pytest.raises(DiskFull):
            post(monitor, clicks[15_000:], idempotency_key="a")
        health = monitor.health()
        assert (health["ok"], health["disk_full"], monitor.state().count) == (False, True, 100)
        monitor._store.writer.execute(limit(10**9)).fetchall()
        wait_until(lambda: monitor.state().count == 15_000)
        assert not post(monitor, clicks[15_000:], idempotency_key="a").duplicate
        assert monitor.health()["ok"]
        assert model_health(monitor)["received"] == monitor.state(start=0).count == 30_000


def test_overload_pushes_back_while_queries_go_on(tmp_path, monkeypatch):
    monkeypatch.setattr(inbox, "MAX_POSTED", 200_000)
    with monitor_of(tmp_path) as monitor:
        busy, free, taken = threading.Event(), threading.Event(), []
        monitor.run_task(None, lambda _: (busy.set(), free.wait(30)))
        busy.wait(30)
        with pytest.raises(Overloaded):
            while len(taken) < 100:
                taken.append(monitor.submit(CLICKS.lines()))
        assert monitor.state().count == 0
        free.set()
        assert sum(each.result().accepted for each in taken) == monitor.state().count > 0


def test_a_second_monitor_and_another_layout_are_refused(tmp_path):
    with monitor_of(tmp_path), pytest.raises(StoreError, match="Another monitor is using"):
        monitor_of(tmp_path).__enter__()
    sqlite3.connect(tmp_path / "monitor.sqlite").execute(
        "pragma user_version = 99"
    ).connection.close()
    with pytest.raises(StoreError, match="layout version 99"):
        monitor_of(tmp_path).__enter__()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"score_type": "logit"}, "score_type"),
        ({"window": "5m"}, "window"),
        ({"negative_sampling_rate": 0.5}, "negative_sampling_rate"),
        ({"score": "other"}, "'other'"),
    ],
)
def test_a_changed_job_is_refused_with_the_way_forward(tmp_path, change, named):
    with monitor_of(tmp_path) as monitor:
        post(monitor, CLICKS)
    with monitor_of(tmp_path, **change) as monitor:
        assert monitor.health()["problems"] == [monitor.health()["stopped"]["default"]]
        with pytest.raises(ModelStopped, match=f"{named}.*another model name"):
            post(monitor, CLICKS)
    with monitor_of(tmp_path, score="Score", max_slices=50, lateness="5m") as monitor:
        assert post(monitor, CLICKS).accepted + 400 == monitor.state().count == 800


def test_a_mistyped_field_can_be_put_right_and_the_source_is_read_again(tmp_path):
    (path := tmp_path / "events.jsonl").write_bytes(CLICKS.lines())
    with monitor_of(tmp_path, source=str(path), score="scroe") as monitor:
        wait_until(lambda: model_health(monitor)["rejected"] == 400)
    with monitor_of(tmp_path, source=str(path), score="score") as monitor:
        wait_until(lambda: monitor.state().count == 400)


def test_a_join_reads_its_labels_again_once_their_field_is_put_right(tmp_path, caplog):
    (path := tmp_path / "clicks.jsonl").write_bytes(CLICKS.lines())
    join = {"timeout": "1m", "on_timeout": "negative", "source": str(path)}
    with monitor_of(tmp_path, join=join | {"label_time": "at"}) as monitor:
        post(monitor, CLICKS, feed="predictions")
        assert wait_until(lambda: "of recent labels were rejected" in caplog.text)
        assert not monitor.health()["ok"]
    assert "No field is called 'at'" in caplog.text and "label_time" in caplog.text
    with monitor_of(tmp_path, join=join) as monitor:
        wait_until(lambda: model_health(monitor)["join"]["accepted_labels"] == 400)


def test_a_feed_that_breaks_is_a_problem_however_long_it_was_sound(tmp_path):
    with monitor_of(tmp_path) as monitor:
        valid = CLICKS.lines() * 20
        for body, is_ok in ((valid, True), (b"x\n" * 1500, False)):
            monitor.submit(body).result()
            assert monitor.health()["ok"] == is_ok


def test_a_slice_field_that_no_event_has_is_a_problem(tmp_path):
    with monitor_of(tmp_path, by=["campaign", "devise"]) as monitor:
        post(monitor, CLICKS)
        assert ["'devise'" in problem for problem in monitor.health()["problems"]] == [True]
        monitor.submit(
            b'{"label": 1, "score": 1, "ts": 0, "devise": "%s"}' % (b"x" * 9000)
        ).result()
        assert monitor.health()["ok"]
        (name,) = (key[1] for key in monitor.state().slices() if key[0] is None)
        assert (len(name), name[:900]) == (intake.MAX_NAME, "x" * 900)


def test_the_limit_on_classes_holds_across_commits(tmp_path):
    def events(start):
        return json.dumps([{"label": n, "guess": 0} for n in range(start, start + 2050)]).encode()

    for start, rejected in ((0, 0), (2050, 4)):
        with monitor_of(tmp_path, prediction="guess", time=None, by=None) as monitor:
            assert monitor.submit(events(start)).result().rejected == rejected
            assert monitor.total().count == start + 2050 - rejected


def test_many_distinct_faults_are_found_together_and_keep_their_values(tmp_path, monkeypatch):
    tries, count = [], Job.count
    monkeypatch.setattr(Job, "count", lambda *given: tries.append(1) or count(*given))
    scores = np.random.default_rng(0).normal(size=2000)
    body = json.dumps([{"label": 1, "score": score, "ts": 0} for score in scores.tolist()])
    with monitor_of(tmp_path) as monitor:
        receipt = monitor.submit(body.encode()).result()
        assert receipt.accepted == ((scores >= 0) & (scores <= 1)).sum() and len(tries) == 2
        for letter in monitor.dead_letters():
            assert f"is {json.loads(letter['event'])['score']}, outside" in letter["reason"]


def test_an_absent_weight_is_rejected_along_with_a_negative_one(tmp_path):
    events = [{"label": 1, "score": 1, "ts": 0, "w": weight} for weight in (-1, None, 2)]
    with monitor_of(tmp_path, weight="w") as monitor:
        errors = monitor.submit(json.dumps(events).encode()).result().errors
    assert [error.partition(",")[0] for error in errors] == ["'w' is -1", "'w' is None"]


def test_a_fault_in_reporting_a_commit_counts_nothing_twice(tmp_path, monkeypatch):
    def failing(pipeline):
        if pipeline.metadata.counted and not failed:
            failed.append(True)
            raise RuntimeError
        return snapshot(pipeline)

    failed, snapshot = [], health.snapshot
    monkeypatch.setattr(health, "snapshot", failing)
    with monitor_of(tmp_path) as monitor:
        assert isinstance(monitor.submit(CLICKS.lines()).exception(), Unavailable)
        assert post(monitor, CLICKS).accepted == monitor.total().count == 400


def test_a_note_on_bins_names_the_setting_that_would_help(tmp_path):
    with monitor_of(tmp_path, max_bins=8, window_bins=4, slice_bins=2) as monitor:
        post(monitor, CLICKS)
        for query, name in (({}, "max"), ({"start": 0}, "window"), ({"slice": "c0001"}, "slice")):
            assert f"({name}_bins)" in " ".join(monitor.report(**query).notes)


def test_a_retuned_threshold_keeps_the_history(tmp_path):
    with monitor_of(tmp_path) as monitor:
        post(monitor, CLICKS[:200])
    with monitor_of(tmp_path, threshold=0.2) as monitor:
        post(monitor, CLICKS[200:])
        one = CLICKS[CLICKS.campaign == 1]
        for state, clicks in (
            (monitor.total(), CLICKS),
            (monitor.state(start=START).total(), CLICKS),
            (monitor.state(start=START)["c0001"], one),
            (monitor.state(slice="c0001"), one),
        ):
            expected = metrics.confusion_matrix(clicks.label, clicks.score >= 0.2)
            assert state.confusion_matrix().tolist() == expected.tolist()


def sent(clicks, size="1m", by="campaign", **settings):
    state = sm.Windowed(sm.Sliced(sm.BinaryMetrics(missing="skip", **settings), by=by), size)
    keys = [f"c{number:04}" for number in clicks.campaign]
    state.update_many(clicks.label, clicks.score, key=keys, time=clicks.time)
    return state.to_bytes()


def test_each_state_counts_once_whatever_is_retried_or_reordered(tmp_path):
    states = [sent(CLICKS[part::4], "30s") for part in range(4)]
    for order in ([2, 0, 2], [3, 0, 1, 2, 1]):
        with monitor_of(tmp_path) as monitor:
            for number in order:
                monitor.submit_state(None, "replica", number, states[number]).result()
            state, health = monitor.state(start=START + 60, end=START + 300), model_health(monitor)
    part = CLICKS.during(60, 300)
    assert state.count == len(part)
    assert state.total().roc_auc() == pytest.approx(metrics.roc_auc_score(part.label, part.score))
    assert [(each["name"], each["events"]) for each in health["senders"]] == [("replica", 400)]
    assert (health["counted"], health["repeated_states"]) == (400, 4)


def test_unlike_states_are_refused_by_name(tmp_path):
    with monitor_of(tmp_path) as monitor:
        for name, value in {"threshold": 0.1, "size": "5m", "by": "site", "max_bins": 64}.items():
            with pytest.raises(MergeError, match=f"differ in {name}"):
                monitor.submit_state(None, "replica", 0, sent(CLICKS, **{name: value})).result()
        with pytest.raises(StateError, match="holds a Rolling"):
            monitor.submit_state(None, "replica", 0, sm.Rolling(sm.BinaryMetrics(), 9).to_bytes())
        assert not monitor.submit_state(None, "replica", 0, sent(CLICKS)).result().duplicate
        assert monitor.state().count == 400


def test_sequences_are_those_of_a_set_in_bounded_space():
    seen, oracle = repeats.Sequences(), set()
    for number in np.random.default_rng(0).integers(300, size=1000).tolist():
        assert seen.add(number) == (number not in oracle)
        oracle.add(number)
    assert all(seen.add(number) for number in range(1000, 4000, 2))
    assert len(seen.edges) <= 2 * repeats.MAX_GAPS + 2
    with pytest.raises(ConflictError, match="too old"):
        seen.add(0)


def test_an_alert_fires_once_and_outlives_restarts_and_retuning(tmp_path):
    clicks = Clicks.generate(60_000, seconds=600, campaigns=2)
    broken = (clicks.campaign == 1) & (clicks.time >= (START + 180) * 1000)
    clicks.billionths[broken] = clicks.billionths[broken][::-1]
    settings = {"webhook": "http://127.0.0.1:9/unused", "lateness": 0}
    with monitor_of(tmp_path, alerts=["roc_auc below 0.58"], **settings) as monitor:
        post(monitor, clicks[:45_000])
        [alert] = monitor.alerts(firing=True)
        assert alert["slice"] == "c0001" and alert["since"] >= "2025-01-01T00:03"
    with monitor_of(tmp_path, alerts=["roc_auc below 0.57"], **settings) as monitor:
        post(monitor, clicks[45_000:])
        assert monitor.alerts() == [alert]
        assert [notice["message"] for notice in monitor.outbox()] == [alert["message"]]
        monitor.mark_sent(monitor.outbox())
    with monitor_of(tmp_path, alerts=[], **settings) as monitor:
        assert [each["status"] for each in monitor.outbox() + monitor.alerts()] == ["resolved"] * 2


def test_other_kinds_of_model_are_watched_too(tmp_path):
    events = [{"label": y, "guess": p, "ts": START, "campaign": "a"} for y, p in ("aa", "bc", "cc")]
    with monitor_of(tmp_path, prediction="guess") as monitor:
        for _ in range(9):
            monitor.submit(json.dumps(events).encode()).result()
        assert monitor.report(slice="a").figures["accuracy"] == pytest.approx(2 / 3)
        assert monitor.series()["points"][0]["count"] == 27


def test_bodies_parsed_on_several_threads_keep_their_own_answers(tmp_path, monkeypatch):
    monkeypatch.setattr(intake, "_BYTES_PER_THREAD", 1)
    monkeypatch.setenv("STREAMMETRICS_THREADS", "3")
    with monitor_of(tmp_path) as monitor:
        post(monitor, CLICKS[:1])
        busy, free = threading.Event(), threading.Event()
        monitor.run_task(None, lambda _: (busy.set(), free.wait(30)))
        busy.wait(30)
        answers = [monitor.submit(CLICKS[:n].lines() if n != 4 else b"[{") for n in range(1, 8)]
        free.set()
        assert "cut short" in str(answers.pop(3).exception())
        assert [each.result().accepted for each in answers] == [1, 2, 3, 5, 6, 7]
        assert monitor.total().count == 25


def test_rows_summed_ahead_count_once_when_only_some_are_compacted(tmp_path):
    ends = [0, 380, *range(381, 401)]  # the first row is too large to be merged with the next nine
    with monitor_of(tmp_path) as monitor:
        for start, end in itertools.pairwise(ends):
            post(monitor, CLICKS[start:end])
        expected = metrics.confusion_matrix(CLICKS.label, CLICKS.score >= 0.5).tolist()
        for state in (monitor.total(), monitor.total(start=0)):
            assert state.confusion_matrix().tolist() == expected


def test_long_slice_names_that_start_alike_stay_apart(tmp_path):
    names = ["é" * 1000 + "a", "é" * 1000 + "b", "é" * 1000 + "a", "é" * 1000, None]
    events = [{"label": 1, "score": 0.5, "ts": START, "campaign": name} for name in names]
    with monitor_of(tmp_path) as monitor:
        monitor.submit(json.dumps(events).encode()).result()
        slices = monitor.state().slices()
    assert sorted(each.count for each in slices.values()) == [1, 1, 1, 2]
    assert "é" * 1000 in slices
    assert max(len(str(name)) for name in slices) == intake.MAX_NAME


def test_confidences_are_a_problem_until_they_are_named(tmp_path):
    truth, scores = [0, 0, 0, 0, 0, 1, 1, 1, 0, 1], [2, 10, 20, 35, 60, 45, 70, 85, 5, 90]
    events = [
        {"truth": y, "predicted": p > 50, "score": max(p, 100 - p) / 100, "ts": START, "on": 1}
        for y, p in zip(truth, scores, strict=True)
    ]
    with monitor_of(tmp_path / "guessed", by=None, label="truth") as monitor:
        for event in events:
            monitor.submit(json.dumps(event).encode()).result()
        assert "look like confidences" in monitor.health()["problems"][0]
    settings = {"by": None, "label": "truth", "score_type": "confidence", "where": "on=true"}
    with monitor_of(tmp_path / "named", **settings) as monitor:
        others = [events[0] | {"on": False, "score": "junk"}, events[0] | {"score": 7}]
        receipt = monitor.submit(json.dumps([*others, *events]).encode()).result()
        assert (receipt.accepted, receipt.rejected, monitor.health()["ok"]) == (10, 1, True)
        assert model_health(monitor)["feeds"][0]["left_out"] == 1
        assert monitor.state().roc_auc() == pytest.approx(metrics.roc_auc_score(truth, scores))


@pytest.mark.parametrize(
    "odd",
    [
        b"",
        b'{"label": 1, "score": 0.5, "ts": 0} {"label": 1, "score": 0.5, "ts": 0}',
        b'{"label": 1,\n"score": 0.5,\n"ts": %d}' % START,
        b'[{"label": 1, "score": 0.5',
        b'[{"label": 1, "ts": %d}]' % START,
        b'{"label": 7, "score": 0.5, "ts": %d}' % START,
        b"[7]",
        b"[" * 4000,
    ],
    ids=range(8),
)
def test_short_requests_that_share_a_commit_are_answered_as_if_alone(tmp_path, odd):
    array = b"[%b]" % b",".join(CLICKS[2:5].lines().splitlines())
    bodies = [CLICKS[:2].lines(), odd, array, CLICKS[5:6].lines().strip()]
    posts = [repeats.Post(body, str(key)) for key, body in enumerate(bodies)]

    def answer(folder, groups):
        def take(pipeline):
            return [each for group in groups for each in pipeline.take_posts("events", group)]

        with monitor_of(tmp_path / folder) as monitor:
            post(monitor, CLICKS[6:])
            answers = [repr(monitor.run_task(None, take).result()) for _ in range(2)]
            return answers, monitor.total().confusion_matrix().tolist()

    assert answer("together", [posts]) == answer("alone", [[each] for each in posts])


def test_large_states_are_stored_compressed_and_read_back_whole(tmp_path, monkeypatch):
    def stored(folder):
        with monitor_of(tmp_path / folder) as monitor:
            post(monitor, CLICKS)
        with monitor_of(tmp_path / folder) as monitor:
            return monitor.state().to_bytes(), monitor.state(start=START + 60).to_bytes()

    def size(folder):
        with closing(sqlite3.connect(tmp_path / folder / "monitor.sqlite")) as db:
            return db.execute("select sum(length(slices)) from states").fetchone()[0]

    plain = stored("plain")
    monkeypatch.setattr("streammetrics.monitor.states._MIN_COMPRESSED", 0)
    assert stored("compressed") == plain
    assert size("compressed") < size("plain")
