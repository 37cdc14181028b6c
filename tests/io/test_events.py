import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from streammetrics.io.events import MAX_DEPTH, MAX_EVENT_BYTES, BodyError, EventParser
from streammetrics.io.job import Job

FIELDS = ["a", "ab", "m.a", "é😀"]
PARSER = EventParser(FIELDS)

scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text()
anything = st.recursive(
    scalars, lambda x: st.lists(x) | st.dictionaries(st.text(), x), max_leaves=6
)
records = st.fixed_dictionaries(
    {},
    optional={
        "a": scalars,
        "ab": scalars,
        "é😀": scalars,
        "abc": anything,
        "m": scalars.filter(lambda m: not str(m).lstrip().startswith(tuple("[{(")))
        | st.fixed_dictionaries({"a": scalars, "b": anything}),
        "list": st.lists(st.fixed_dictionaries({"a": scalars})),
    },
)


def expected_row(raw):
    """The row by Python's own parser, or None if the event is malformed."""
    try:
        record = json.loads(raw.decode(), parse_int=str, parse_float=str, parse_constant=str)
    except ValueError:
        return None
    if not isinstance(record, dict):
        return None
    if isinstance(record.get("m"), dict):
        record["m.a"] = record["m"].get("a")
    row = {name: record.get(name) for name in FIELDS}
    for name in row:
        while isinstance(row[name], list) and len(row[name]) < 2:
            row[name] = next(iter(row[name]), None)
    if any(isinstance(value, dict | list) for value in row.values()):
        return None
    return {name: as_text(value) for name, value in row.items()}


def as_text(value):
    if isinstance(value, str):
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return None if value is None else json.dumps(value)


@given(st.lists(records, max_size=10), st.booleans())
def test_every_framing_gives_what_python_reads(events, ascii_only):
    raw = [json.dumps(event, ensure_ascii=ascii_only).encode() for event in events]
    array = json.dumps(events, ensure_ascii=ascii_only, indent=1).encode()
    for parsed in (
        PARSER.parse(raw),
        PARSER.parse(b"\n".join(raw)),
        PARSER.parse_body(b"\xef\xbb\xbf" + b"\r\n \r\n".join(raw) + b"\n"),
        PARSER.parse_body(array),
    ):
        parsed.batch.validate(full=True)
        assert parsed.batch.to_pylist() == [expected_row(event) for event in raw]
        assert (len(parsed), parsed.malformed()) == (len(raw), [])


def test_damaged_events_are_judged_as_python_judges_them():
    seed = r'{"a": -10.5e+3, "m": {"a": "é\n\ud83d\ude00", "b": [0, {}, [null]]}, "\u0061b": true}'
    chance = random.Random(0)
    raw = []
    for _ in range(20_000):
        event = bytearray(seed.encode())
        for _ in range(chance.randint(1, 2)):
            at = chance.randrange(len(event))
            new = chance.choices(b'{}[]",:\\ \t\n\x00\xff-+.eEu0189adn', k=chance.randint(0, 1))
            event[at : at + chance.choice([0, 1, 1, 5, 200])] = new
            event = event or bytearray(b" ")
        raw.append(bytes(event))
    expected = [expected_row(event) for event in raw]
    parsed = PARSER.parse(raw)
    parsed.batch.validate(full=True)
    assert 1000 < parsed.malformed_count < 19_000
    assert [(bad.index, bad.raw) for bad in parsed.malformed()] == [
        (i, raw[i]) for i, row in enumerate(expected) if row is None
    ]
    assert parsed.batch.to_pylist() == [row for row in expected if row]
    assert [parsed.raw(row) for row in range(parsed.batch.num_rows)] == [
        event for event, row in zip(raw, expected, strict=True) if row
    ]


