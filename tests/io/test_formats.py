"""Avro, Protobuf and the Schema Registry's JSON, as their own serializers write them."""

import io
import json
import zlib
from datetime import UTC, date, datetime
from decimal import Decimal
from uuid import UUID

import fastavro
import numpy as np
import pyarrow as pa
import pytest
from confluent_kafka.schema_registry import Schema, SchemaReference
from sklearn.metrics import roc_auc_score

import streammetrics as sm
from streammetrics.io.columns.dates import parse_times
from streammetrics.io.event_formats import new_decoder
from streammetrics.io.events import UnavailableError
from streammetrics.io.files import avro
from streammetrics.io.files.table import FileError
from streammetrics.monitor import runner
from streammetrics.monitor.config import Config
from streammetrics.monitor.engine import Monitor
from streammetrics.monitor.reads import Read, keep_parts
from tests.messages import compile_proto, record, schema_registry
from tests.monitor.feeds import START, model_health, monitor_of
from tests.servers import free_port, wait_until

RANDOM = np.random.default_rng(0)
SCORES = RANDOM.random(600)
LABELS = (RANDOM.random(600) < SCORES).astype(int)
RECORDS = [
    {"label": y, "score": p, "ts": 1000 * (START + i), "campaign": f"c{i % 2}"}
    for i, (y, p) in enumerate(zip(LABELS.tolist(), SCORES.tolist(), strict=True))
]
MILLIS = {"type": "long", "logicalType": "timestamp-millis"}
OLD = record("E", label="int", score="double", ts="long", campaign="string")
NEW = record(
    "E",
    note=["null", "string"],
    campaign="string",
    ts=MILLIS,
    score=["null", "double"],
    label="long",
)
PROTO = """
message_type { name: "Event"
  field { name: "label" number: 1 type: TYPE_INT32 }
  field { name: "score" number: 2 type: TYPE_DOUBLE oneof_index: 0 proto3_optional: true }
  field { name: "ts" number: 3 type: TYPE_INT64 }
  field { name: "campaign" number: 4 type: TYPE_STRING }
  oneof_decl { name: "_score" } }
message_type { name: "Rich"
  field { name: "at" number: 1 type_name: ".google.protobuf.Timestamp" }
  field { name: "weight" number: 2 type_name: ".google.protobuf.DoubleValue" }
  field { name: "kind" number: 3 type_name: ".ads.Kind" }
  field { name: "event" number: 4 type_name: ".ads.Event" }
  field { name: "p" number: 5 type: TYPE_DOUBLE label: LABEL_REPEATED }
  field { name: "tags" number: 6 type_name: ".ads.Rich.TagsEntry" label: LABEL_REPEATED }
  field { name: "next" number: 7 type_name: ".ads.Rich" }
  nested_type { name: "TagsEntry" options { map_entry: true }
    field { name: "key" number: 1 type: TYPE_STRING }
    field { name: "value" number: 2 type_name: ".ads.Kind" } } }
enum_type { name: "Kind" value { name: "HAM" number: 0 } value { name: "SPAM" number: 1 } }
"""
NOON = datetime(1970, 1, 2, 12, 0, 0, 250_000, UTC)  # too early to tell its unit by its size


@pytest.fixture(scope="module")
def registry():
    with pytest.MonkeyPatch.context() as patch, schema_registry() as server:
        patch.setenv("no_proxy", "127.0.0.1")
        yield server


@pytest.fixture(scope="module")
def proto(tmp_path_factory):
    path = tmp_path_factory.mktemp("proto") / "ads.desc"
    return str(path), compile_proto(path, PROTO)


