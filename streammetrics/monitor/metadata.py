"""A model's metadata, which is saved with every checkpoint, and the check for a changed job."""

from __future__ import annotations

import ast
from dataclasses import replace
from typing import Any

import msgspec

from ..core.names import normalize_name
from ..core.report import jsonable
from ..io.job import Job
from ..io.spec import JoinSpec, given
from ..streams.times import duration, format_duration
from ..streams.watermark import NEVER
from . import store
from .clocks import wall_time
from .config import Model
from .errors import ModelChanged
from .label_pace import Pace
from .slice_fields import FieldChange

RECENT_EVENTS = 1000
_FIRST_DEFAULTS = {"score_type": "probability", "max_bins": 16384, "negative_sampling_rate": 1.0}
_KEY = "ledger"  # in the table `saved`


class FeedMetadata(msgspec.Struct):
    fields: dict[str, str] = {}  # the field that was found for each role
    positions: dict[str, dict[str, Any]] = {}  # by the identity of each source that it has read
    parts_left: int = 0  # of the read before `positions`, which wait in the store
    clocks: dict[str, list[int]] = {}  # watermarks by partition, as `Watermark` dumps them
    unseen: list[str] = []  # slice roles whose field no event has had
    received: int = 0
    rejected: int = 0
    skipped: int = 0  # for a missing value, also in senders' states
    last_skip: str | None = None  # which field was missing, and the remedy
    last_rejection: str | None = None
    lost: int = 0
    gaps: int = 0  # times that its source lost events, also in unknown number
    last_gap: str | None = None
    repeated_requests: int = 0
    heard: int = NEVER  # when its last event arrived
    rejected_share: float = 0.0  # of about its last `RECENT_EVENTS`

    def note(self, received: int, rejected: int, wall: int) -> None:
        earlier = min(self.received, RECENT_EVENTS)
        self.rejected_share = (earlier * self.rejected_share + rejected) / (earlier + received)
        self.received += received
        self.rejected += rejected
        self.heard = wall


class ArrivalsMetadata(msgspec.Struct):
    """How a joined model stands with the predictions that still wait. See `Arrivals`."""

    step: int  # of the series of labels
    age: int  # at which a step is judged early
    gaps: list[tuple[int, int]] = []  # steps that lack some of their predictions
    closed: int = NEVER  # the windows before this have been judged on arrival
    judged: int = NEVER  # the steps before this have been judged early
    estimated: int = NEVER  # the same, on estimates of their final metrics
    final: int = NEVER  # and those before this are final
    oldest: int = NEVER  # the time of the first prediction
    newest: int = NEVER  # and of the latest that is believed
    labels_until: int = NEVER  # the time of the newest labels that every partition has reached
    counted_until: int = NEVER  # the same, when no label was last left in the log
    logged: list[int] = []  # the sizes of the parts of each `LabelLog`
    logged_early: list[int] = []
    unobservable: int = 0  # predictions, as the join last counted them
    age_checked: int = NEVER  # `final`, when the delays last bore `age` out
    held: dict[str, set[str]] = {}  # each judge's alerts that nobody has been told of
    timings: dict[int, list[int]] = {}  # the delays of each unjudged step's early labels
    usual_pace: Pace = msgspec.field(default_factory=Pace)
    recent_pace: Pace = msgspec.field(default_factory=Pace)  # since an alert has been held
    accepted_lag: float = 0.0  # the limit of an accepted stall, in seconds, until that has ended
    slow_labels: tuple[int, float] = (NEVER, 1.0)  # until which step, and the share that came


