import bz2
import functools
import gzip
import itertools
import logging.handlers
import lzma
import os
import random
import shutil
import threading

import pyarrow as pa
import pytest

from streammetrics.io.events import MAX_EVENT_BYTES, EventParser
from streammetrics.io.sources import SourceError, log_file, open_source
from streammetrics.io.sources.file import FileSource
from tests.io.sources.reading import Reader, numbered

PACKERS = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lambda data: lzma.compress(data, preset=0),
}
PACKERS |= {".zst": lambda data: pa.compress(data, "zstd", asbytes=True)}
PACKERS |= {".lz4": lambda data: pa.compress(data, "lz4", asbytes=True)}


class Log:
    """A log file that is rotated as logrotate does it."""

    def __init__(self, folder):
        self.path = folder / "events.jsonl"
        self.path.touch()
        self.written, self.name_of = [], lambda n: f"events.jsonl.{n}"
        self._clock = itertools.count(1_700_000_000)

    def append(self, data, path=None):
        with (path or self.path).open("ab") as file:
            file.write(data)
        self.stamp(path or self.path)

    def stamp(self, path):
        now = next(self._clock)
        os.utime(path, (now, now))

    def write(self, count, path=None):
        events = numbered(len(self.written), len(self.written) + count)
        self.written += events
        self.append(b"".join(event + b"\n" for event in events), path)

    def old(self, n, suffix=""):
        return self.path.with_name(self.name_of(n) + suffix)

    def shift(self):
        for n, suffix in itertools.product(range(30, 0, -1), ("", *PACKERS)):
            if self.old(n, suffix).exists():
                self.old(n, suffix).rename(self.old(n + 1, suffix))

    def rename(self):
        self.shift()
        self.path.rename(self.old(1))
        self.append(b"")

    def copy(self):
        self.shift()
        shutil.copy(self.path, self.old(1))
        self.stamp(self.old(1))

    def copytruncate(self):
        self.copy()
        self.path.write_bytes(b"")

    def compress(self, suffix=".gz"):
        self.rename()
        self.old(1, suffix).write_bytes(PACKERS[suffix](self.old(1).read_bytes()))
        shutil.copystat(self.old(1), self.old(1, suffix))
        self.old(1).unlink()

    def replace(self, edit=lambda data: data, backup=None):
        """Rename a copy over the log, as rsync and `sed -i` do."""
        copy = self.path.with_name("copy")
        self.append(edit(self.path.read_bytes()), copy)
        if backup:
            self.path.replace(self.path.with_name(self.path.name + backup))
        copy.replace(self.path)


@pytest.fixture
def log(tmp_path):
    return Log(tmp_path)


@pytest.fixture
def reader(log):
    with Reader(lambda: open_source(str(log.path))) as reader:
        reader.catch_up()
        yield reader


def test_a_half_written_line_waits_through_a_restart(log, reader):
    log.append(b'{"n": 0}\n{"m": {"n": 1}')
    assert reader.catch_up().lag == 14
    reader.restart()
    reader.catch_up()
    assert reader.events == [b'{"n": 0}']
    log.append(b"}")
    reader.catch_up()
    assert reader.events[1:] == [b'{"m": {"n": 1}}']
    reader.restart()
    log.append(b'\n{"n": 2}\n')
    assert reader.catch_up().lag == 0
    assert reader.events[2:] == [b'{"n": 2}']


@pytest.mark.parametrize("down", [False, True])
@pytest.mark.parametrize("times", [1, 3])
@pytest.mark.parametrize("rotate", [Log.rename, Log.copytruncate, Log.compress])
def test_rotation_loses_and_repeats_nothing(log, reader, rotate, times, down):
    log.write(5)
    reader.catch_up()
    if down:
        reader.source.close()
    for _ in range(times):
        log.write(3)
        rotate(log)
    log.write(20)
    if down:
        reader.restart()
    reader.catch_up()
    assert (reader.events, len(reader.gaps)) == (log.written, 0)