@pytest.fixture(scope="module")
def feeds(registry, proto):
    """The format, the settings and the messages of the same records, for each way to send them."""
    events = [proto[1]("Event")(**each) for each in RECORDS]
    where = {"descriptor": proto[0], "message": "ads.Event"}
    old, new = registry.avro(OLD, RECORDS), registry.avro(NEW, RECORDS)
    changing = [new[i] if i > 300 and i % 3 else old[i] for i in range(600)]
    return {
        "avro": ("avro", registry.settings, changing),
        "json-schema": ("json-schema", {}, registry.json(RECORDS)),
        "protobuf": ("protobuf", where, registry.protobuf(events)),
        "plain": ("protobuf", where, [each.SerializeToString() for each in events]),
    }


def long(number):
    fastavro.schemaless_writer(data := io.BytesIO(), "long", number)
    return data.getvalue()


def read_avro(registry, fields, messages):
    return new_decoder("avro", registry.settings).select(fields).parse(messages)


def assert_counted(sliced):
    assert sliced.total().count == 600
    assert sliced["c1"].roc_auc() == pytest.approx(roc_auc_score(LABELS[1::2], SCORES[1::2]))


@pytest.mark.parametrize("way", ["avro", "json-schema", "protobuf", "plain"])
def test_the_monitor_counts_a_topic_and_what_is_posted_as_json(way, feeds, kafka, tmp_path):
    (name, settings, messages), topic = feeds[way], kafka.new_topic(1)
    kafka.send(topic, [*messages[1:9], messages[0][:-3], b'{"label": 1}', *messages[9:]])
    source = kafka.url(topic)
    with monitor_of(tmp_path, source=source, format=name, format_settings=settings) as monitor:
        assert monitor.submit(json.dumps(RECORDS[0]).encode()).result().rejected == 0
        wait_until(lambda: monitor.total().count == 600)
        assert_counted(monitor.state())
        assert monitor.total(start=START + 360, end=START + 420).count == 60
        reasons = [letter["reason"] for letter in monitor.dead_letters()]
    assert len(reasons) == 2 and sum('try format = "json".' in each for each in reasons) == 1


def test_redis_gives_an_entrys_only_part(feeds, redis, tmp_path):
    (name, settings, messages), stream = feeds["plain"], redis.new_topic()
    redis.send(stream, messages)
    source = redis.url(stream)
    with monitor_of(tmp_path, source=source, format=name, format_settings=settings) as monitor:
        wait_until(lambda: monitor.total().count == 600)
        assert_counted(monitor.state())


@pytest.mark.parametrize("way", ["avro", "json-schema", "protobuf", "plain"])
def test_a_damaged_message_reads_as_it_does_alone_and_shifts_no_other(way, feeds):
    name, settings, messages = feeds[way]
    decoder = new_decoder(name, settings).select(["score", "campaign"])
    random, good = np.random.default_rng(1), messages[340:346]
    expected = decoder.parse(good).batch.to_pylist()
    assert [float(row["score"]) for row in expected] == SCORES[340:346].tolist()
    damaged = [good[0][:cut] for cut in range(len(good[0]))] + [good[0] + good[1], good[0] + b"\0"]
    damaged += [good[0][:5] + random.bytes(20) for _ in range(30)]
    for bad in damaged:
        alone = decoder.parse([bad]).batch.to_pylist()
        both = decoder.parse([*good[:3], bad, *good[3:]])
        assert both.batch.to_pylist() == [*expected[:3], *alone, *expected[3:]]
        assert [(m.index, m.raw) for m in both.malformed()] == [(3, bad)] * (not alone)
    # Together these have the bytes of two whole messages.
    assert decoder.parse([good[0][:-1], good[0][-1:] + good[1]]).malformed()[0].index == 0
    assert "longer than the limit" in decoder.parse([good[0] + b" " * 2**21]).reason_at(0)


