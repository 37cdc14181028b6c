"""What a monitor watches and where it keeps its state: from TOML, from flags or from Python.

`serve --help` reads `Model`, so whatever loads NumPy, Numba or Arrow is imported where it is used.
"""

import dataclasses
import difflib
import functools
import operator
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from types import UnionType
from typing import TYPE_CHECKING, Annotated, Any, Self, Union, get_args, get_origin, get_type_hints

import msgspec

from ..core.errors import Message, Setting, StreamMetricsError
from ..io.sending.resolution import MAX_SLICES, SLICE_BINS, WINDOW_BINS
from ..io.spec import PARTS, JobSpec, JoinSpec, Length, MaxSlices, Option, given, options_of

ALERTS, SERVICE = "Alerts", "Service"
FILES_ONLY = [
    name
    for spec in (JobSpec, JoinSpec)
    for name, option in options_of(spec).items()
    if option.files_only
]

_NAME = re.compile(r"\w[\w.-]{0,63}")
_VARIABLE = re.compile(r"\$\{(\w+)\}")


class ConfigError(StreamMetricsError):
    """A setting that the monitor cannot work with."""


def microseconds(length: Any, name: str = "The duration") -> int:
    from ..streams.times import duration

    return duration(length, Setting(name))


class Feed(msgspec.Struct, frozen=True, kw_only=True):
    """A source, as `io.sources.open_source` takes it."""

    source: str
    settings: dict[str, Any] = {}

    def __repr__(self) -> str:
        return "Feed(...)"  # either part may hold a password


