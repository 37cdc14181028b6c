"""One feed's raw events on their way into a state, with the invalid ones kept as dead letters."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, pairwise
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..core.columns import factorize
from ..core.errors import InputError
from ..core.layout import Ints
from ..core.threads import even_parts, in_parallel, thread_count
from ..io.columns import dates, names, nested, values
from ..io.columns.arrays import mask
from ..io.event_formats import FORMATS, new_decoder
from ..io.events import BodyError, DecodedEvents, Decoder
from ..io.job import Cleaned, Job, Role
from ..io.job.roles import named_columns
from ..streams.times import LATEST
from .config import ConfigError, Model
from .notices import MAX_DEAD_LETTERS
from .skips import MAX_FIELDS, explain_skip, missing_rows

MAX_NAME = 1000  # characters
_SAMPLE = 100  # events whose fields are looked at together
_OPTIONAL = (
    "by",
    "where",
    "weight",
    "observable",
)  # an event may lack these, so they need not be seen
_KEYS = ("by", "where")
_INPUT_ERRORS = (ValueError, TypeError, OverflowError, pa.ArrowException)
_TRIES, _PARTS = 3, 16
_BYTES_PER_THREAD = 1 << 19
_SHORT_BODY = 1 << 13  # bytes
_read_items = msgspec.json.Decoder(list[msgspec.Raw]).decode
_read_value = msgspec.json.Decoder(msgspec.Raw).decode

Rejections = Sequence[tuple[int, Exception | str]]  # rows, each with its fault


class Parsed(NamedTuple):
    """Without `fields`, none could be found, and `problem` says why."""

    events: DecodedEvents
    fields: dict[str, str]
    cleaned: Cleaned | None = None  # unless that is still to do, or some event is bad
    problem: str = ""
    timestamps: Ints | None = None  # a broker's time for each row of the events' batch


class Outcome(NamedTuple):
    """`times` are of the events taken. `dead_letters` are the last few: place, reason, event.

    Some of those taken are `skipped`, for a missing value.
    """

    times: Ints
    rejected: int
    dead_letters: list[tuple[int, str, bytes]]
    rejected_rows: list[int]  # and those that `where` left out
    skipped: int
    skip_reasons: list[str]


class Pooled(NamedTuple):
    """Bodies that were counted as one. Each had `sizes` events, and all were accepted."""

    parsed: Parsed
    outcome: Outcome
    sizes: list[int]


def _split_body(body: bytes) -> list[msgspec.Raw]:
    """Each is whole JSON, so that no body can run into the next. Raises ValueError."""
    if body.startswith(b"["):
        return _read_items(body)
    return [_read_value(line) for line in body.split(b"\n") if line]


def _job_of(model: Model, feed: str, header: Iterable[str]) -> Job:
    job = dataclasses.replace(model.job, time=model.time, header=(*{*header},))
    return job.for_feed(feed, model.join)


def _decoder_of(model: Model, feed: str) -> Decoder:
    (name, settings), read = model.format_of(feed), model.feeds.get(feed)
    decoder = new_decoder(name, settings)
    if read and "://" not in read.source and not FORMATS[name].lines_title:
        raise ConfigError(
            f"The format {name!r} is for Kafka and Redis, but {read.source} is read by lines. "
            "For an Avro file, run: streammetrics report FILE"
        )
    return decoder


def read_roles(model: Model, feed: str, header: Iterable[str] = ()) -> dict[str, Role]:
    """What is read from a feed's events, which have these fields."""
    roles = _job_of(model, feed, header).roles()
    if not model.time:
        roles.pop("time", None)
    if feed == "predictions" and model.join and model.join.observable:
        roles["observable"] = Role("observable", model.join.observable)
    return roles