@pytest.mark.parametrize("seed", range(40))
def test_any_order_of_writes_rotations_polls_and_restarts(log, reader, seed, monkeypatch):
    chance = random.Random(seed)
    monkeypatch.setattr(log_file, "READ_BYTES", chance.choice([64, 1000, 100_000]))
    compress = functools.partial(log.compress, chance.choice([*PACKERS]))
    for _ in range(60):
        action = chance.choices(["write", "rotate", "poll", "restart"], [5, 2, 8, 2])[0]
        if action == "write":
            log.write(chance.choice([1, 2, 150]))
        elif action == "rotate":
            chance.choice([log.rename, log.copytruncate, compress, log.replace])()
        elif action == "poll":
            reader.poll(0)
        else:
            reader.restart()
    for _ in range(2000):
        if reader.poll(0).caught_up["file"]:
            break
    assert reader.events == log.written


def test_a_rotating_logger_running_beside_the_reader(tmp_path):
    path = tmp_path / "events.jsonl"
    handler = logging.handlers.RotatingFileHandler(path, maxBytes=3000, backupCount=40)
    events = numbered(0, 5000)

    def write():
        for event in events:
            handler.emit(logging.makeLogRecord({"msg": event.decode()}))
        handler.close()

    with Reader(lambda: FileSource(path, settle=0)) as reader:
        reader.catch_up()
        writer = threading.Thread(target=write)
        writer.start()
        while writer.is_alive():
            reader.poll(0)
        reader.catch_up()
    assert reader.events == events


def test_a_writer_may_go_on_with_the_renamed_file(log, reader):
    log.write(2)
    reader.catch_up()
    log.rename()
    reader.catch_up()
    log.write(2, log.old(1))
    log.write(2)
    reader.catch_up()
    assert reader.events == log.written


@pytest.mark.parametrize("already", [0, 3])
def test_a_read_between_the_copy_and_the_truncation_repeats_nothing(log, reader, already):
    log.write(already)
    reader.catch_up()
    log.write(3)
    log.copy()
    log.write(2)
    reader.catch_up()
    log.path.write_bytes(b"")
    log.write(2)
    reader.catch_up()
    assert reader.events == log.written


def test_the_same_lines_in_a_new_file_are_new_events(log, reader):
    for _ in range(2):
        log.append(b'{"n": 0}\n')
        reader.catch_up()
        log.rename()
        reader.restart()
    assert reader.events == [b'{"n": 0}'] * 2


@pytest.mark.parametrize("name", ["events.{}.jsonl", "events-{}.jsonl", "events.jsonl-{}"])
def test_other_names_for_rotated_files(log, reader, name):
    log.name_of = name.format
    log.write(2)
    reader.catch_up()
    for _ in range(3):
        log.write(2)
        log.rename()
    reader.restart()
    reader.catch_up()
    assert reader.events == log.written


def test_older_logs_backups_and_other_feeds_are_not_read(log):
    log.append(b'{"old": 1}\n')
    log.rename()
    log.write(2)
    with Reader(lambda: open_source(str(log.path))) as reader:
        reader.catch_up()
        shutil.copy(log.path, log.path.with_suffix(".jsonl.bak"))
        log.write(2)
        log.copytruncate()
        log.append(b'{"other": 1}\n', log.path.with_name("events-2.jsonl"))
        log.write(2)
        reader.catch_up()
    assert reader.events == log.written


def test_a_truncation_with_no_copy_is_shown(log, reader):
    log.write(3)
    reader.catch_up()
    log.path.write_bytes(b"")
    log.write(9)
    reader.catch_up()
    assert (reader.events, len(reader.gaps)) == (log.written, 1)
    assert "no rotated copy" in reader.gaps[0].description


def test_a_damaged_archive_does_not_stop_the_feed(log, reader):
    log.write(3)
    reader.catch_up()
    reader.source.close()
    log.compress()
    log.old(1, ".gz").write_bytes(log.old(1, ".gz").read_bytes()[:15])
    log.write(2)
    reader.restart()
    reader.catch_up()
    assert reader.gaps
    assert reader.events == log.written