class Retention(msgspec.Struct, frozen=True, kw_only=True):
    """How long history is kept at each resolution. The lifetime total is kept for ever."""

    windows: Length = "2d"
    hours: Length = "60d"
    days: Length = "730d"

    def __post_init__(self) -> None:
        lengths = [microseconds(getattr(self, name), name) for name in self.__struct_fields__]
        if lengths != sorted(lengths):
            raise ConfigError("Keep hours at least as long as windows, and days as hours.")


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Model(JobSpec):
    """One model under watch. It has a job's settings, some with other defaults, and its own.

    Events may always be posted; `source` is read as well. With no `time` field, events are placed
    by a broker's own stamps, or else by when they arrive. A window closes once every partition is
    `lateness` past its end, leaving out those with nothing to read for `idle`. `alerts` are rules
    as `Alerts` takes them: None for the defaults, and an empty list for none. They compare with
    the `reference`, if there is one: a saved state, or a file of events as `report` reads it.

    A `job` that is given fills in the settings that are left at their defaults here, and may bring
    a template. Afterwards, `job` counts the events of one window.

    >>> model = Model.of(name="ctr", label="clicked", threshold=0.1, by="campaign")
    >>> model.job.threshold, model.by, model.window
    (0.1, ('campaign',), '1m')
    """

    max_slices: MaxSlices = MAX_SLICES
    time: Annotated[
        str | None, Option(PARTS, "COLUMN", "Event times. By default, the broker's or arrival.")
    ] = None
    window: Annotated[
        Length, Option(PARTS, "LENGTH", "The finest stretch to keep and to judge.")
    ] = "1m"
    lateness: Annotated[
        Length, Option(PARTS, "LENGTH", "How long a window waits for its events.")
    ] = "1m"
    idle: Length = "30s"
    negative_label: Annotated[
        int | str | None,
        Option(
            SERVICE, "VALUE", "The label of a negative. By default, the first other label seen."
        ),
    ] = None
    source: Annotated[
        str | None,
        Option(
            None,
            "SOURCE",
            "A JSON Lines file to follow, - for a pipe, kafka://HOST:PORT/TOPIC or "
            "redis://HOST:PORT/STREAM. Events can always be posted too.",
        ),
    ] = None
    source_settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    format: str = "json"  # of the source's events: a key of `io.event_formats.FORMATS`
    format_settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    join: JoinSpec | None = None
    retention: Retention = dataclasses.field(default_factory=Retention)
    alerts: Annotated[
        list[Any] | None,
        Option(
            ALERTS,
            "RULE",
            "Such as 'roc_auc below 0.7', in place of the default rules.",
            flags=("--alert",),
        ),
    ] = None
    reference: Annotated[
        str | None,
        Option(ALERTS, "FILE", "Good events, or their saved state, for the rules to compare with."),
    ] = None
    name: Annotated[str, Option(SERVICE, "TEXT", "What to call the model.")] = "default"
    description: str = ""  # shown on the dashboard
    window_bins: int = WINDOW_BINS
    slice_bins: int = SLICE_BINS
    job: Any = None
    baseline: bytes = dataclasses.field(default=b"", init=False)  # the state of the `reference`
    if TYPE_CHECKING:
        by: tuple[str, ...] = ()  # as `_set_job` leaves it

    def __post_init__(self) -> None:
        from ..alerts import Alerts
        from ..core.state import check_max_bins

        self._set_job()
        if not _NAME.fullmatch(self.name):
            raise ConfigError(
                f"{self.name!r} cannot name a model. Use up to 64 letters, digits, '_', '.' or '-'."
            )
        window, second = microseconds(self.window, "window"), microseconds(1)
        if window < second / 10 or microseconds("1d") % window:
            raise ConfigError(
                Setting("window")
                + f" is {self.window!r}. So that windows roll up, it must divide a "
                'day and be at least 0.1s, as "10s", "1m" and "1h" do.'
            )
        microseconds(self.lateness, "lateness")
        microseconds(self.idle, "idle")
        check_max_bins(self.window_bins)
        check_max_bins(self.slice_bins)
        if self.negative_label is not None:
            self._set_negative_label(self.negative_label)
        if self.join:
            self._check_join(self.join)
        Alerts(self.alerts).validate(self.template())
        if self.reference is not None:
            self._read_reference(self.reference)

    def _read_reference(self, path: str) -> None:
        from ..alerts import Alerts
        from .reference import read_reference

        try:
            state = read_reference(path, self.job)
            Alerts([], state)
        except StreamMetricsError as error:
            raise ConfigError(Setting("reference") + " cannot be used. " + error.message) from None
        object.__setattr__(self, "baseline", state.to_bytes())

    def _set_job(self) -> None:
        from ..io.job import Job
        from ..io.job.states import skipping

        base, own = self.job or Job(), given(self)
        names = [each.name for each in dataclasses.fields(JobSpec)]
        for name, value in given(base).items():
            if name in names and name not in own:
                object.__setattr__(self, name, value)
        template = None if base.template is None else skipping(base.template)
        is_timed = template is not None and any(each.role == "time" for each in template.inputs)
        if is_timed or self.step is not None or base.retention is not None:
            raise ConfigError("A monitor keeps its own windows. Set only their length, `window`.")
        settings = {name: getattr(self, name) for name in names}
        settings |= {"time": None, "window": None, "lateness": None}
        job = Job(**settings, template=template, keeps_types=False)
        object.__setattr__(self, "job", job)
        object.__setattr__(self, "by", job.slice_columns)
        object.__setattr__(self, "version", job.version)

    def _set_negative_label(self, named: int | str) -> None:
        """It is also what a join's timeouts count as."""
        state, label = self.template().leaf(), self.job.parse_label(named)
        is_binary = any(each.type == "binary" for each in state.inputs)
        with suppress(StreamMetricsError):
            state.admit_labels([label])
        if not is_binary or list(state.label_space) != [label]:
            raise ConfigError(
                Setting("negative_label") + f" is {named!r}. It needs a model of two "
                "labels, whose other one is " + Setting("pos_label") + "."
            )
        if self.join:
            if given(self.join).get("negative_label", named) != named:
                raise ConfigError("The model and its join differ in `negative_label`.")
            join = dataclasses.replace(self.join, negative_label=named)
            object.__setattr__(self, "join", join)
        object.__setattr__(self, "negative_label", label)

    def _check_join(self, join: JoinSpec) -> None:
        self.job.check_joinable()
        if not join.has_timeout or not microseconds(join.timeout, "timeout"):
            raise ConfigError(
                "The join needs the setting `timeout`: the longest that a label may take, above 0."
            )
        microseconds(join.grace or 0, "grace")
        if unused := given(join).keys() & FILES_ONLY:
            raise ConfigError(f"`{min(unused)}` is for a join of files, not for a monitor's.")
        if join.label_time and not self.time:
            raise ConfigError("The join has a label_time, so the model needs a time as well.")
        if not self.time and any(map(_is_file, (self.source, join.source))):
            raise ConfigError(
                "A join that reads a file needs `time`, the field with each event's time. By "
                "arrival, labels that were written while the monitor was down would seem late."
            )

    @classmethod
    def of(cls, **settings: Any) -> Self:
        """A model from what its TOML table would hold. A setting of None takes its default."""
        return _convert({name: x for name, x in settings.items() if x is not None}, cls)

    def template(self) -> Any:
        """An empty state of the kind that a window holds."""
        return self.job.new_state()

    @property
    def feeds(self) -> dict[str, Feed | None]:
        """The feed "events", or else "predictions" and "labels", each with any source."""
        parts: dict[str, Model | JoinSpec] = {"events": self}
        if self.join:
            parts = {"predictions": self, "labels": self.join}
        return {
            name: Feed(source=part.source, settings=part.source_settings) if part.source else None
            for name, part in parts.items()
        }

    def format_of(self, feed: str) -> tuple[str, dict[str, Any]]:
        """A feed's format, and its settings. The labels' are the model's unless the join says."""
        if feed != "labels" or not self.join:
            return self.format, self.format_settings
        name = self.join.format or self.format
        inherited = self.format_settings if name == self.format else {}
        return name, inherited | self.join.format_settings

    @property
    def is_timed(self) -> bool:
        """Whether events have times of their own: in a field, or from a broker."""
        return bool(self.time) or any("://" in feed.source for feed in self.feeds.values() if feed)

    def __repr__(self) -> str:
        return f"Model(name={self.name!r}, job={self.job!r}, ...)"