class Intake:
    """The first events that have the job's fields settle how those are named."""

    def __init__(self, model: Model, feed: str, fields: dict[str, str]) -> None:
        self.job = _job_of(model, feed, fields.values())
        self.fields = fields
        self.tally: Counter[str] = Counter(left_out=0, rounded_scores=0)  # since this process began
        self._roles = read_roles(model, feed, fields.values())
        self._names = [
            name
            for name, role in self._roles.items()
            if role.type in ("binary", "class") or role.setting == "by"
        ]
        needed = (name for name, role in self._roles.items() if role.setting not in _OPTIONAL)
        self._needed = [*dict.fromkeys(name.partition("[")[0] for name in needed if name != "id")]
        self.decoder = _decoder_of(model, feed).select([*fields.values()])
        self._finding = threading.Lock()
        self._label_remedy = (
            "If the wrong negative label was learnt, set negative_label and start afresh with "
            f"DELETE /api/models/{model.name}."
        )

    def unseen(self, parsed: Parsed, so_far: list[str] | None) -> list[str]:
        """The key roles that neither these events nor any before them had a value for."""
        if so_far is None:
            so_far = [name for name, role in self._roles.items() if role.setting in _KEYS]
        batch = parsed.events.batch
        return [name for name in so_far if batch[self.fields[name]].null_count == len(batch)]

    def parse(self, events: bytes | list[bytes], timestamps: Sequence[int] = ()) -> Parsed:
        """The part of the work that is safe on any thread. `timestamps` are a `Piece`'s."""
        parsed = self._parse_with(lambda: self.decoder.parse(events), clean=True)
        if not timestamps:
            return parsed
        return parsed._replace(
            timestamps=1000 * parsed.events.of_rows(np.array(timestamps, np.int64))
        )

    def read_times(self, parsed: Parsed) -> Ints:
        """Each row's time, or 0 where it has no valid one. Safe on any thread."""
        if parsed.cleaned and "time" in parsed.cleaned:
            return parsed.cleaned["time"].view(np.int64)
        batch = parsed.events.batch
        times = np.zeros(len(batch), np.int64)
        if "time" not in parsed.fields:
            return times if parsed.timestamps is None else parsed.timestamps

        def read(rows: Ints) -> None:
            column = batch.column(parsed.fields["time"]).take(rows)
            times[rows] = dates.parse_times(column, self.job.time_format)

        deque(self._add_valid(read, np.arange(len(batch)), parsed.events), maxlen=0)
        return times

    def count_short(self, bodies: list[bytes], state: Any, wall: int) -> Pooled | None:
        """Count short bodies as one, since a body has a fixed cost, unless any has a fault."""
        is_short = len(bodies) > 1 and max(map(len, bodies)) <= _SHORT_BODY
        if is_short and self.fields and not self.job.conditions:
            with contextlib.suppress(RecursionError, *_INPUT_ERRORS):
                split = [*map(_split_body, bodies)]
                events = self.decoder.parse_body(msgspec.json.encode([*chain(*split)]))
                cleaned = self._clean(events.batch)
                if len(events) and not (events.malformed_count or self._find_missing(cleaned)):
                    times = self._add(cleaned, np.full(len(events), wall), state)
                    outcome = self._outcome(events, times, [], {})
                    return Pooled(Parsed(events, self.fields), outcome, [*map(len, split)])
        return None

    def parse_bodies(self, bodies: list[bytes]) -> list[Parsed | BodyError]:
        """Their clients are all waiting, so the cores are free. The first events go in order."""
        worth = sum(map(len, bodies)) // _BYTES_PER_THREAD if self.fields else 1
        count = max(1, min(worth, len(bodies), thread_count()))
        parts = [bodies[part] for part in even_parts(len(bodies), count)]
        return [*chain(*in_parallel(lambda part: [*map(self._parse_body, part)], parts))]

    def _parse_body(self, body: bytes) -> Parsed | BodyError:
        try:
            return self._parse_with(lambda: self.decoder.parse_body(body), clean=False)
        except BodyError as refusal:
            return refusal

    def _parse_with(self, parse: Callable[[], DecodedEvents], clean: bool) -> Parsed:
        with self._finding:
            if not self.fields and (problem := self._find_fields(events := parse())):
                return Parsed(events, {}, problem=problem)
        parsed = Parsed(parse(), self.fields)
        if clean and not self.job.conditions:
            with contextlib.suppress(*_INPUT_ERRORS):
                return parsed._replace(cleaned=self._clean(parsed.events.batch))
        return parsed

    def _find_fields(self, events: DecodedEvents) -> str | None:
        problem, tried, rows = "", None, len(events) - events.malformed_count
        for start in range(0, rows, _SAMPLE):
            sample = [events.raw(row) for row in range(start, min(start + _SAMPLE, rows))]
            if (header := self.decoder.field_names(sample)) != tried:
                taken = named_columns(self._roles.values(), header)
                try:
                    fields = {
                        n: _find_field(role, header, taken) for n, role in self._roles.items()
                    }
                except names.UnmatchedColumnError as error:
                    problem, tried = problem or error.message_for("field", "a name"), header
                else:
                    self.decoder, self.fields = self.decoder.select([*fields.values()]), fields
                    self.job = dataclasses.replace(self.job, header=tuple(header))
                    return None
        return str(problem) or "There are no events."

    def _clean(self, batch: pa.RecordBatch) -> Cleaned:
        columns = {role: batch.column(name) for role, name in self.fields.items()}
        columns |= {role: _truncate(columns[role]) for role in self._names}
        flags = columns.pop("observable", None)
        time = columns.pop("time", None)
        cleaned = self.job.clean(columns)
        if time is not None:
            cleaned["time"] = dates.parse_times(time, self.job.time_format).view("M8[us]")
        if flags is not None:
            cleaned["observable"] = values.labels(
                values.as_text(flags, "observable").fill_null("1"), None, "observable"
            )
        return cleaned

    def _add(self, cleaned: Cleaned, default_times: Ints, state: Any) -> Ints:
        """`default_times` are the times of events that have no field for it."""
        times = cleaned["time"] if "time" in cleaned else default_times.view("M8[us]")
        self.job.count(state, cleaned | {"time": times})
        self.tally["rounded_scores"] += cleaned.rounded
        return times.view(np.int64)

    def count_together(self, several: list[Parsed], state: Any, wall: int) -> list[Outcome]:
        """`count` for each, but as one batch if all are valid: a batch has a fixed cost."""
        if len(several) > 1 and all(each.fields for each in several) and not self.job.conditions:
            batches = [each.events.batch for each in several]
            with contextlib.suppress(*_INPUT_ERRORS):
                whole = pa.concat_batches(batches)
                cleaned, edges = self._clean(whole), np.cumsum([0, *map(len, batches)])
                missing = self._find_missing(cleaned)
                times = self._add(cleaned, np.full(len(whole), wall), state)
                return [
                    self._outcome(
                        each.events,
                        times[start:stop],
                        [],
                        {
                            name: rows[(start <= rows) & (rows < stop)] - start
                            for name, rows in missing
                        },
                    )
                    for each, (start, stop) in zip(several, pairwise(edges), strict=True)
                ]
        return [self.count(each, state, wall) for each in several]

    def count(self, parsed: Parsed, state: Any, wall: int) -> Outcome:
        """Add every event that the state takes."""
        events, times = parsed.events, [np.empty(0, np.int64)]
        size = len(events) - events.malformed_count
        timestamps = np.full(size, wall)
        missing: dict[str, Ints] = {}
        if parsed.timestamps is not None:
            np.copyto(
                timestamps,
                parsed.timestamps,
                where=(parsed.timestamps > 0) & (parsed.timestamps < LATEST),
            )

        def add_rows(rows: Ints) -> None:
            if len(rows) < size:
                cleaned = self._clean(events.batch.take(rows))
            else:
                cleaned = parsed.cleaned or self._clean(events.batch)
            found = self._find_missing(cleaned)
            times.append(self._add(cleaned, timestamps[rows], state))
            for name, own in found:
                missing[name] = np.append(missing.get(name, own[:0]), rows[own])

        if not parsed.fields:
            last = range(size)[-MAX_DEAD_LETTERS:]
            return self._outcome(events, times[0], [(row, parsed.problem) for row in last], {})
        is_kept = np.ones(size, bool)
        if self.job.conditions:
            is_kept = self.job.select(
                {f: events.batch[self.fields[f]] for f in self.job.conditions}
            )
        rejections = self._add_valid(add_rows, np.flatnonzero(is_kept), events)
        in_order = sorted(rejections, key=lambda r: r[0])
        outcome = self._outcome(events, np.concatenate(times), in_order, missing)
        left_out = np.flatnonzero(~is_kept).tolist()
        self.tally["left_out"] += len(left_out)
        return outcome._replace(
            rejected=outcome.rejected - len(left_out),
            rejected_rows=sorted(outcome.rejected_rows + left_out),
        )

    def _find_missing(self, cleaned: Cleaned) -> list[tuple[str, Ints]]:
        """Each needed argument that some rows lack, with those rows."""
        found = [(name, missing_rows(cleaned[name])) for name in self._needed if name in cleaned]
        return [(name, rows) for name, rows in found if len(rows)]

    def _explain_skip(self, name: str, rows: Ints, events: DecodedEvents) -> str:
        roles = [role for role in self._roles if role.partition("[")[0] == name]
        row, count = int(rows[-1]), len(rows)
        present = self.decoder.field_names([events.raw(row)])
        role = next((r for r in roles if not events.batch[self.fields[r]][row].is_valid), roles[0])
        return explain_skip(self._roles[role], self.fields[role], count, present, self.fields)

    def _outcome(
        self, events: DecodedEvents, taken: Ints, rejections: Rejections, missing: dict[str, Ints]
    ) -> Outcome:
        dead_letters = [
            (events.index(row), self._reason(error, events.batch, row), events.raw(row))
            for row, error in rejections[-MAX_DEAD_LETTERS:]
        ]
        dead_letters += [
            (bad.index, bad.reason, bad.raw) for bad in events.malformed(MAX_DEAD_LETTERS)
        ]
        missing = {name: rows for name, rows in missing.items() if len(rows)}
        return Outcome(
            taken,
            len(events) - len(taken),
            sorted(dead_letters),
            [row for row, _ in rejections],
            len(np.unique(np.concatenate([*missing.values()]))) if missing else 0,
            [self._explain_skip(name, rows, events) for name, rows in missing.items()],
        )

    def _add_valid(
        self, add: Callable[[Ints], None], rows: Ints, events: DecodedEvents
    ) -> Iterator[tuple[int, Exception]]:
        """Add rows in their order, and yield those that are rejected.

        An error names one row. After a few, the rest are split, so that the work stays linear.
        """
        for _ in range(_TRIES):
            try:
                return add(rows) if len(rows) else None
            except _INPUT_ERRORS as error:
                position = 0 if len(rows) == 1 else getattr(error, "position", None)
                if position is None:
                    break
                error.__traceback__ = error.__context__ = None  # they would hold the whole batch
                alike = self._find_same_fault(error, events.batch, rows, position)
                yield from ((row, error) for row in rows[alike].tolist())
                rows = rows[~alike]
        for part in np.array_split(rows, _PARTS):
            yield from self._add_valid(add, part, events)

    def _find_same_fault(
        self, error: Exception, batch: pa.RecordBatch, rows: Ints, position: int
    ) -> np.ndarray:
        """A rejected row and those with its fault, or its text: a broken feed has many."""
        if (marked := getattr(error, "rows", None)) is not None and len(marked) == len(rows):
            return marked
        field = getattr(error, "field", "")
        if field not in self._roles:
            return np.arange(len(rows)) == position
        # A number may be invalid for how it stands to another, as positives do to their trials.
        numbers = [name for name, role in self._roles.items() if role.type == "number"]
        alike = np.ones(len(rows), bool)
        for name in numbers if field in numbers else [field]:
            codes, _ = factorize(batch.column(self.fields[name]).take(rows), name)
            alike &= codes == codes[position]
        return alike

    def _reason(self, error: Exception | str, batch: pa.RecordBatch, row: int) -> str:
        if not isinstance(error, InputError):
            return str(error)
        if (field := self.fields.get(error.field)) and error.rows is not None:
            text, error = batch[field][row].as_py(), error.at(None)  # its value is another row's
            is_parsed = isinstance(text, str) and not isinstance(error.value, str)
            error.value = values.parse_label(text) if is_parsed else text
        parts = [own for role, own in self.fields.items() if role.startswith(f"{error.field}[")]
        place = f"The row of {', '.join(map(repr, parts[:MAX_FIELDS]))}" if parts else None
        reason = str(error.message_at(place or repr(field or error.field)))
        return f"{reason} {self._label_remedy}" if error.setting == "pos_label" else reason