def test_a_log_that_moved_to_another_disk_resumes(log, reader):
    log.write(3)
    reader.catch_up()
    shutil.copy(log.path, log.path.with_name("moving")).replace(log.path)
    log.write(3)
    reader.restart()
    reader.catch_up()
    assert reader.events == log.written


def test_an_endless_line_is_one_malformed_event(log, reader):
    log.append(b'{"n": "' + b"x" * 20_000_000 + b'"}\n')
    log.write(1)
    reader.catch_up()
    reader.restart()
    reader.catch_up()
    (bad,) = EventParser(["n"]).parse(reader.events).malformed()
    assert "longer than the limit" in bad.reason
    assert len(bad.raw) <= MAX_EVENT_BYTES + log_file.READ_BYTES + 1
    assert reader.events[1:] == log.written


def test_a_missing_file_is_shown_and_awaited(tmp_path):
    with Reader(lambda: open_source(str(tmp_path / "events.jsonl"))) as reader:
        status = reader.poll()
        assert not status.connected
        assert "events.jsonl: No such file" in status.error
        log = Log(tmp_path)
        log.write(2)
        assert reader.catch_up().connected
    assert reader.events == log.written


def test_what_cannot_be_followed_is_refused(tmp_path):
    with pytest.raises(SourceError, match="not a regular file"):
        open_source(str(tmp_path))
    with pytest.raises(SourceError, match="streammetrics report"):
        open_source("scores.CSV")
    with pytest.raises(SourceError, match="no amqp:// source"):
        open_source("amqp://127.0.0.1/events")


@pytest.mark.parametrize("down", [False, True])
@pytest.mark.parametrize("backup", [None, ".bak"])
@pytest.mark.parametrize(
    "edit",
    [
        lambda data: data,
        lambda data: data.partition(b"\n")[2],
        lambda data: data.replace(b'{"n": 50}', b'{"n": 50, "checked": true}'),
    ],
    ids=["same", "first line removed", "a line lengthened"],
)
def test_a_longer_copy_renamed_over_the_log_is_read_on(log, reader, edit, backup, down):
    for _ in range(4):
        log.write(1000)
        reader.catch_up()
        log.replace(edit, backup)
        if down:
            reader.restart()
    reader.catch_up()
    assert (reader.events, reader.gaps) == (log.written, [])


def test_a_line_that_one_copy_begins_and_the_next_ends_is_one_event(log, reader):
    log.append(b'{"n": 0}\n{"n"')
    reader.catch_up()
    log.replace(lambda data: data + b": 1}\n")
    reader.catch_up()
    assert reader.events == numbered(0, 2)


def test_a_writer_may_go_on_with_the_file_that_was_replaced(log, reader):
    log.write(200)
    reader.catch_up()
    with log.path.open("ab") as writer:
        log.replace()
        writer.write(b'{"n": 200}\n')
    reader.catch_up()
    log.append(b'{"n": 201}\n')
    reader.catch_up()
    assert (reader.events, reader.gaps) == (numbered(0, 202), [])


@pytest.mark.parametrize("read_first", [False, True])
@pytest.mark.parametrize("suffix", PACKERS)
def test_every_compression_is_read_after_downtime(log, suffix, read_first, monkeypatch):
    monkeypatch.setattr(log_file, "READ_BYTES", 5000)
    log.append(b'{"old": 1}\n')
    log.compress(suffix)
    log.write(1000)
    with Reader(lambda: open_source(str(log.path))) as reader:
        if read_first:
            reader.catch_up()
        reader.source.close()
        for _ in range(3):
            log.write(1000)
            log.compress(suffix)
        log.write(1000)
        reader.restart()
        reader.catch_up()
    assert (reader.events, reader.gaps) == (log.written, [])


@pytest.mark.parametrize("suffix", [*PACKERS, ".zip"])
def test_an_archive_that_cannot_be_read_is_one_gap_through_restarts(log, reader, suffix):
    for n in (2, 1):
        log.append(PACKERS.get(suffix, bytes)(b'{"n": 0}\n' * 9)[:20], log.old(n, suffix))
    log.write(2)
    for _ in range(2):
        reader.restart()
        reader.catch_up()
    assert (reader.events, len(reader.gaps)) == (log.written, 2)
