"""`streammetrics serve`."""

import dataclasses
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from streammetrics.cli import options
from streammetrics.cli.options import option
from streammetrics.cli.startup import load_numba
from streammetrics.core.errors import StreamMetricsError

if TYPE_CHECKING:
    from streammetrics.monitor.config import Config

_SERVICE, _PARTS = "Service", "Slices and windows"

Source = Annotated[
    str | None,
    typer.Argument(
        metavar="SOURCE",
        help="A JSON Lines file to follow, - for a pipe, kafka://HOST:PORT/TOPIC or "
        "redis://HOST:PORT/STREAM. Events can always be posted too.",
    ),
]
Score = Annotated[
    list[str] | None,
    options.column("The model's score. Names such as pctr are found. For classes, list cat,dog."),
]
Time = Annotated[
    str | None, option(_PARTS, "COLUMN", "Event times. By default, the broker's or arrival.")
]
Window = Annotated[str, option(_PARTS, "LENGTH", "The finest stretch to keep and to judge.")]
Lateness = Annotated[str, option(_PARTS, "LENGTH", "How long a window waits for its events.")]
Rules = Annotated[
    list[str] | None,
    option("Alerts", "RULE", "Such as 'roc_auc below 0.7', in place of the default rules."),
]
Webhook = Annotated[
    str | None, option("Alerts", "URL", "Where to post alerts. Or set $STREAMMETRICS_WEBHOOK.")
]
Name = Annotated[str, option(_SERVICE, "TEXT", "What to call the model.")]
ConfigFile = Annotated[
    Path | None, option(_SERVICE, "TOML", "A file for several models, label joins and retention.")
]
State = Annotated[
    Path | None, option(_SERVICE, "DIR", "Where history is kept. By default, streammetrics-state.")
]
Host = Annotated[
    str | None,
    option(_SERVICE, "ADDRESS", "By default, 127.0.0.1. Any other needs $STREAMMETRICS_TOKEN."),
]
Port = Annotated[int | None, option(_SERVICE, "N", "By default, 8000. 0 takes any free port.")]


@dataclasses.dataclass(frozen=True, kw_only=True)
class OneModel(options.Columns):
    """The options that a configuration file gives for each of its models."""

    source: Source = None
    score: Score = None
    max_slices: options.MaxSlices = 1000
    time: Time = None
    window: Window = "1m"
    lateness: Lateness = "1m"
    alert: Rules = None
    name: Name = "default"

    def config(self) -> "Config":
        from streammetrics.monitor.config import Config, Model

        settings = {name: value for name, value in vars(self).items() if name != "step"}
        scores = [name.strip() for names in self.score or () for name in names.split(",")]
        if any("*" in name for name in scores):  # the classes are needed before any event comes
            raise StreamMetricsError("A stream has no header for a pattern. List each --score.")
        settings["score"] = scores or None
        settings["classes"] = self.classes and self.classes.split(",")
        settings["alerts"] = settings.pop("alert")
        return Config(models=(Model.of(**settings),))

    def check_unused(self) -> None:
        for field in dataclasses.fields(self):
            if getattr(self, field.name) != field.default:
                flag = "SOURCE" if field.name == "source" else f"--{field.name.replace('_', '-')}"
                raise StreamMetricsError(f"With --config, {flag} goes in the file, with its model.")


@options.grouped("step")
def serve(
    model: OneModel,
    webhook: Webhook = None,
    config: ConfigFile = None,
    state: State = None,
    host: Host = None,
    port: Port = None,
) -> None:
    """Watch a live stream of predictions, with a dashboard, an API and alerts."""
    import msgspec

    load_numba()
    from streammetrics.monitor.api import server
    from streammetrics.monitor.config import Config

    if config is not None:
        model.check_unused()
    settings = msgspec.structs.asdict(Config.from_toml(config) if config else model.config())
    for secret in ("token", "webhook"):  # other users of a machine can read a command line
        settings[secret] = settings[secret] or os.getenv(f"STREAMMETRICS_{secret.upper()}") or None
    flags = {"state": state, "host": host, "port": port, "webhook": webhook}
    settings.update((name, value) for name, value in flags.items() if value is not None)
    server.run(Config(**settings))
