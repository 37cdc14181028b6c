"""What a monitor watches and where it keeps its state: from TOML, from flags or from Python."""

from __future__ import annotations

import dataclasses
import difflib
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, Self

import msgspec

from ..core.errors import StreamMetricsError
from ..io.job import Job
from ..io.sending.resolution import MAX_SLICES, SLICE_BINS, WINDOW_BINS

Length = str | float  # "5m", or seconds

_NAME = re.compile(r"\w[\w.-]{0,63}")
_VARIABLE = re.compile(r"\$\{(\w+)\}")


class ConfigError(StreamMetricsError):
    """A setting that the monitor cannot work with."""


def microseconds(length: Length, name: str = "The duration") -> int:
    from ..streams.times import duration  # loads Numba, which `--help` must not wait for

    return duration(length, name)


class Feed(msgspec.Struct, frozen=True, kw_only=True):
    """A source, as `io.sources.open_source` takes it."""

    source: str
    settings: dict[str, Any] = {}

    def __repr__(self) -> str:
        return "Feed(...)"  # either part may hold a password


class Join(msgspec.Struct, frozen=True, kw_only=True):
    """Labels come on a feed of their own, and find their predictions by `id`.

    `label_id` and `label_time` are for a label feed that names those fields differently. With
    `positives_only`, as for a feed of clicks, it needs no label field: each event is a positive.
    `observable` names a field that is false for predictions whose outcome cannot be seen.
    """

    timeout: Length
    on_timeout: Literal["negative", "unknown"]
    id: str | None = None
    source: str | None = None
    source_settings: dict[str, Any] = {}
    label_id: str | None = None
    label_time: str | None = None
    positives_only: bool = False
    negative_label: int | str = 0
    observable: str | None = None
    grace: Length | None = None

    def __post_init__(self) -> None:
        if not microseconds(self.timeout, "timeout"):
            raise ConfigError("timeout is 0; it must be the longest that a label may take.")
        microseconds(self.grace or 0, "grace")

    def __repr__(self) -> str:
        return f"Join(timeout={self.timeout!r}, on_timeout={self.on_timeout!r}, ...)"


class Retention(msgspec.Struct, frozen=True, kw_only=True):
    """How long history is kept at each resolution. The lifetime total is kept for ever."""

    windows: Length = "2d"
    hours: Length = "60d"
    days: Length = "730d"

    def __post_init__(self) -> None:
        lengths = [microseconds(getattr(self, name), name) for name in self.__struct_fields__]
        if lengths != sorted(lengths):
            raise ConfigError("Keep hours at least as long as windows, and days as hours.")


class _JobTable(msgspec.Struct, kw_only=True):
    """The settings of a `Job` that a model takes, in types that can be checked."""

    label: str | None = None
    score: str | list[str] | None = None
    prediction: str | None = None
    versus: str | None = None
    weight: str | None = None
    trials: str | None = None
    unlabelled: bool = False
    decimal: str | None = None
    time_format: str | None = None
    classes: list[int | str] | None = None
    pos_label: bool | int | float | str | None = None
    threshold: float | None = None
    score_type: str = Job.score_type
    max_bins: int = Job.max_bins
    negative_sampling_rate: float = Job.negative_sampling_rate
    one_vs_one: bool = False