@pytest.mark.parametrize(
    ("event", "reason"),
    [
        (b"", "is empty"),
        (b"[1]", "not a JSON object"),
        (b'{"a": 1', "ends before"),
        (b"{'a': 1}", "not valid JSON at byte 2"),
        (b'{"a": 1}{"a": 2}', "More text follows the event's JSON object, at byte 9"),
        (b'{"m": {"a": [1, 2]}}', "'m.a' is a list of 2 values"),
        (b'{"a": "\xe9"}', "not UTF-8"),
        (b'{"x":' + b"[" * 100_000, "limit of 64 levels"),
        (b"{}".ljust(MAX_EVENT_BYTES + 1), "limit of 1,048,576 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_event_has_a_reason_and_spares_its_neighbours(event, reason):
    parsed = PARSER.parse([b'{"a": 1}', event, b'{"a": 2}'])
    assert parsed.batch["a"].to_pylist() == ["1", "2"]
    (bad,) = parsed.malformed()
    assert bad.raw == event
    assert reason in bad.reason


def test_events_at_the_limits_are_read():
    deep = b'{"x":' * MAX_DEPTH + b"1" + b"}" * MAX_DEPTH
    assert PARSER.parse([deep, b"{}".ljust(MAX_EVENT_BYTES)]).malformed_count == 0
    assert PARSER.parse([b'{"x":' + deep + b"}"]).malformed_count == 1


def test_only_the_last_malformed_events_need_be_made():
    parsed = PARSER.parse(b"x\n" * 100_000 + b"y\n")
    assert parsed.malformed_count == 100_001
    assert [bad.raw for bad in parsed.malformed(last=2)] == [b"x", b"y"]
    assert parsed.malformed(last=0) == []


def test_a_body_may_be_one_indented_event():
    parsed = PARSER.parse_body(json.dumps({"m": {"a": 1}}, indent=2).encode())
    assert (len(parsed), parsed.batch["m.a"].to_pylist()) == (1, ["1"])


def test_a_bad_item_of_an_array_is_set_apart():
    parsed = PARSER.parse_body(rb'[{"a": "],\""}, 7, {"a": oops}, {"m.a": 2}]')
    assert parsed.batch["a"].to_pylist() == ['],"', None]
    assert parsed.batch["m.a"].to_pylist() == [None, "2"]
    assert [bad.index for bad in parsed.malformed()] == [1, 2]


@pytest.mark.parametrize("body", [b'[{"a": 1}, {"a"', b"[{}}", b"[{}]\n[{}]", b"[" * 100_000])
def test_a_broken_array_is_refused_whole(body):
    with pytest.raises(BodyError, match="JSON array"):
        PARSER.parse_body(body)


@pytest.mark.parametrize("body", [b"{}\n" * 6, b"[{},{},{},{},{},{}]", b"[" + b"," * 99])
def test_a_body_of_too_many_events_is_refused(body, monkeypatch):
    monkeypatch.setattr("streammetrics.io.events.json_decoder.MAX_BODY_EVENTS", 5)
    assert len(PARSER.parse_body(b"[{},{},{},{},{}]")) == len(PARSER.parse_body(b"{}\n" * 5)) == 5
    with pytest.raises(BodyError, match="may have 5"):
        PARSER.parse_body(body)


def test_mixed_types_are_cleaned_as_in_a_file():
    labels = [1, True, "1", "yes", 1.0, 0, False, "0", None, 1]
    scores = [0.9, "0.9", "90%", 1, 9e-1, 0, "0,1", 0.1, 0.5, float("nan")]
    raw = [
        json.dumps({"Click": label, "model": {"pctr": score}}).encode()
        for label, score in zip(labels, scores, strict=True)
    ]
    names = EventParser([]).field_names(raw)
    assert names == ["Click", "model.pctr"]
    job = Job(score="model.pctr")
    state = job.new_state()
    job.update(state, EventParser(names).parse(raw).batch)
    assert (state.confusion_matrix().tolist(), state.skipped) == ([[3, 0], [0, 5]], 2)


@pytest.mark.parametrize("count", [0, 15, 16, 65_535, 65_536])
def test_a_list_is_cut_rightly_whatever_its_length_and_its_events(count):
    texts = ["é" * length for length in (0, 123, 124, 32_763, 32_764)][:count]
    texts += ["x"] * (count - len(texts))
    raw = [b'{"a":"%b"}' % text.encode() for text in texts]
    assert EventParser(["a"]).parse(raw).batch["a"].to_pylist() == texts
    with pytest.raises(TypeError, match="must be bytes"):
        EventParser(["a"]).parse([*raw, "{}"])
