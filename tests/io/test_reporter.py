"""The reporter against a real monitor, which is reached through a relay that can misbehave."""

import asyncio
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import streammetrics as sm
from streammetrics.io.generated import click_feed
from streammetrics.io.sending import link
from streammetrics.monitor import health
from streammetrics.monitor.api.bodies import MAX_BODY
from streammetrics.monitor.config import Config
from streammetrics.monitor.engine import Monitor
from tests.same import assert_same
from tests.servers import wait_until
from tests.serving import ROOT, serving

TOKEN = "a-token-for-these-tests-only-0123"
PLAIN = ["threads", "outage", "bad", "forks", "unlike", "idle", "backlog", "spread", "numpy"]
PLAIN += ["unhandled", "locked", "handled"]
CONFIG = "".join(f"[models.{name}]\n" for name in PLAIN) + (
    '[models.sliced]\nby = ["site"]\n'
    '[models.large]\nby = ["site"]\n'
    '[models.pairs]\nby = ["site", "slot"]\n'
    '[models.manual]\nby = ["campaign"]\nthreshold = 0.05\n'
    "[models.unlabelled]\nunlabelled = true\n"
    '[models.logged]\nscore = "score"\nprediction = "flagged"\n'
    '[models.classes]\nscore = ["a", "b"]\n'
)
CLICK, PCTR = click_feed(40_000, rate=0.1)


@pytest.fixture(scope="module")
def monitor(tmp_path_factory):
    folder = tmp_path_factory.mktemp("monitor")
    (folder / "monitor.toml").write_text(CONFIG)
    with serving(folder, "--config", "monitor.toml", token=TOKEN) as server:
        yield server


@contextmanager
def relaying(monitor, mode):
    """`mode` is "pass", "lose the answer", or a status to answer with in the monitor's stead."""
    relay = SimpleNamespace(mode=mode, paths=set())

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body, mode = self.rfile.read(int(self.headers["Content-Length"])), relay.mode
            answer = None if isinstance(mode, int) else monitor.client.post(self.path, content=body)
            relay.paths.add(self.path.partition("?")[0])
            if mode != "lose the answer":
                self.send_response(answer.status_code if answer else mode)
                self.send_header("Location", "/moved")
                self.end_headers()
                self.wfile.write(answer.content if answer else b"<html>")

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        relay.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield relay
        finally:
            server.shutdown()


def reporter_for(monitor, model, template=None, **options):
    return sm.Reporter(monitor.url, template, model=model, token=TOKEN, **options)


def held(monitor, model, **query):
    return sm.from_bytes(monitor.client.get("/api/state", params={"model": model} | query).content)


def senders(monitor, model):
    [found] = (m for m in monitor.get("/api/health")["models"] if m["name"] == model)
    return found["senders"]


def alone(rows=slice(None)):
    state = sm.BinaryMetrics(missing="skip")
    state.update_many(CLICK[rows], PCTR[rows])
    return state


def test_threads_and_coroutines_lose_nothing_while_states_are_being_sent(monitor, monkeypatch):
    # So that callers count, too.
    monkeypatch.setattr("streammetrics.io.sending.reporter.MAX_BUFFERED", 500)

    async def serve(rows):
        for y, p in zip(CLICK[rows::4].tolist(), PCTR[rows::4].tolist(), strict=True):
            reporter.update(y, p)
            await asyncio.sleep(0)

    with reporter_for(monitor, "threads", interval=0.01) as reporter, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda rows: asyncio.run(serve(rows)), range(4)))
    assert_same(held(monitor, "threads"), alone())
    assert reporter.stats["sent"] == len(CLICK)


def test_each_event_counts_once_through_lost_answers_and_outages(monitor):
    with relaying(monitor, "pass") as relay:
        reporter = sm.Reporter(relay.url, model="outage", interval="1h")
        for part, relay.mode in enumerate(["lose the answer", 503, 200, 307, "lose the answer"]):
            reporter.update_many(CLICK[part::5], PCTR[part::5])
            assert not reporter.flush(0)
            assert reporter.error and reporter.stats["unsent"] == 8000 * (part + 1)
        relay.mode = "pass"
        assert reporter.close() and reporter.error is None
    assert_same(held(monitor, "outage"), alone())
    assert relay.paths == {"/api/states"}  # the redirect was not followed