class Config(msgspec.Struct, frozen=True, kw_only=True):
    """A whole monitor. With no settings, it watches one model, whose events are posted to it.

    >>> Config().models[0].name
    'default'
    """

    state: Path = Path("streammetrics-state")
    host: str = "127.0.0.1"
    port: int = 8000
    token: str | None = None
    read_token: str | None = None
    webhook: str | list[str] | None = None
    public_url: str | None = None  # the dashboard's, for links in messages
    models: tuple[Model, ...] = msgspec.field(default_factory=lambda: (Model(),))

    def __post_init__(self) -> None:
        names = [model.name for model in self.models]
        if not names or len(set(names)) < len(names):
            raise ConfigError("A monitor needs at least one model, each with its own name.")
        if not 0 <= self.port < 2**16:
            raise ConfigError(Setting("port") + f" is {self.port}; it must be from 0 to 65535.")
        if self.public_url and not re.fullmatch(r"https?://[^\s?#@]+", self.public_url):
            raise ConfigError("public_url must be an http:// or https:// URL, with no ?, # or @.")
        feeds = [feed for model in self.models for feed in model.feeds.values() if feed]
        if sum(feed.source == "-" for feed in feeds) > 1:
            raise ConfigError("Only one feed can read standard input.")

    @property
    def webhooks(self) -> tuple[str, ...]:
        """Each URL once."""
        urls = [self.webhook] if isinstance(self.webhook, str) else self.webhook or []
        return tuple(dict.fromkeys(filter(None, urls)))

    @classmethod
    def from_toml(cls, path: str | Path) -> Self:
        """Read a file. Paths in it start from its folder; `${NAME}` is an environment variable."""
        path = Path(path)
        try:
            table = _expand_variables(tomllib.loads(path.read_text("utf-8-sig")))
            _check_keys(table, cls.__struct_fields__, "A model's settings go under [models.NAME].")
            models = table.pop("models", {"default": {}})
            if not isinstance(models, dict) or not all(type(m) is dict for m in models.values()):
                raise ConfigError("Give each model a table of its own, headed [models.NAME].")
            table["state"] = path.parent / os.path.expanduser(str(table.get("state", cls().state)))
            built = tuple(_read_model(name, each, path.parent) for name, each in models.items())
            return _convert(table, cls, models=built)
        except OSError as error:
            raise ConfigError(f"{path}: {error.strerror}.") from None
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"{path}: {error}") from None

    def __repr__(self) -> str:
        return f"Config(state={str(self.state)!r}, models={self.models!r}, ...)"