class Model(msgspec.Struct, frozen=True, kw_only=True):
    """One model under watch. `Model.of` takes the job's settings side by side with these.

    Events may always be posted; `source` is read as well. With no `time` field, events are placed
    by a broker's own stamps, or else by when they arrive. A window closes once every partition is
    `lateness` past its end, leaving out those with nothing to read for `idle`. `alerts` are rules
    as `Alerts` takes them: None for the defaults, and an empty list for none.

    >>> model = Model.of(name="ctr", label="clicked", threshold=0.1, by="campaign")
    >>> model.job.threshold, model.by, model.window
    (0.1, ('campaign',), '1m')
    """

    name: str = "default"
    description: str = ""  # shown on the dashboard
    job: Any = msgspec.field(default_factory=Job)
    by: tuple[str, ...] = ()
    max_slices: int = MAX_SLICES
    time: str | None = None
    window: Length = "1m"
    lateness: Length = "1m"
    idle: Length = "30s"
    source: str | None = None
    source_settings: dict[str, Any] = {}
    join: Join | None = None
    retention: Retention = msgspec.field(default_factory=Retention)
    alerts: list[Any] | None = None
    window_bins: int = WINDOW_BINS
    slice_bins: int = SLICE_BINS

    def __post_init__(self) -> None:
        from ..alerts import Alerts
        from ..core.state import check_max_bins

        # The monitor keeps the windows, so these are its own, whichever way they were given.
        for name in ("by", "time", "window", "lateness"):
            if (value := getattr(self.job, name)) is not None:
                value = self.job.slice_columns if name == "by" else value
                msgspec.structs.force_setattr(self, name, value)
        job = dataclasses.replace(self.job, time=None, window=None, lateness=None)
        job = dataclasses.replace(job, by=self.by or None, max_slices=self.max_slices)
        msgspec.structs.force_setattr(self, "job", job)
        if not _NAME.fullmatch(self.name):
            raise ConfigError(
                f"{self.name!r} cannot name a model. Use up to 64 letters, digits, '_', '.' or '-'."
            )
        window, second = microseconds(self.window, "window"), microseconds(1)
        if window < second / 10 or microseconds("1d") % window:
            raise ConfigError(
                f"window is {self.window!r}. So that windows roll up, it must divide a day and be "
                'at least 0.1s, as "10s", "1m" and "1h" do.'
            )
        microseconds(self.lateness, "lateness")
        microseconds(self.idle, "idle")
        check_max_bins(self.window_bins)
        check_max_bins(self.slice_bins)
        if self.join and self.join.label_time and not self.time:
            raise ConfigError("The join has a label_time, so the model needs a time as well.")
        if self.join and not self.time and any(map(_is_file, (self.source, self.join.source))):
            raise ConfigError(
                "A join that reads a file needs `time`, the field with each event's time. By "
                "arrival, labels that were written while the monitor was down would seem late."
            )
        if self.join and (self.job.trials or self.job.unlabelled):
            raise ConfigError("A join gives each prediction one label: no trials, nor unlabelled.")
        Alerts(self.alerts).validate(self.template())

    @classmethod
    def of(cls, **settings: Any) -> Self:
        """A model from what its TOML table would hold. A setting of None takes its default."""
        given = {name: value for name, value in settings.items() if value is not None}
        own = [name for name in cls.__struct_fields__ if name != "job"]
        of_job = _JobTable.__struct_fields__
        _check_keys(given, [*own, *of_job])
        if isinstance(given.get("by"), str):
            given["by"] = [given["by"]]
        for name, kind in (("join", Join), ("retention", Retention)):
            if isinstance(given.get(name), Mapping):
                given[name] = _convert(given[name], kind, name)
        job = {name: given.pop(name) for name in of_job if name in given}
        given["job"] = Job(**msgspec.structs.asdict(_convert(job, _JobTable)))
        return _convert(given, cls)

    def template(self) -> Any:
        """An empty state of the kind that a window holds."""
        return self.job.new_state()

    @property
    def feeds(self) -> dict[str, Feed | None]:
        """The feed "events", or else "predictions" and "labels", each with any source."""
        parts: dict[str, Model | Join] = {"events": self}
        if self.join:
            parts = {"predictions": self, "labels": self.join}
        return {
            name: Feed(source=part.source, settings=part.source_settings) if part.source else None
            for name, part in parts.items()
        }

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
    webhook: str | None = None
    models: tuple[Model, ...] = msgspec.field(default_factory=lambda: (Model(),))

    def __post_init__(self) -> None:
        names = [model.name for model in self.models]
        if not names or len(set(names)) < len(names):
            raise ConfigError("A monitor needs at least one model, each with its own name.")
        if not 0 <= self.port < 2**16:
            raise ConfigError(f"port is {self.port}; it must be from 0 to 65535.")
        feeds = [feed for model in self.models for feed in model.feeds.values() if feed]
        if sum(feed.source == "-" for feed in feeds) > 1:
            raise ConfigError("Only one feed can read standard input.")

    @classmethod
    def from_toml(cls, path: str | Path) -> Self:
        """Read a file. Paths in it start from its folder; `${NAME}` is an environment variable."""
        path = Path(path)
        try:
            table = _expanded(tomllib.loads(path.read_text("utf-8-sig")))
            _check_keys(table, cls.__struct_fields__, "A model's settings go under [models.NAME].")
            models = table.pop("models", {"default": {}})
            if not isinstance(models, dict) or not all(type(m) is dict for m in models.values()):
                raise ConfigError("Give each model a table of its own, headed [models.NAME].")
            table["models"] = [_model(name, each, path.parent) for name, each in models.items()]
            table["state"] = path.parent / os.path.expanduser(str(table.get("state", cls().state)))
            return _convert(table, cls)
        except OSError as error:
            raise ConfigError(f"{path}: {error.strerror}.") from None
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"{path}: {error}") from None

    def __repr__(self) -> str:
        return f"Config(state={str(self.state)!r}, models={self.models!r}, ...)"


def _is_file(source: Any) -> bool:
    return isinstance(source, str) and not re.search("^-?$|://", source)


def _model(name: str, table: dict[str, Any], folder: Path) -> Model:
    for part in (table, table.get("join")):
        if isinstance(part, dict) and _is_file(part.get("source")):
            part["source"] = os.path.join(folder, os.path.expanduser(part["source"]))
    try:
        return Model.of(**table | {"name": name})
    except StreamMetricsError as error:
        raise ConfigError(f"In [models.{name}]: {error}") from None


def _expanded(value: Any) -> Any:
    def variable(found: re.Match[str]) -> str:
        if found[1] not in os.environ:
            raise ConfigError(f"The environment variable {found[1]} is not set.")
        return os.environ[found[1]]

    if isinstance(value, dict):
        return {name: _expanded(each) for name, each in value.items()}
    return _VARIABLE.sub(variable, value) if isinstance(value, str) else value


def _check_keys(given: Iterable[str], known: Iterable[str], advice: str = "") -> None:
    known = sorted(known)
    for name in given:
        if name not in known:
            near = difflib.get_close_matches(name.lower().replace("-", "_"), known, 1, 0.7)
            hint = f"Did you mean {near[0]!r}?" if near else f"Choose from: {', '.join(known)}."
            raise ConfigError(f"There is no setting {name!r}. {hint} {advice}".rstrip())


def _convert(table: Mapping[str, Any], kind: Any, place: str = "") -> Any:
    try:
        if issubclass(kind, msgspec.Struct):
            _check_keys(table, kind.__struct_fields__)
        if kind is Join and table.get("on_timeout") not in ("negative", "unknown"):
            raise ConfigError(
                'Set on_timeout to "negative" if no label means no click, or to "unknown" to '
                "leave such predictions out."
            )
        return msgspec.convert(table, kind)
    except (msgspec.ValidationError, ConfigError) as error:
        message = re.sub(r"(.*) - at `\$\.?(.*)`", r"\2: \1", str(error)).rstrip(".?")
        message = message.replace("Object missing required field", "It needs the setting")
        end = "?" if str(error).endswith("?") else "."
        raise ConfigError(f"{f'In {place}: ' if place else ''}{message}{end}") from None