class Metadata(msgspec.Struct):
    identity: dict[str, Any] = {}
    named: dict[str, str] = {}  # what the job called the fields that give the metrics their meaning
    reading: str = ""  # all the settings that say how events are read
    feeds: dict[str, FeedMetadata] = {}
    labels: list[Any] = []  # the negative label, or the classes, that it has met
    counted: int = 0
    skipped: int = 0
    late: int = 0
    ahead: int = 0  # events in windows after `believed`
    lost_ahead: int = 0  # and those whose windows were dropped, for being too many
    from_states: int = 0
    states: int = 0  # that senders posted, new or repeated
    repeated_states: int = 0
    rule_error: str | None = None  # the kind of exception that the last window's rules raised
    dead_letters: int = 0
    dropped_alerts: int = 0
    field_changes: list[FieldChange] = []
    has_new_slices: bool = False  # until alerts have let go of the old ones
    reference: str = ""  # the digest of the state that the rules were given
    serial: int = 0  # above the row number of each of a join's predictions
    closed: int = NEVER  # the windows before this have been judged
    believed: int = NEVER  # windows that start after this hold only outlying times, so far
    ever_believed: int = NEVER  # its highest value
    expired: int = NEVER  # retention counts back from here
    deleted: int = 0  # events, of those counted
    is_amended: bool = False  # whether the total has been made from roll-ups
    is_total_open: bool = False  # see `History.total_rows`
    backfills: list[tuple[int, int, int]] = []  # start, end, and until when by the host's clock
    # These are a join's.
    parked: int = 0  # labels that have had to wait for their prediction
    arrivals: ArrivalsMetadata | None = None
    kept_from: int = NEVER  # it has dropped the rows before this, except in `backfills`
    amendable_from: int | None = None  # windows before this hold events that it never kept
    stale: list[int] = []  # windows whose labels have changed, and that are still to be rebuilt
    amended_labels: int = 0  # that changed a prediction after its wait had ended
    overdue_labels: int = 0  # that had no prediction once both feeds were a timeout past them
    overdue_before: int = NEVER
    expired_labels: int = 0  # that came after the predictions of their time had been dropped

    @property
    def answered(self) -> int:
        """The last window that ranges include. What one has shown stays, if the feed steps back."""
        return max(self.believed, self.ever_believed)


def read_metadata(db: store.Database, model: int) -> Metadata:
    saved = store.load(db, model, _KEY)
    return Metadata() if saved is None else msgspec.json.decode(saved, type=Metadata)


def write_metadata(db: store.Database, model: int, metadata: Metadata) -> None:
    store.save(db, model, _KEY, msgspec.json.encode(metadata))


def number_model(db: store.Database, name: str) -> int:
    """The number of the model of this name, which is added if it is new."""
    db.execute("insert or ignore into models (name) values (?)", (name,))
    return store.one(db, "select id from models where name = ?", name)


def register(db: store.Database, model: Model) -> int:
    """The model's number in the store. A job that would mix unlike states is refused."""
    number = number_model(db, model.name)
    metadata, identity = read_metadata(db, number), _identity(model)
    roles = model.job.roles().items()
    named = {field: role.wanted for field, role in roles if not field.startswith(("key", "where"))}
    reading = _reading(model.job, model.time, model.join, model.negative_label)
    metadata.reading = _upgrade_reading(metadata.reading)
    if metadata.counted or metadata.serial or metadata.from_states:
        if change := _change(metadata, identity, named) or _changed_label(metadata, model):
            raise ModelChanged(
                f"The model {model.name!r} is stopped: {change}, so new events would not add up "
                "with its history. Change it back, or start a new history under another model "
                f"name, or erase this one with DELETE /api/models/{model.name}."
            )
        if metadata.identity["by"] != identity["by"]:
            _note_field_change(db, number, metadata, model)
    elif metadata.identity and (metadata.identity, metadata.reading) != (identity, reading):
        # Nothing was counted, as after a mistyped field. Start afresh, and read the source again.
        for table in (*store.MODEL_TABLES, "dead_letters"):
            if store.has_table(db, table):
                db.execute(f"delete from {table} where model = ?", (number,))
        metadata = Metadata()
    known = metadata.named | _found(metadata)
    metadata.named = {role: name or known.get(role, "") for role, name in named.items()}
    if metadata.reading != reading:
        for name, each in metadata.feeds.items():
            each.fields = {}
            if 0 < each.received == each.rejected:  # as above, but for one feed of a join
                metadata.feeds[name] = FeedMetadata()
                db.execute("delete from dead_letters where model = ? and feed = ?", (number, name))
    metadata.identity, metadata.reading = identity, reading
    for feed in model.feeds:
        metadata.feeds.setdefault(feed, FeedMetadata())
    if metadata.has_new_slices:  # a new field may be mistyped
        main = metadata.feeds[next(iter(model.feeds))]
        main.unseen = [field for field in model.job.roles() if field.startswith("key")]
    if model.negative_label is not None:
        metadata.labels = [model.negative_label]
    write_metadata(db, number, metadata)
    return number