def test_a_restarted_monitor_knows_what_it_has_counted(tmp_path):
    with serving(tmp_path) as first, relaying(first, "lose the answer") as relay:
        reporter = sm.Reporter(relay.url, interval="1h")
        reporter.update_many(CLICK[:100], PCTR[:100])
        assert not reporter.flush(0) and held(first, "default").count == 100
        first.process.kill()
    reporter.update_many(CLICK[100:], PCTR[100:])
    with serving(tmp_path, "--port", relay.url.rsplit(":", 1)[1]) as second:
        assert reporter.close()
        assert_same(held(second, "default"), alone())


def test_a_long_outage_takes_bounded_memory_and_keeps_the_total(monitor):
    times = np.datetime64("now") - np.arange(len(CLICK))[::-1] * np.timedelta64(100, "ms")
    with relaying(monitor, 503) as relay:
        reporter = sm.Reporter(relay.url, model="backlog", interval="1h", max_bytes=1_000_000)
        assert not reporter.flush(0)
        for rows in np.split(np.arange(len(CLICK)), 20):
            reporter.update_many(CLICK[rows], PCTR[rows], time=times[rows])
            reporter._backlog.count()
            assert sum(w.nbytes for w in reporter._backlog._state.split()[1].values()) < 1_000_000
        relay.mode = "pass"
        assert reporter.close(60)
    assert_same(held(monitor, "backlog"), alone())
    windowed = held(monitor, "backlog", start=str(times[0] - np.timedelta64(2, "h"))).count
    assert 1200 < windowed == len(CLICK) - reporter.stats["unwindowed"] < len(CLICK)


def test_no_window_is_dropped_while_the_monitor_answers(monitor):
    times = np.datetime64("now") - np.arange(5) * np.timedelta64(1, "m")
    with reporter_for(monitor, "spread", max_bytes=1) as reporter:
        reporter.update_many(CLICK[:5], PCTR[:5], time=times)
    assert held(monitor, "spread", start=str(times[-1] - np.timedelta64(2, "h"))).count == 5


def test_bad_events_raise_nothing_and_cost_no_others(monitor, caplog):
    with reporter_for(monitor, "bad") as reporter:
        reporter.update(0, np.float32(0.25))
        for event in [(1, 1.5), (7, 0.5), (1, "high"), ([1], {}), (1, 0.5, -1), (1, object())]:
            reporter.update(*event)
        reporter.update(1, 0.5, time="soon")
        reporter.update(1, 0.5, key="no slices here")
        reporter.update_many([0, 1], [0.5])
        reporter.update_many(1, np.array(0.5))
        reporter.update(None, 0.5)
        reporter.update(True, 0.75, 2)
    state = held(monitor, "bad")
    assert (state.count, state.skipped, state.confusion_matrix().trace()) == (2, 1, 3)
    assert (reporter.stats["sent"], reporter.stats["rejected"]) == (3, 10)
    assert "a third label" in caplog.text and len(caplog.records) == 4


def test_keys_share_their_slices_with_posted_events(monitor):
    sites = [7, " uk", True, "NULL", "", "NA", "e\u0301"]
    monitor.post([{"label": 1, "score": 0.9, "site": site} for site in sites], model="sliced")
    with reporter_for(monitor, "sliced", by="site") as reporter:
        reporter.update_many(0, [0.1] * len(sites), key=sites)
        reporter.update_many([0, 0], [0.1, 0.2], key=np.array([7.0, np.nan]))
        reporter.update(0, 0.1)
    counts = {key: s.count for key, s in held(monitor, "sliced").items()}
    assert counts == {"7": 3, "uk": 2, "true": 2, None: 6, "NA": 2, "\xe9": 2}


