"""The monitor against a consumer made of the usual deserializer and river, for each binary format.

Both read the same clicks from Kafka, written by Confluent's serializers, and do the work that the
ingest benchmark describes. The peer uses Confluent's deserializer, or for plain Protobuf the
message's own `FromString`. A wide event has ten more fields, which neither side needs. The broker
and the Schema Registry are mocks in this process.
"""

import gc
import tempfile
import time
from pathlib import Path

import msgspec
from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition
from confluent_kafka.schema_registry.avro import AvroDeserializer
from confluent_kafka.schema_registry.json_schema import JSONDeserializer
from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer
from river import metrics

from benchmarks.bench_ingest import PARTITIONS, THRESHOLD, assert_same, generated_events
from benchmarks.harness import race, versus
from streammetrics.monitor.config import Config, Model
from streammetrics.monitor.engine import Monitor
from tests.messages import CONTEXT, compile_proto, record, schema_registry
from tests.servers import kafka_cluster

EVENTS = 400_000
DISTINCT = 20_000  # the serializers are slow, so their messages are sent many times
FIELDS = {
    "id": "long",
    "time": {"type": "long", "logicalType": "timestamp-millis"},
    "campaign": "string",
    "pctr": ["null", "double"],
    "click": "int",
}
MORE = {f"feature_{i}": f"value {i}" for i in range(10)}
PROTO = """message_type { name: "Click"
  field { name: "id" number: 1 type: TYPE_INT64 }
  field { name: "time" number: 2 type: TYPE_DOUBLE }
  field { name: "campaign" number: 3 type: TYPE_STRING }
  field { name: "pctr" number: 4 type: TYPE_DOUBLE }
  field { name: "click" number: 5 type: TYPE_INT32 }
}"""


def monitor_reading(source, parent, count, **settings):
    folder = Path(tempfile.mkdtemp(dir=parent))
    model = Model.of(source=source, by="campaign", time="time", threshold=THRESHOLD, **settings)
    with Monitor(Config(state=folder, models=(model,))) as monitor:
        while monitor.health()["models"][0]["counted"] < count:
            time.sleep(0.02)
    return folder


def river_reading(address, topic, count, read):
    settings = {"fetch.queue.backoff.ms": 10, "fetch.wait.max.ms": 100, "enable.auto.commit": False}
    consumer = Consumer({"bootstrap.servers": address, "group.id": "peer"} | settings)
    consumer.assign([TopicPartition(topic, n, OFFSET_BEGINNING) for n in range(PARTITIONS)])
    states, updates = {}, {}
    gc.disable()
    while count:
        messages = consumer.consume(min(count, 500), 1)
        count -= len(messages)
        for seconds, campaign, p, y in read(message.value() for message in messages):
            if (found := updates.get(key := (seconds // 60, campaign))) is None:
                states[key] = metrics.ConfusionMatrix(), metrics.LogLoss(), metrics.ROCAUC()
                found = updates[key] = [metric.update for metric in states[key]]
            add, lose, rank = found
            add(y, p >= THRESHOLD)
            lose(y, p)
            rank(y, p)
    gc.enable()
    consumer.close()
    return states


def cases(registry, folder):
    """Each one's title, messages and settings, and the peer's name and its way to read them."""
    events = [*map(msgspec.json.decode, generated_events(EVENTS)[:: EVENTS // DISTINCT])]
    avro = AvroDeserializer(registry.client)
    json = JSONDeserializer(None, schema_registry_client=registry.client, conf={"validate": False})
    kind = compile_proto(folder / "ads.desc", PROTO)("Click")
    protobuf = ProtobufDeserializer(kind)

    def read_avro(values):
        for e in (avro(value, CONTEXT) for value in values):
            yield e["time"].timestamp(), e["campaign"], e["pctr"], e["click"] == 1

    def read_json(values):
        for e in (json(value, CONTEXT) for value in values):
            yield e["time"], e["campaign"], e["pctr"], e["click"] == 1

    def read_framed(values):
        for e in (protobuf(value, CONTEXT) for value in values):
            yield e.time, e.campaign, e.pctr, e.click == 1

    def read_plain(values):
        return ((e.time, e.campaign, e.pctr, e.click == 1) for e in map(kind.FromString, values))

    settings = {"format": "avro", "format_settings": registry.settings}
    stamped = [event | {"time": round(event["time"] * 1000)} | MORE for event in events]
    for title, more in (("Avro", {}), ("wide Avro", dict.fromkeys(MORE, "string"))):
        messages = registry.avro(record("Click", **FIELDS, **more), stamped)
        yield title, messages, settings, "AvroDeserializer", read_avro
    settings = {"format": "json-schema"}
    yield "JSON Schema", registry.json(events), settings, "JSONDeserializer", read_json
    where = {"descriptor": str(folder / "ads.desc"), "message": "ads.Click"}
    settings, clicks = {"format": "protobuf", "format_settings": where}, [kind(**e) for e in events]
    yield "Protobuf", registry.protobuf(clicks), settings, "ProtobufDeserializer", read_framed
    plain = [click.SerializeToString() for click in clicks]
    yield "plain Protobuf", plain, settings, "FromString", read_plain


def compared(kafka, folder, count, title, messages, settings, peer, read):
    topic = kafka.new_topic(PARTITIONS)
    kafka.send(topic, [message for message in messages for _ in range(count // DISTINCT)])
    contenders = {
        "ours": lambda: monitor_reading(kafka.url(topic), folder, count, **settings),
        "river": lambda: river_reading(kafka.address, topic, count, read),
    }
    seconds, results = race(contenders, rounds=1)
    assert_same(results["ours"], results["river"])
    path = f"monitor, {title} from Kafka"
    return versus(path, count, seconds["ours"], f"{peer} + river", seconds["river"], 2)


def run(count=EVENTS):
    with (
        tempfile.TemporaryDirectory() as folder,
        kafka_cluster() as kafka,
        schema_registry() as registry,
    ):
        for case in cases(registry, Path(folder)):
            yield compared(kafka, folder, count, *case)
