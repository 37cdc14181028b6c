import pytest
from redis import Redis

from streammetrics.io.events import EventParser
from streammetrics.io.sources import SourceError, open_source
from tests.io.sources.reading import JSON, Reader, numbered
from tests.servers import free_port, redis_server, wait_until


@pytest.fixture
def stream(redis):
    return redis.new_topic()


@pytest.fixture
def reader(redis, stream):
    with Reader(lambda: open_source(redis.url(stream))) as reader:
        reader.catch_up()
        yield reader


def test_a_stream_resumes_from_its_position(redis, stream, reader):
    redis.send(stream, numbered(0, 500))
    status = reader.poll()
    assert (status.caught_up, status.lag) == ({"stream": False}, 500 - len(reader.events))
    reader.restart()
    reader.catch_up()
    assert not reader.gaps
    assert reader.events == numbered(0, 500)


def test_entries_may_be_json_or_flat_fields(redis, stream, reader):
    flat = {"label": 1, "data.score": 0.25, "blob": b"\xff", "note": '{"'}
    mixed = {"label": "no", "data": '{"score": 0.5}'}
    redis.send(stream, [b'{"label": true, "data": {"score": 1}}', flat, mixed, b"{oops"])
    reader.catch_up()
    events = EventParser(["label", "data.score"]).parse(reader.events)
    assert events.batch.to_pydict() == {
        "label": ["true", "1", "no"],
        "data.score": ["1", "0.25", "0.5"],
    }
    assert [bad.raw for bad in events.malformed()] == [b"{oops"]


@pytest.mark.parametrize(("kept", "lost"), [(0, 400), (3, 397), (300, 100), (400, 0), (402, 0)])
def test_only_unread_trimmed_entries_are_lost(redis, stream, reader, kept, lost):
    redis.send(stream, numbered(0, 5))
    reader.catch_up()
    redis.send(stream, numbered(5, 405))
    redis.client.xtrim(stream, maxlen=kept, approximate=False)
    for _ in range(2):
        reader.restart()
        reader.catch_up()
    assert (reader.lost, reader.events) == (lost, numbered(0, 5) + numbered(5 + lost, 405))


def test_an_entry_deleted_from_the_middle_is_lost(redis, stream, reader):
    redis.send(stream, numbered(0, 100))
    redis.client.xdel(stream, redis.client.xrange(stream)[50][0])
    reader.catch_up()
    assert (reader.lost, len(reader.events)) == (1, 99)


def test_a_deleted_stream_is_shown_and_its_successor_read(redis, stream, reader):
    redis.send(stream, numbered(0, 5))
    reader.catch_up()
    redis.client.delete(stream)
    reader.catch_up()
    assert "was deleted" in reader.gaps[0].description
    redis.send(stream, numbered(5, 7))
    reader.catch_up()
    assert len(reader.gaps) == 1
    assert (reader.events, reader.lost) == (numbered(0, 7), 0)


def test_an_outage_is_shown_and_survived(redis, stream, reader):
    redis.send(stream, numbered(0, 5))
    reader.catch_up()
    with redis.outage():
        status = reader.until(lambda status: not status.connected)
    assert "Cannot read" in status.error
    redis.send(stream, numbered(5, 7))
    reader.catch_up()
    assert not reader.gaps
    assert reader.events == numbered(0, 7)


def test_a_key_of_another_type_is_named(redis, stream, reader):
    redis.client.set(stream, "text")
    assert "WRONGTYPE" in reader.poll().error


def test_a_password_is_used_and_never_shown():
    with redis_server(password="hunter/2") as server:
        server.send("events", numbered(0, 2))
        url = server.url("events")
        with Reader(lambda: open_source(url.replace("//", "//:hunter%2F2@"))) as reader:
            reader.catch_up(2)
            assert reader.source.name == url
        with Reader(lambda: open_source(url, {"password": "hunter3"})) as reader:
            error = reader.poll().error
        assert "password" in error
        assert "hunter" not in error
        with pytest.raises(SourceError, match="Redis source is") as refusal:
            open_source(url.replace("//", "//:hunter/2@"))
        assert "hunter" not in str(refusal.value)
        with pytest.raises(SourceError, match="pasword"):
            open_source(url, {"pasword": "hunter2"}).open({}, JSON)


