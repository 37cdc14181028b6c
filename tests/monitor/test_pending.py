"""The join's rows in the store, against dicts."""

import errno
import sqlite3
import tempfile
from contextlib import closing, suppress
from copy import deepcopy

import numpy as np
import pytest

from streammetrics.monitor import blocks, id_index, pending, removal
from streammetrics.monitor.metadata import Metadata
from streammetrics.monitor.pending import JoinTables, StoredRows
from streammetrics.monitor.store import Store, is_disk_full, one
from streammetrics.streams.join_rules import AMENDABLE, NO_LABEL, PENDING, UNOBSERVABLE
from streammetrics.streams.stored import objects
from streammetrics.streams.watermark import FOREVER, NEVER

KEYS = objects(["a", "b", None, 7, ("uk", 1), "\ud800"])


class Rollback(Exception):
    pass


@pytest.fixture
def store(tmp_path):
    with closing(Store(tmp_path)) as opened:
        opened.writer.execute("pragma synchronous = off")
        yield opened


def prints(names):
    """Every pair of names shares the word that the index goes by."""
    names = np.asarray(names, np.uint64)
    return np.column_stack(((names >> 1) * np.uint64(0x9E3779B97F4A7C15), names))


def carried(names):
    return {"y_score": np.column_stack((names / 7, -names / 7)), "key": KEYS[names % len(KEYS)]}


def insert(rows, names, times, stage=PENDING):
    stages = np.broadcast_to(np.uint8(stage), len(names)).copy()
    return rows.insert(prints(names), times, stages, carried(names))


def assert_rows(marks, columns, expected):
    """Each row is its name, time, stage, label and label time."""
    names, *fields = np.array(expected, np.int64).reshape(-1, 5).T
    assert [each.tolist() for each in marks] == [each.tolist() for each in fields]
    for name, column in carried(names).items() if expected else ():
        assert columns[name].tolist() == column.tolist()