def test_avro_types(registry):
    decimal = {"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 4}
    times = {
        unit: {"type": "long", "logicalType": f"timestamp-{unit}"}
        for unit in ("millis", "micros", "nanos")
    }
    model = record("ads.Model", score=["null", decimal], p={"type": "array", "items": "double"})
    registry.client.register_schema("model", Schema(json.dumps(model), "AVRO"))
    schema = record(
        "E",
        **times,
        day={"type": "int", "logicalType": "date"},
        id={"type": "string", "logicalType": "uuid"},
        kind={"type": "enum", "name": "Kind", "symbols": ["HAM", "SPAM"]},
        tags={"type": "map", "values": "Kind"},
        model=["null", "ads.Model"],
        old=["null", "ads.Model"],
        either=["null", "boolean", "double", "string"],
    )
    one = {"millis": NOON, "micros": NOON, "nanos": 129_600_250_000_999, "day": date(1970, 1, 2)}
    one |= {"id": UUID(int=7), "kind": "SPAM", "tags": {"a": "HAM"}, "either": True, "old": None}
    one |= {"model": {"score": Decimal("-0.0125"), "p": [0.75, 0.25]}}
    two = one | {"model": None, "either": -np.inf, "old": one["model"]}
    messages = registry.avro(schema, [one, two], [SchemaReference("ads.Model", "model", 1)])
    expected = {
        "id": [str(UUID(int=7))] * 2,
        "kind": ["SPAM"] * 2,
        "tags.a": ["HAM"] * 2,
        "model.score": ["-0.0125", None],
        "model.p.1": ["0.25", None],
        "either": ["true", "-Infinity"],
        "absent": [None, None],
    }
    assert read_avro(registry, [*expected], messages).batch.to_pydict() == expected
    columns = read_avro(registry, [*times, "day"], messages).batch.columns
    assert [parse_times(column)[0] for column in columns] == [129_600_250_000] * 3 + [864 * 10**8]
    names = new_decoder("avro", registry.settings).field_names(messages)
    assert {"model.score", "old.p", "tags.a"} <= {*names}


def test_protobuf_types_and_presence(proto, registry):
    path, kinds = proto
    one = kinds("Rich")(at=NOON, weight={"value": 0}, kind=1, p=[0.75, 0.25], tags={"a": 1})
    one.event.score = 0
    messages = [one, kinds("Rich")(event={"label": 1}, kind=7), kinds("Rich")()]
    expected = {
        "weight": ["0.0", None, None],
        "kind": ["SPAM", "7", "HAM"],
        "event.score": ["0.0", None, None],
        "event.label": ["0", "1", None],
        "p.1": ["0.25", None, None],
        "tags.a": ["SPAM", None, None],
    }
    decoder = new_decoder("protobuf", {"descriptor": path, "message": "ads.Rich"})
    for sent in ([m.SerializeToString() for m in messages], registry.protobuf(messages)):
        assert decoder.select([*expected]).parse(sent).batch.to_pydict() == expected
        times = decoder.select(["at"]).parse(sent).batch["at"]
        assert parse_times(times)[0] == 129_600_250_000 and times.null_count == 2
    assert {"event.score", "at", "next"} <= {*decoder.field_names(sent)}

    deep = b""
    for _ in range(200):
        deep = b"\x3a" + bytes([len(deep) & 127 | 128, len(deep) >> 7]) + deep
    late = kinds("Rich")(at={"seconds": 10**12}).SerializeToString()
    other = registry.protobuf([kinds("Event")(label=1)])
    bad = (
        decoder.select(["at"]).parse([deep, b"\x2a\xff\xff\xff\xff\x07", late, *other]).malformed()
    )
    assert len(bad) == 4 and "9999" in bad[2].reason and "another message type" in bad[3].reason


def test_hostile_avro_is_refused_at_once(registry):
    def array(items):
        return record("E", x={"type": "array", "items": items})

    doubling = record("R0", a="null")
    for i in range(1, 40):
        doubling = record(f"R{i}", a=doubling, b=f"R{i - 1}")
    decimal = {"type": "bytes", "logicalType": "decimal", "precision": 9}
    endless = long(2**60) + b"\0"
    cases = [
        (array("null"), endless),
        (array(doubling), endless),
        (array({"type": "fixed", "name": "F", "size": 0}), endless),
        (array("double"), endless),
        (record("E", x="string"), endless),
        (record("E", x="bytes"), long(-5)),
        (record("E", x=["null", "E"]), b"\2" * 500_000 + b"\0"),
        (record("E", x="E"), b""),
        (record("E", x=decimal), long(500_000) + b"\1" * 500_000),
        (record("E", x=MILLIS), long(2**62)),
        (record("E", x="Undefined"), b""),
    ]
    messages = [registry.header(schema) + body for schema, body in cases]
    short_list = registry.header(cases[6][0]) + b"\2" * 20 + b"\0"
    assert read_avro(registry, ["x"], messages).malformed_count == len(cases)
    assert read_avro(registry, ["y"], [messages[6], short_list]).valid.tolist() == [1]


def test_an_unknown_schema_is_a_dead_letter_and_is_asked_for_once(registry, feeds):
    before = registry.requests
    events = read_avro(
        registry, ["score"], [b"\0\0\0\x27\x0f\2"] * 50 + feeds["json-schema"][2][:1]
    )
    assert "ID 9999, which is not in the Schema Registry" in events.reason_at(49)
    assert "type JSON" in events.reason_at(50) and registry.requests - before == 2


@pytest.mark.parametrize(
    ("configured", "sent", "advice"),
    [
        (None, "avro", '"avro"'),
        (None, "json-schema", '"json-schema"'),
        (None, "protobuf", '"protobuf"'),
        (None, "plain", '"protobuf"'),
        ("avro", "plain", '"protobuf"'),
        ("avro", "json-schema", '"json-schema"'),
        ("json-schema", "avro", '"avro"'),
        ("protobuf", "avro", '"avro"'),
    ],
)
def test_another_format_is_named(configured, sent, advice, feeds):
    decoder = new_decoder(*feeds[configured][:2]) if configured else new_decoder()
    bad = decoder.select(["score"]).parse(feeds[sent][2][:40]).malformed()
    assert len(bad) == 40 and all(advice in each.reason for each in bad)


def test_no_fault_of_the_registry_is_blamed_on_an_event(registry, feeds):
    for change, denied in [
        ({"url": f"http://127.0.0.1:{free_port()}"}, False),
        ({"url": registry.settings["url"] + "/wrong"}, False),
        ({"basic.auth.user.info": "monitor:hunter3"}, True),
    ]:
        with pytest.raises(UnavailableError, match="Schema Registry") as caught:
            new_decoder("avro", registry.settings | change).parse(feeds["avro"][2])
        assert caught.value.denied == denied and "hunter" not in str(caught.value)


def test_an_outage_pauses_the_feed_and_rejects_nothing(
    registry, feeds, kafka, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr("streammetrics.monitor.pump.RETRY", 0.02)
    messages, topic = feeds["avro"][2], kafka.new_topic(1)
    settings = {"source": kafka.url(topic), "format": "avro", "format_settings": registry.settings}

    def await_error(monitor):
        assert "Schema Registry" in wait_until(lambda: model_health(monitor)["feeds"][0]["error"])
        wait_until(lambda: not model_health(monitor)["feeds"][0]["caught_up"])
        assert monitor.total().count == 300

    kafka.send(topic, messages[:300])
    with monitor_of(tmp_path, **settings) as monitor:
        wait_until(lambda: monitor.total().count == 300)
        monkeypatch.setattr(registry, "fault", 503)
        kafka.send(topic, messages[301:])  # the first has a new schema
        await_error(monitor)
        kafka.send(topic, messages[300:301])  # this could be read, but must not pass the others
    with monitor_of(tmp_path, **settings, lateness="1h") as monitor:
        await_error(monitor)
        registry.fault = None
        wait_until(lambda: monitor.total().count == 600)
        assert_counted(monitor.state())
        assert not monitor.dead_letters() and not model_health(monitor)["feeds"][0]["error"]
    assert "hunter2" not in caplog.text and "Traceback" not in caplog.text


def test_a_toml_file_gives_each_feed_its_format_and_no_secret_is_stored(
    registry, proto, kafka, tmp_path
):
    shown, clicked = kafka.new_topic(1), kafka.new_topic(1)
    compile_proto(tmp_path / "ads.desc", PROTO)
    (tmp_path / "monitor.toml").write_text(f"""
        [models.ctr]
        source = "{kafka.url(shown)}"
        time = "ts"
        format = "protobuf"
        format_settings = {{ descriptor = "ads.desc", message = "ads.Event" }}
        [models.ctr.join]
        id = "campaign"
        timeout = "1h"
        on_timeout = "unknown"
        source = "{kafka.url(clicked)}"
        format = "avro"
        format_settings.url = "{registry.settings["url"]}"
        format_settings.basic.auth.user.info = "monitor:hunter2"
    """)
    kafka.send(shown, [proto[1]("Event")(**RECORDS[0]).SerializeToString()])
    kafka.send(clicked, registry.avro(OLD, RECORDS[:1]))
    config = Config.from_toml(tmp_path / "monitor.toml")
    with Monitor(config) as monitor:
        wait_until(lambda: all(feed["fields"] for feed in model_health(monitor)["feeds"]))
        assert not monitor.dead_letters() and "hunter2" not in f"{monitor.health()}{config}"
    assert not any(b"hunter2" in path.read_bytes() for path in config.state.iterdir())


def test_events_that_a_kill_left_in_the_store_outlast_an_outage(
    registry, feeds, tmp_path, monkeypatch
):
    settings = {"format": "avro", "format_settings": registry.settings}
    part = Read(["0"], [], feeds["avro"][2], [])
    with monkeypatch.context() as patch:
        patch.setattr(runner, "count_kept_parts", lambda own: keep_parts(own, "events", [part]))
        with monitor_of(tmp_path, **settings):
            pass
    monkeypatch.setattr(registry, "fault", 503)
    with monitor_of(tmp_path, **settings) as monitor:
        health = str(monitor.health())
        assert "Schema Registry" in health and "afresh" not in health
    monkeypatch.setattr("streammetrics.monitor.engine.REOPEN_SECONDS", 0.02)
    with monitor_of(tmp_path, **settings) as monitor:
        asked = registry.requests
        wait_until(lambda: registry.requests > asked + 1)
        registry.fault = None
        wait_until(lambda: "Schema Registry" not in str(monitor.health()))
        assert_counted(monitor.state())


def test_bad_settings_are_refused_with_the_remedy(proto, tmp_path):
    for name, settings, message in [
        ("avro", {}, "needs url in format_settings"),
        ("avro", {"url": "http://127.0.0.1:1", "basic.auth.user.info": []}, "In format_settings"),
        ("protobuf", {"descriptor": "a.desc", "fields": "a"}, "not fields"),
        ("avro", {"url": "https://me:hunter2@127.0.0.1"}, "basic.auth.user.info"),
        ("avro", {"url": "http://127.0.0.1", "pasword": "hunter2"}, "pasword"),
        ("json", {"url": "http://127.0.0.1"}, "takes no format_settings"),
        ("protobuf", {"descriptor": __file__}, "protoc --include_imports"),
        ("protobuf", {"descriptor": proto[0]}, "Set message to .*ads.Event"),
        ("json-schema", {}, "for Kafka and Redis"),
    ]:
        source = str(tmp_path / "events")
        with pytest.raises(sm.StreamMetricsError, match=message) as caught:
            monitor_of(tmp_path, source=source, format=name, format_settings=settings).__enter__()
        assert "hunter2" not in str(caught.value)


def container(schema, codec, *blocks):
    """A file with these blocks, each a count and its packed bytes."""
    meta = {"avro.schema": json.dumps(schema).encode(), "avro.codec": codec.encode()}
    header = {"magic": b"Obj\1", "meta": meta, "sync": b"s" * 16}
    fastavro.schemaless_writer(file := io.BytesIO(), fastavro.read.HEADER_SCHEMA, header)
    return file.getvalue() + b"".join(long(n) + long(len(b)) + b + b"s" * 16 for n, b in blocks)


def evaluate(tmp_path, data, **options):
    (path := tmp_path / "events.avro").write_bytes(data)
    return sm.evaluate(str(path), **options)


def written(schema, records, codec="null", **options):
    fastavro.writer(file := io.BytesIO(), schema, records, codec, **options)
    return file.getvalue()


@pytest.mark.parametrize("codec", ["null", "deflate", "bzip2", "xz", "snappy", "zstandard"])
def test_a_file_is_read_with_each_codec(codec, tmp_path):
    if codec == "snappy":
        polars = pytest.importorskip("polars")
        polars.DataFrame(RECORDS).write_avro(file := io.BytesIO(), "snappy", "E")
        data = file.getvalue()
    elif codec == "zstandard":  # fastavro needs another library to write it
        blocks = fastavro.block_reader(io.BytesIO(written(NEW, RECORDS)))
        packed = [(b.num_records, pa.compress(b.bytes_.getvalue(), "zstd", True)) for b in blocks]
        data = container(NEW, codec, *packed)
    else:
        data = written(NEW, RECORDS, codec, sync_interval=1000)
    assert_counted(evaluate(tmp_path, data, by="campaign"))


def test_a_large_block_and_a_nested_field_that_starts_late(tmp_path):
    schema = record("E", note="string", label="int", model=["null", record("M", p="double")])
    records = [
        {"note": "x" * 9000, "label": r["label"], "model": {"p": r["score"]}} for r in RECORDS
    ]
    records[:300] = [each | {"model": None} for each in records[:300]]
    data = written(schema, records, sync_interval=2_600_000)
    state = evaluate(tmp_path, data, score="model.p")
    assert state.roc_auc() == pytest.approx(roc_auc_score(LABELS[300:], SCORES[300:]))


def test_a_damaged_or_hostile_file_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(avro, "MAX_BLOCK_BYTES", 1 << 20)
    whole = written(OLD, RECORDS, sync_interval=1000)
    row = next(fastavro.block_reader(io.BytesIO(written(OLD, RECORDS[:1])))).bytes_.getvalue()
    for data, message in [
        (whole[:-20], "cut short"),
        (whole[:30], "cut short"),
        (whole[:-1] + bytes([whole[-1] ^ 1]), "sync marker"),
        (b"Obj\1\2" + long(2**50), "limit"),
        (container(OLD, "null") + long(1) + long(2**50), "limit"),
        (container(OLD, "deflate", (1, zlib.compress(bytes(1 << 22), wbits=-15))), "limit"),
        (container(OLD, "snappy", (1, b"\xff\xff\xff\xff\x0f" * 2)), "limit"),
        (container(OLD, "bzip2", (1, b"nonsense")), "Invalid data"),
        (container(OLD, "null", (2**60, row)), "Row 2 is damaged"),
        (container(OLD, "null", (1, row * 2)), "left over"),
        (container(record("E"), "null", (2**60, b"")), "no fields"),
        (container(record("E", **{"\ud800": "int"}), "null"), "is no name"),
        (container(OLD | {"fields": [{"name": None, "type": "int"}]}, "null"), "is no name"),
        (container(OLD, "lzo"), "Use one of"),
        (container({"type": "what"}, "null"), "not a valid Avro schema"),
    ]:
        with pytest.raises(FileError, match=message):
            evaluate(tmp_path, data)
    with pytest.raises(sm.StreamMetricsError, match="row 601"):
        evaluate(tmp_path, written(OLD, [*RECORDS, RECORDS[0] | {"score": np.inf}]))