def _truncate(names: pa.Array) -> pa.Array:
    """A slice's or a class's name is stored again in every window, so it must be short."""
    if not pa.types.is_string(names.type):
        is_number = values.is_numeric(names.type)
        return names if is_number else _truncate(values.as_text(names, "name").cast(pa.string()))
    ends = np.frombuffer(names.buffers()[1], np.int32, len(names) + 1, 4 * names.offset)
    is_long = np.diff(ends) > MAX_NAME  # in bytes, of which a character has at least one
    if not is_long.any():
        return names
    rows = mask(is_long)
    short = [_shorten(name) for name in names.filter(rows).to_pylist()]
    return pc.replace_with_mask(names, rows, pa.array(short, pa.string()))


def _shorten(name: str | None) -> str | None:
    """A digest of the whole name keeps apart those that start alike."""
    if name is None or len(name) <= MAX_NAME:
        return name
    digest = "~" + hashlib.sha256(name.encode()).hexdigest()[:16]
    return name[: MAX_NAME - len(digest)] + digest


def _find_field(role: Role, header: list[str], taken: Sequence[int]) -> str:
    try:
        return header[role.find(header, taken)]
    except names.ColumnError:
        if part := nested.find_parts(header, [role.wanted]).get(role.wanted or ""):
            return f"{header[part.column]}.{part.path}"
        if role.setting in _OPTIONAL and role.wanted:
            return role.wanted
        raise