def test_keys_of_several_columns_come_as_they_do_to_sliced(monitor):
    columns = {"slot": [1, 2], "site": ["a", "a"]}
    forms = [columns, pd.DataFrame(columns), (["a", "a"], np.array([1, 2])), [("a", 1), ("a", 2)]]
    with reporter_for(monitor, "pairs", by=["site", "slot"]) as reporter:
        for key in [*forms, ("a", 1)]:
            reporter.update_many([0, 1], [0.1, 0.9], key=key)
    counts = {key: s.count for key, s in held(monitor, "pairs").items()}
    assert counts == {("a", "1"): 6, ("a", "2"): 4}


def test_numpy_scalars_count_as_they_do_in_update(monitor):
    expected = sm.BinaryMetrics(missing="skip")
    with reporter_for(monitor, "numpy") as reporter:
        for event in zip(CLICK[:500].astype(bool), PCTR[:500].astype(np.float32), strict=True):
            reporter.update(*event)
            expected.update(*event)
    assert_same(held(monitor, "numpy"), expected)


def test_a_state_that_cannot_be_saved_is_accounted_for(monitor):
    with reporter_for(monitor, "unlike", sm.ConfusionMatrix()) as reporter:
        reporter.update(range(2), range(2))
    assert (reporter.stats["rejected"], reporter.stats["unsent"]) == (1, 0)


def test_slices_give_up_bins_to_fit_a_request(monitor, monkeypatch):
    monkeypatch.setattr(link, "MAX_BYTES", 400_000)
    with reporter_for(monitor, "large", by="site", interval="1h") as reporter:
        reporter.update_many(CLICK, PCTR, key=np.arange(len(CLICK)) % 20)
    state = held(monitor, "large")
    assert_same(state.total(), alone())
    assert state["3"].roc_auc() == pytest.approx(alone(slice(3, None, 20)).roc_auc(), abs=2e-3)


def test_other_accumulators_and_a_reused_row(monitor):
    with reporter_for(monitor, "unlabelled", sm.ScoreHistogram()) as reporter:
        reporter.update_many(None, PCTR[:9])
    assert held(monitor, "unlabelled").unlabelled == 9
    with reporter_for(monitor, "classes", sm.MulticlassMetrics(["a", "b"])) as reporter:
        row = np.array([0.9, 0.1])
        reporter.update("a", row)
        row[:] = 0.2, 0.8
        reporter.update("b", row)
    assert held(monitor, "classes").accuracy() == 1


@pytest.mark.parametrize(
    ("options", "name"),
    [({"template": sm.BinaryMetrics(threshold=0.1)}, "threshold"), ({"window": "1h"}, "size")],
)
def test_unlike_settings_are_refused_by_name(monitor, caplog, options, name):
    with reporter_for(monitor, "unlike", **options) as reporter:
        reporter.update(1, 0.9)
        assert not reporter.flush()
    assert f"differ in {name}" in reporter.error and f"differ in {name}" in caplog.text
    assert (reporter.stats["refused"], held(monitor, "unlike").count) == (1, 0)


def test_a_wrong_token_keeps_the_events_and_stays_out_of_the_log(monitor, caplog):
    reporter = sm.Reporter(monitor.url, model="idle", token="not-the-token")
    reporter.update(1, 0.9)
    assert not reporter.close(0) and reporter.stats["unsent"] == 1
    assert "401" in caplog.text and "not-the-token" not in caplog.text


def test_an_idle_replica_is_heard_and_a_closed_one_has_stopped(monitor):
    with reporter_for(monitor, "idle", interval=0.05, name="web-1") as reporter:
        [sender] = wait_until(lambda: senders(monitor, "idle"))
        assert sender["name"] == reporter.sender and sender["name"].startswith("web-1")
        assert not sender["stopped"]
    assert senders(monitor, "idle")[0]["stopped"]


def test_only_a_sender_that_did_not_stop_goes_silent(tmp_path, monkeypatch):
    monkeypatch.setattr(health, "SILENT_AFTER", -1)
    with Monitor(Config(state=tmp_path)) as monitor:
        for name in ("closed", "killed"):
            monitor.submit_state(None, name, 0, alone(slice(5)), last=name == "closed").result()
        [model] = monitor.health()["models"]
    assert {s["name"]: s["silent"] for s in model["senders"]} == {"closed": False, "killed": True}