def _is_file(source: Any) -> bool:
    return isinstance(source, str) and not re.search("^-?$|://", source)


def _read_model(name: str, table: dict[str, Any], folder: Path) -> Model:
    for part in (table, table.get("join")):
        if isinstance(part, dict) and _is_file(part.get("source")):
            part["source"] = os.path.join(folder, os.path.expanduser(part["source"]))
        own = isinstance(part, dict) and part.get("format_settings")
        if isinstance(own, dict) and _is_file(own.get("descriptor")):
            own["descriptor"] = os.path.join(folder, os.path.expanduser(own["descriptor"]))
    if _is_file(table.get("reference")):
        table["reference"] = os.path.join(folder, os.path.expanduser(table["reference"]))
    try:
        if isinstance(table.get("accumulator"), str):
            from ..io.job.plugins import load_accumulator

            table["accumulator"] = load_accumulator(table["accumulator"], folder)
        return Model.of(**table | {"name": name})
    except StreamMetricsError as error:
        raise ConfigError(f"In [models.{name}]: {error}") from None


def _expand_variables(value: Any) -> Any:
    def variable(found: re.Match[str]) -> str:
        if found[1] not in os.environ:
            raise ConfigError(f"The environment variable {found[1]} is not set.")
        return os.environ[found[1]]

    if isinstance(value, dict):
        return {name: _expand_variables(each) for name, each in value.items()}
    if isinstance(value, list):
        return [*map(_expand_variables, value)]
    return _VARIABLE.sub(variable, value) if isinstance(value, str) else value


def _check_keys(given: Iterable[str], known: Iterable[str], advice: str = "") -> None:
    known = sorted(known)
    for name in given:
        if name not in known:
            near = difflib.get_close_matches(name.lower().replace("-", "_"), known, 1, 0.7)
            hint = f"Did you mean {near[0]!r}?" if near else f"Choose from: {', '.join(known)}."
            raise ConfigError(f"There is no setting {name!r}. {hint} {advice}".rstrip())


def _convert(table: Mapping[str, Any], kind: Any, **ready: Any) -> Any:
    """Build a class from a table, whose keys and values are checked against its annotations."""
    hints = get_type_hints(kind)
    _check_keys(table, hints.keys() - {"job", "baseline", *FILES_ONLY})
    values = {name: _convert_value(name, value, hints[name]) for name, value in table.items()}
    try:
        return kind(**values, **ready)
    except StreamMetricsError as error:
        raise ConfigError(error.message) from None


def _convert_value(name: str, value: Any, hint: Any) -> Any:
    kinds = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    tables = [kind for kind in kinds if kind in (JoinSpec, Retention)]
    objects = (*tables, *(kind for kind in kinds if kind in (type, timedelta, Path)))  # not TOML's
    if isinstance(value, objects):
        return value
    try:
        if tables:
            return _convert(msgspec.convert(value, dict[str, Any]), tables[0])
        plain = functools.reduce(operator.or_, (kind for kind in kinds if kind not in objects))
        return msgspec.convert(value, plain)
    except msgspec.ValidationError as error:
        raise ConfigError(Setting(name) + f": {error}.") from None
    except ConfigError as error:
        raise ConfigError(Message(f"In {name}: ", error.message)) from None