def take_step(rows, held, parked, random, now, spread):
    names = random.integers(max(now - 500, 0), now + 300, random.choice([1, 5, 200]))
    times = now + random.integers(-spread, spread + 1, len(names))
    stretch = start, end = NEVER if random.random() < 0.6 else now - 600, now - 300
    in_order = sorted(held.values(), key=lambda row: row[1])
    match random.integers(9):
        case 0 | 1 | 2:
            stages = random.choice([PENDING] * 9 + [UNOBSERVABLE], len(names))
            is_new = insert(rows, names, times, stages)
            for name, time, stage, new in zip(names, times, stages, is_new, strict=True):
                assert new == (name not in held)
                held.setdefault(name, [name, time, stage, NO_LABEL, NEVER])
        case 3:
            found, marks = rows.find(prints(names))
            assert (found >= 0).tolist() == [name in held for name in names]
            own, expected = found[found >= 0], [held[name] for name in names[found >= 0]]
            assert_rows([each[own] for each in marks], rows.columns_of(own), expected)
            for row, each in zip(own, expected, strict=True):
                marks.label[row], marks.label_time[row] = each[3:] = random.integers(3), now
            rows.save(marks)
        case 4:
            expected = [row for row in in_order if row[2] == PENDING and row[1] <= now - 100]
            for marks, columns in rows.due(now - 100):
                assert_rows(marks, columns, released := expected[: len(marks.time)])
                for row in released:
                    row[2] = AMENDABLE
            assert not expected or expected[0][2] == AMENDABLE
        case 5:
            expected = [row for row in in_order if row[2] == AMENDABLE and start <= row[1] < now]
            place = start, -1
            for first in range(0, len(expected) + 1, 150):
                marks, columns, place = rows.released(place, now, 150)
                assert_rows(marks, columns, expected[first : first + 150])
        case 6:
            stage = random.choice([PENDING, AMENDABLE, AMENDABLE, UNOBSERVABLE])
            gone = [row[0] for row in in_order if row[2] == stage and start <= row[1] < end]
            assert rows.drop(stage, stretch, is_bounded=False) == len([*map(held.pop, gone)])
            gone = [each for each in parked if start <= each[1] < end]
            assert rows.count_labels(stretch) == rows.drop_labels(stretch, False) == len(gone)
            parked[:] = [each for each in parked if each not in gone]
        case 7:
            names, labels = names // 8, random.integers(3, size=len(names))
            rows.park(prints(names), times, labels)
            parked += zip(names.tolist(), times.tolist(), labels.tolist(), strict=True)
        case 8:
            names = np.unique(names // 8)[::2].tolist()
            expected = [(at, *p[1:]) for at, n in enumerate(names) for p in parked if p[0] == n]
            assert [*zip(*rows.claim(prints(names)), strict=True)] == expected
            parked[:] = [each for each in parked if each[0] not in names]
    waiting = [row[1] for row in held.values() if row[2] == PENDING]
    assert rows.oldest_pending() == min(waiting, default=FOREVER)


@pytest.mark.parametrize(("spread", "serial"), [(0, 0), (40, 2**32 - 20_000), (2000, 0)])
def test_it_holds_what_dicts_do_through_rollbacks_and_restarts(store, monkeypatch, spread, serial):
    for module, name, value in [
        (blocks, "_BLOCK_BYTES", 700),
        (blocks, "_SCANNED_BLOCKS", 16),
        (blocks, "MAX_BLOCKS", 32),
        (id_index, "_MIN_SLOTS", 4),
        (id_index, "_MAX_MEMORY_SLOTS", 32),
        (pending, "MAX_ROWS", 300),
    ]:
        monkeypatch.setattr(module, name, value)
    random, saved = np.random.default_rng(spread), ({}, [], Metadata(serial=serial))
    for turn in range(70):
        if turn % 30 == 0:
            tables = JoinTables.open(store.writer, 1)
        held, parked, metadata = state = deepcopy(saved)
        with suppress(Rollback), store.writing():
            tables.free_space()
            for _ in range(4):
                take_step(
                    StoredRows(tables, metadata, 1000), held, parked, random, 30 * turn, spread
                )
            if random.random() < 0.2:
                raise Rollback
            saved = state


def test_single_predictions_share_blocks(store):
    tables, metadata = JoinTables.open(store.writer, 1), Metadata()
    for name in np.arange(350)[:, None]:
        with store.writing():
            insert(StoredRows(tables, metadata, 1000), name, name)
    assert one(store.writer, "select count(*) from blocks") == 2


def test_one_id_may_have_very_many_parked_labels(store):
    rows, order = StoredRows(JoinTables.open(store.writer, 1), Metadata(), 1000), np.arange(200_000)
    with store.writing():
        rows.park(prints(0 * order), -order, order)
        assert (rows.claim(prints([0]))[2] == order).all()


def test_a_disk_too_full_for_the_index_loses_nothing(store, monkeypatch):
    def refuse(**options):
        raise OSError(errno.ENOSPC, "No space left on device")

    tables, names = JoinTables.open(store.writer, 1), np.arange(200_000)
    with store.writing():
        insert(rows := StoredRows(tables, Metadata(), 1000), names[:100], names[:100])
    with monkeypatch.context() as patch, pytest.raises(sqlite3.OperationalError) as caught:
        patch.setattr(id_index, "_MAX_MEMORY_SLOTS", 4096)
        patch.setattr(tempfile, "TemporaryFile", refuse)
        with store.writing():
            insert(rows, names, names)
    assert is_disk_full(caught.value)
    with store.writing():
        assert (insert(rows, names, names) == (names >= 100)).all()


def test_a_prediction_takes_under_60_bytes_and_gives_them_back(store, monkeypatch):
    monkeypatch.setattr(id_index, "_MAX_MEMORY_SLOTS", 2**14)
    tables, names = JoinTables.open(store.writer, 1), np.arange(400_000)

    def measure():
        store.free_log()
        return store.nbytes + tables.index_bytes

    with store.writing():
        rows = StoredRows(tables, Metadata(), 1000)
        for part in np.split(names, 20):
            columns = carried(part) | {"y_score": part / 7}
            rows.insert(prints(2 * part), part, np.full(len(part), PENDING, np.uint8), columns)
    assert 40 < measure() / len(names) < 60
    with store.writing():
        assert rows.drop(PENDING, (NEVER, FOREVER), is_bounded=False) == len(names)
    with store.writing():
        tables.free_space()
    while removal.purge_some(store):
        pass
    assert measure() / len(names) < 4
    assert one(store.writer, "select count(*) from dictionary") == 0
