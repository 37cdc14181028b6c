"""`streammetrics serve`."""

import os
import signal
from pathlib import Path
from typing import Annotated

import msgspec

from streammetrics.cli.options import Given, with_options
from streammetrics.core.errors import Setting, StreamMetricsError
from streammetrics.io.spec import Option
from streammetrics.monitor.config import ALERTS, FILES_ONLY, SERVICE, Config, Model

Webhook = Annotated[
    list[str] | None,
    Option(ALERTS, "URL", "Where to post alerts; repeat for more. Or set $STREAMMETRICS_WEBHOOK."),
]
Format = Annotated[
    str | None,
    Option(SERVICE, "KIND", "Of the source: json (the default), avro, protobuf or json-schema."),
]
FormatSettings = Annotated[
    list[str] | None,
    Option(
        SERVICE,
        "KEY=VALUE",
        "url for Avro; descriptor and message for Protobuf. Repeatable. Put logins in --config.",
        flags=("--format-setting",),
    ),
]
ConfigFile = Annotated[
    Path | None, Option(SERVICE, "TOML", "A file for several models, label joins and retention.")
]
State = Annotated[
    Path | None, Option(SERVICE, "DIR", "Where history is kept. By default, streammetrics-state.")
]
Host = Annotated[
    str | None,
    Option(SERVICE, "ADDRESS", "By default, 127.0.0.1. Any other needs $STREAMMETRICS_TOKEN."),
]
Port = Annotated[int | None, Option(SERVICE, "N", "By default, 8000. 0 takes any free port.")]


@with_options(*FILES_ONLY)
def serve(
    model: Annotated[Given, Model],
    format: Format = None,
    format_settings: FormatSettings = None,
    webhook: Webhook = None,
    config: ConfigFile = None,
    state: State = None,
    host: Host = None,
    port: Port = None,
) -> None:
    """Watch a live stream of predictions, with a dashboard, an API and alerts."""
    if hasattr(signal, "SIGHUP"):  # the file has yet to be read, so there is nothing to reload
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    from streammetrics.monitor.api import server

    if format is not None:
        model["format"] = format
    if format_settings:
        model["format_settings"] = dict(map(_split_setting, format_settings))
    if config is not None and model:
        raise StreamMetricsError(
            "With --config, " + Setting(next(iter(model))) + " goes in the file, with its model."
        )
    flags = {"state": state, "host": host, "port": port, "webhook": webhook or None}

    def read_config() -> Config:
        chosen = Config.from_toml(config) if config else Config(models=(model_of(model),))
        settings = msgspec.structs.asdict(chosen)
        for secret in ("token", "read_token"):  # other users can read a command line
            variable = f"STREAMMETRICS_{secret.upper()}"
            settings[secret] = settings[secret] or os.getenv(variable) or None
        settings["webhook"] = chosen.webhook or os.getenv("STREAMMETRICS_WEBHOOK", "").split()
        settings["public_url"] = chosen.public_url or os.getenv("STREAMMETRICS_PUBLIC_URL") or None
        settings.update((name, value) for name, value in flags.items() if value is not None)
        return Config(**settings)

    try:
        server.run(read_config(), read_config=read_config)
    except StreamMetricsError as error:
        if config is None:
            raise
        raise StreamMetricsError(str(error)) from None  # as plain text, settings are TOML's keys


def _split_setting(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise StreamMetricsError(Setting("format_settings") + " takes KEY=VALUE.")
    return key, value


def model_of(options: Given) -> Model:
    """The one model that the command line describes."""
    scores = [name.strip() for names in options.get("score", ()) for name in names.split(",")]
    if any("*" in name for name in scores):  # the classes are needed before any event comes
        raise StreamMetricsError("A stream has no header for a pattern. List each --score.")
    return Model.of(**options | {"score": scores or None})