def test_the_manual_runs(monitor, monkeypatch):
    section = (ROOT / "docs/scaling.md").read_text("utf-8").partition("\n## Model servers")[2]
    [code] = re.findall(r"```py\n(.*?)```", section, re.S)
    code = re.sub(r'"http://.*?"', "url", code)
    monkeypatch.setattr(sm, "Reporter", partial(sm.Reporter, model="manual", token=TOKEN))
    exec(code, names := {"url": monitor.url, "clicked": True, "pctr": 0.07, "campaign": "spring"})
    assert names["reporter"].close() and held(monitor, "manual")["spring"].recall() == 1


def test_a_sender_knows_the_limit_of_a_monitor():
    assert link.MAX_BYTES == MAX_BODY


FORKING = """
import ctypes, multiprocessing, os, sys
import streammetrics as sm

reporter = sm.Reporter(sys.argv[1], model="forks", token=sys.argv[2], interval="1h")
sm.BinaryMetrics().update_many([0], [0.1])  # loads Numba once for all the processes


def in_child(fork):
    if child := fork():
        os.waitpid(child, 0)
    else:
        sys.exit(reporter.update(1, 0.3))


in_child(ctypes.PyDLL(None).fork)  # as uWSGI forks, with none of Python's hooks
reporter.update(0, 0.1)  # still unsent, and the children must not send it too
worker = multiprocessing.get_context("fork").Process(target=reporter.update, args=(1, 0.2))
worker.start()
worker.join()
in_child(os.fork)
"""


def test_forked_workers_are_senders_of_their_own_and_all_flush_at_exit(monitor):
    subprocess.run([sys.executable, "-c", FORKING, monitor.url, TOKEN], check=True, timeout=120)
    assert held(monitor, "forks").count == 4
    assert [(s["events"], s["stopped"]) for s in senders(monitor, "forks")] == [(1, True)] * 4


TERMINATED = """
import contextlib, os, signal, sys, time
import streammetrics as sm

url, token, model = sys.argv[1:]
if model == "handled":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
reporter = sm.Reporter(url, model=model, token=token, interval="1h")
reporter.update_many([0, 1, 1], [0.1, 0.8, 0.7])
with reporter._backlog.lock if model == "locked" else contextlib.nullcontext():
    os.kill(os.getpid(), signal.SIGTERM)
time.sleep(100)
"""


@pytest.mark.parametrize(
    ("model", "status"),
    [("unhandled", -signal.SIGTERM), ("locked", -signal.SIGTERM), ("handled", 7)],
)
def test_sigterm_flushes_and_then_ends_the_process_as_it_would_have(monitor, model, status):
    command = [sys.executable, "-c", TERMINATED, monitor.url, TOKEN, model]
    assert subprocess.run(command, timeout=90).returncode == status
    assert held(monitor, model).count == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"url": "127.0.0.1:8000"}, "must be like http://host:8000"),
        ({"url": "http://user:secret@127.0.0.1"}, "Pass any token as `token`"),
        ({"token": "two\nlines"}, "one line"),
        ({"template": sm.Sliced(sm.BinaryMetrics())}, "plain template"),
        ({"interval": 0}, "interval is 0"),
    ],
)
def test_wrong_settings_are_refused_at_once(arguments, message):
    with pytest.raises(sm.StreamMetricsError, match=message):
        sm.Reporter(**{"url": "http://127.0.0.1"} | arguments)


def test_any_template_is_given_its_own_arguments(monitor):
    with reporter_for(monitor, "logged", template=sm.LoggedDecisions()) as reporter:
        reporter.update(1, 0.9, y_pred=0)
        reporter.update(0, 0.2, 3.0, y_pred=0)
        reporter.update_many([1, 0], [0.8, 0.1], y_pred=[1, 1])
        reporter.update(1, 0.9)
    assert (reporter.stats["sent"], reporter.stats["rejected"]) == (4, 1)
    assert held(monitor, "logged").confusion_matrix().tolist() == [[3, 1], [1, 1]]
