"""A second format, with typed columns, needs nothing but a decoder and its line in the table."""

import json
from urllib.parse import parse_qsl, urlencode

import numpy as np
import pyarrow as pa
import pytest
from sklearn.metrics import roc_auc_score

import streammetrics as sm
from streammetrics.io.evaluate import evaluate_files
from streammetrics.io.event_formats import FORMATS, Format
from streammetrics.io.events import DecodedEvents
from streammetrics.io.files.table import FileError
from streammetrics.io.job import Job
from streammetrics.monitor.config import Model
from streammetrics.monitor.intake import Intake
from tests.monitor.feeds import START, monitor_of
from tests.servers import wait_until

RANDOM = np.random.default_rng(0)
SCORES = RANDOM.random(200)
LABELS = (RANDOM.random(200) < SCORES).astype(int)
RECORDS = [
    {"label": y, "score": p, "ts": START + i, "campaign": i % 2}
    for i, (y, p) in enumerate(zip(LABELS.tolist(), SCORES.tolist(), strict=True))
]
EVENTS = [urlencode(record).encode() for record in RECORDS]
BAD = [b"label=one", b"label=1&score=7&ts=1&campaign=0"]


class FormDecoder:
    """Numbers in a query string: label=1&score=0.5."""

    def __init__(self, fields):
        self.fields = fields

    def select(self, fields):
        return FormDecoder(fields)

    def parse(self, events):
        events = events.split() if isinstance(events, bytes) else events
        rows, reasons = {}, {}
        for index, event in enumerate(events):
            try:
                rows[index] = {key.decode(): float(value) for key, value in parse_qsl(event)}
            except ValueError:
                reasons[index] = "A value is no number."
        schema = pa.schema([(field, pa.float64()) for field in self.fields])
        batch = pa.RecordBatch.from_pylist(list(rows.values()), schema)
        size = sum(map(len, events))
        return DecodedEvents(batch, len(events), list(rows), events.__getitem__, reasons.get, size)

    parse_body = parse

    def field_names(self, events):
        return list({key.decode(): None for event in events for key, _ in parse_qsl(event)})

    def is_complete(self, line):
        return False

    def message_from(self, entry):
        return urlencode(entry).encode()


@pytest.fixture(autouse=True)
def form(monkeypatch):
    monkeypatch.setitem(FORMATS, "form", Format(f"{__name__}:FormDecoder", "a form", rb"\w+="))


def assert_counted(sliced):
    assert sliced.total().roc_auc() == pytest.approx(roc_auc_score(LABELS, SCORES))
    assert sliced["1"].roc_auc() == pytest.approx(roc_auc_score(LABELS[1::2], SCORES[1::2]))


@pytest.mark.parametrize("way", ["http", "file", "kafka", "redis"])
def test_the_monitor_counts_it_and_keeps_its_dead_letters(way, tmp_path, request):
    events, source = [BAD[0], *EVENTS[:9], BAD[1], *EVENTS[9:]], None
    if way == "file":
        (source := tmp_path / "events.log").write_bytes(b"\n".join(events) + b"\n")
    elif way != "http":
        broker = request.getfixturevalue(way)
        topic = broker.new_topic()
        broker.send(topic, [dict(parse_qsl(e)) for e in events] if way == "redis" else events)
        source = broker.url(topic)
    with monitor_of(tmp_path, format="form", source=source and str(source)) as monitor:
        if way == "http":
            assert monitor.submit(b"\n".join(events)).result().rejected == 2
        wait_until(lambda: monitor.total().count == 200)
        assert_counted(monitor.state())
        assert monitor.total(start=START + 60, end=START + 120).count == 60
        reasons = {letter["event"].encode(): letter["reason"] for letter in monitor.dead_letters()}
    assert reasons.keys() == set(BAD)
    assert reasons[BAD[0]] == "A value is no number." and "'score' is 7" in reasons[BAD[1]]


def test_a_file_of_it_is_recognised(tmp_path):
    (path := tmp_path / "events").write_bytes(b"\n".join(EVENTS))
    assert_counted(evaluate_files(Job(by="campaign"), [str(path)]).state)
    path.write_bytes(b"\n\n".join([EVENTS[0], BAD[0]]))
    with pytest.raises(FileError, match=r"As a form, line 3 .* A value is no number"):
        evaluate_files(Job(), [str(path)])


def test_an_unknown_format_is_refused_with_the_choices(tmp_path):
    with pytest.raises(sm.StreamMetricsError, match=r"'xml'. Use one of: json, .*form"):
        monitor_of(tmp_path, format="xml").__enter__()


class Spans(sm.Accumulator):
    """Its inputs are real numbers with names of its own, and are judged as a pair."""

    inputs = (sm.Input("low", role="label"), sm.Input("high", role="prediction"))
    widths = sm.SubState()

    def __init__(self, *, missing="error"):
        super().__init__(missing=missing)
        self.widths = sm.Means("width")

    def check(self, **columns):
        batch = super().check(**columns)
        low, high = batch.columns
        if len(rows := np.flatnonzero(high < low)):
            raise sm.InputError("high", high[rows[0]], "below its label", int(rows[0]))
        return batch

    def add(self, batch):
        self.widths.add(batch, width=batch.columns[1] - batch.columns[0])


def test_real_valued_labels_are_numbers_and_only_the_faulty_pairs_are_rejected():
    model = Model.of(accumulator=Spans, prediction="column_b")
    intake, state = Intake(model, "events", {}), sm.Windowed(model.template(), "1m")
    assert "No field is called 'column_b'" in intake.parse(b'{"label": 1}').problem
    pairs = [(2.5, 2), (0.25, 2), (2.5, 2), ("1e-1", 0.35)]
    events = [json.dumps({"label": low, "column_b": high}).encode() for low, high in pairs]
    assert intake.count(intake.parse(events), state, START * 10**6).rejected_rows == [0, 2]
    assert state.total().widths["width"] == pytest.approx((1.75 + 0.25) / 2)