def _changed_label(metadata: Metadata, model: Model) -> str | None:
    if model.negative_label is None or metadata.labels in ([], [model.negative_label]):
        return None
    return f"its negative label was {metadata.labels[0]!r} and is now {model.negative_label!r}"


def _note_field_change(db: store.Database, number: int, metadata: Metadata, model: Model) -> None:
    query = "select max(start) + span from states where model = ? and span = ?"
    counted = store.one(db, query, number, duration(model.window)) or NEVER
    clocks = metadata.feeds[next(iter(model.feeds))].clocks.values()
    time = min(max([counted, *(dump[0] + 1 for dump in clocks)]), wall_time())
    change = FieldChange(metadata.identity["by"], list(model.by), metadata.serial, time)
    metadata.field_changes.append(change)
    metadata.has_new_slices = True


def _reading(job: Job, time: str | None, join: JoinSpec | None, negative: Any = None) -> str:
    """Settings that are at their defaults are left out, so that a new one is no change."""
    settings = {
        "job": {name: each for name, each in given(job).items() if name != "max_slices"},
        "time": time,
        "join": join
        and given(replace(join, source=None, source_settings={}, format=None, format_settings={})),
    } | ({} if negative is None else {"negative_label": negative})
    return msgspec.json.encode(settings, enc_hook=repr, order="sorted").decode()


def _upgrade_reading(saved: str) -> str:
    """Version 0.1.0 saved a list: the job's `repr` with all its settings, the time and the join."""
    if not saved.startswith("["):
        return saved
    text, time, join = msgspec.json.decode(saved)
    try:
        call: Any = ast.parse(text, mode="eval").body
        settings = {each.arg: ast.literal_eval(each.value) for each in call.keywords}
        job = Job(**{k: v for k, v in settings.items() if v != _FIRST_DEFAULTS.get(k)})
    except (SyntaxError, ValueError):  # as with a template, which counts as changed
        return saved
    return _reading(replace(job, keeps_types=False), time, join and JoinSpec(**join))


def _identity(model: Model) -> dict[str, Any]:
    state, join = model.template().leaf(), model.join
    settings = {name: value for name, value in state.settings.items() if name != "max_bins"}
    converted = model.job.score_type
    if state.is_retunable:
        settings.pop("threshold", None)
    return jsonable(
        {
            "kind": type(state).__name__,
            **settings,
            "by": model.by,
            "conversion of scores": converted if converted in ("percent", "confidence") else None,
            "weighted": bool(model.job.weight),
            "time": "an event's own" if model.time else "that of arrival",
            "window": format_duration(duration(model.window)),
            "join timeout": join and format_duration(duration(join.timeout)),
            "on_timeout": join and join.on_timeout,
            "negative_label": join and join.negative_label,
        }
    )


def _change(
    metadata: Metadata, identity: dict[str, Any], named: dict[str, str | None]
) -> str | None:
    for setting, was in metadata.identity.items():
        if identity.get(setting) != was and setting != "by":
            return f"{setting} was {was!r} and is now {identity.get(setting)!r}"
    found = _found(metadata)
    for role, name in named.items():
        spellings = [each for each in (metadata.named.get(role), found.get(role)) if each]
        if name and spellings and normalize_name(name) not in map(normalize_name, spellings):
            return f"it read the field {spellings[0]!r} and now reads {name!r}"
    return None


def _found(metadata: Metadata) -> dict[str, str]:
    return {role: name for feed in metadata.feeds.values() for role, name in feed.fields.items()}