@pytest.mark.parametrize(("sent", "kept"), [(450, 50), (900, 500), (900, 900), (402, 2), (400, 0)])
def test_a_stream_made_anew_shows_what_it_lost(redis, stream, reader, sent, kept):
    redis.send(stream, numbered(0, 500), stamps=range(1, 501))
    reader.catch_up()
    redis.client.delete(stream)
    redis.send(stream, numbered(500, 500 + sent))
    redis.client.xtrim(stream, maxlen=kept, approximate=False)
    reader.restart()
    reader.catch_up()
    assert "was deleted" in reader.gaps[0].description
    assert reader.lost == sent - kept
    assert reader.events[500:] == numbered(500 + sent - kept, 500 + sent)


def test_ids_that_went_back_are_shown(redis, stream, reader):
    redis.send(stream, numbered(0, 5))
    reader.catch_up()
    redis.client.delete(stream)
    redis.send(stream, numbered(5, 7), stamps=[1, 2])
    assert "have gone back" in reader.catch_up().blocked
    redis.send(stream, numbered(7, 8))
    assert reader.catch_up(6).blocked is None


def test_writes_and_trims_between_two_commands_are_counted_exactly(
    redis, stream, reader, monkeypatch
):
    xrange, sent = Redis.xrange, []

    def racing(client, *arguments):
        if len(sent) < 3000:
            sent.extend(numbered(len(sent), len(sent) + 300))
            redis.send(stream, sent[-300:])
            redis.client.xtrim(stream, maxlen=400, approximate=False)
        return xrange(client, *arguments)

    monkeypatch.setattr(Redis, "xrange", racing)
    reader.until(lambda _: b'{"n": 2999}' in reader.events)
    reader.catch_up()
    assert 0 < reader.lost == 3000 - len(set(reader.events)) == 3000 - len(reader.events)
    assert all(gap.lost for gap in reader.gaps)


def test_a_database_number_is_not_taken_for_a_stream(redis):
    for path in ("0", "3/events"):
        with pytest.raises(SourceError, match=rf"STREAM\?db={path[0]}"):
            open_source(redis.url(path))
    redis.send("0", numbered(0, 2))
    with Reader(lambda: open_source(redis.url("0?db=0"))) as reader:
        reader.catch_up()
    assert reader.events == numbered(0, 2)


def test_a_user_who_may_only_read_can_and_another_is_told_what_to_ask_for(redis, stream):
    redis.send(stream, numbered(0, 3))
    redis.client.execute_command("ACL SETUSER", "reader", "on", ">hunter2", "+@read", "~other")
    login = {"username": "reader", "password": "hunter2"}
    with Reader(lambda: open_source(redis.url(stream), login)) as reader:
        status = reader.poll()
        assert status.denied
        assert f"Grant the user +@read +select ~{stream}" in status.error
        redis.client.execute_command("ACL SETUSER", "reader", f"~{stream}")
        reader.catch_up()
    assert reader.events == numbered(0, 3)


def test_any_node_of_a_cluster_leads_to_the_stream():
    buses = [str(free_port()) for _ in range(2)]
    options = [["--cluster-enabled", "yes", "--cluster-port", bus] for bus in buses]
    with redis_server(options=options[0]) as given, redis_server(options=options[1]) as owner:
        owner.client.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
        with Reader(lambda: open_source(given.url("events"))) as reader:
            assert "cluster's health" in reader.poll().error
            given.client.execute_command("CLUSTER", "MEET", "127.0.0.1", owner.port, buses[1])
            wait_until(lambda: b"state:ok" in owner.client.execute_command("CLUSTER", "INFO"))
            owner.send("events", numbered(0, 3))
            reader.catch_up(3)
    assert reader.events == numbered(0, 3)
