"""What routes share: the monitor, the choice of a model, a range and a slice, and JSON answers."""

import re
from typing import Annotated, Any, Self

import msgspec
from fastapi import Depends, Request
from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator
from starlette.responses import JSONResponse

from streammetrics.monitor.engine import Monitor
from streammetrics.streams.times import EARLIEST, as_datetime, duration, instant


async def _monitor(request: Request) -> Monitor:
    return request.app.state.monitor


TheMonitor = Annotated[Monitor, Depends(_monitor)]


class Json(JSONResponse):
    """Return one from a route, and FastAPI does not walk its content in Python first."""

    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)


class OfModel(BaseModel):
    """Query parameters. An unknown one is refused: ignored, it would give other events' metrics."""

    model_config = ConfigDict(extra="forbid")

    model: str | None = Field(
        default=None, description="It may be left out where there is only one."
    )


class Between(OfModel):
    start: str | None = Field(default=None, description="ISO 8601, or seconds since 1970.")
    end: str | None = Field(default=None, description="The same. It is not included.")

    @field_validator("start", "end")
    @classmethod
    def _with_plus(cls, time: str | None) -> str | None:
        """A time pasted into a URL has the + of its zone read as a space. Blank is no time."""
        return re.sub(r"(:\d\d(?:\.\d+)?) (\d\d:?\d\d)$", r"\1+\2", time or "").strip() or None


class InRange(Between):
    last: str | None = Field(
        default=None,
        description="A length such as `1h`, back from `end` or else from the newest window.",
    )

    @model_validator(mode="after")
    def _has_one_start(self) -> Self:
        if self.start is not None and self.last is not None:
            raise ValueError("give start or last, but not both")
        return self

    def stretch(self, monitor: Monitor) -> tuple[str, Any, Any]:
        """The model, start and end, as the monitor's queries take them."""
        name = monitor.model(self.model).name
        if self.last is None:
            return name, self.start, self.end
        length = duration(self.last, "last")
        end = self.end or self._find_end(next(x for x in monitor.models() if x["name"] == name))
        if end is None:  # nothing is in a window yet
            return name, 0, 0
        return name, as_datetime(max(instant(end, "end") - length, EARLIEST)), end

    def _find_end(self, model: dict[str, Any]) -> str | None:
        return model["end"]


class Selection(InRange):
    slice: str | None = Field(default=None, description="A slice's `name`, as the report gives it.")

    where: list[str] = Field(
        default=[], description="`FIELD=VALUE`, for any slice field. Repeat it to combine fields."
    )

    @model_validator(mode="after")
    def _has_one_choice(self) -> Self:
        if self.slice is not None and self.where:
            raise ValueError("give slice or where, but not both")
        self._read_where()
        return self

    def _read_where(self) -> dict[str, str | None]:
        values: dict[str, str | None] = {}
        for condition in dict.fromkeys(self.where):
            field, equals, value = condition.partition("=")
            if not equals:
                raise ValueError(f"where is {condition[:80]!r}; it must be FIELD=VALUE")
            if field in values:
                raise ValueError(f"where has two values of {field[:80]!r}; no event has both")
            values[field] = value or None  # as in an event, empty text is a missing value
        return values

    def chosen(self, monitor: Monitor) -> tuple[str, Any, Any, Any]:
        """The model, start, end and slice, as the monitor's queries take them."""
        return *self.stretch(monitor), self._read_where() or self.slice


class UpToNow(Selection):
    """`last` counts back from a joined model's newest predictions, though they still wait."""

    def _find_end(self, model: dict[str, Any]) -> str | None:
        return (model["join"] and model["join"]["arrivals_end"]) or model["end"]


class MaybeProvisional(UpToNow):
    provisional: bool = Field(
        default=False, description="Estimate the metrics of predictions whose wait has not ended."
    )

    def _find_end(self, model: dict[str, Any]) -> str | None:
        return super()._find_end(model) if self.provisional else model["end"]
