"""The command line's options, derived from annotated fields, and how messages name them."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

import typer

from streammetrics.core.errors import worded
from streammetrics.io.spec import Option, in_job_terms, option_of, options_of

Command = Callable[..., None]
# `Annotated[Given, Spec]` is a parameter that gets the options of `Spec` that were given, by name.
Given = dict[str, Any]

Paths = Annotated[
    Sequence[str] | None,
    Option(
        None,
        "FILE",
        "CSV, JSON Lines, Parquet, Avro or xlsx files, globs, folders or URLs. - reads a pipe.",
    ),
]

_FLAGS: dict[str, str] = {}  # by setting, for the options of all commands


def in_cli_terms(text: str) -> str:
    """An error or a note, with its settings named as options."""
    return worded(in_job_terms(text), _FLAGS.get)


def with_options(*left_out: str) -> Callable[[Command], Command]:
    """Give Typer an option for each parameter, and for each field of one that is a dataclass."""

    def decorate(command: Command) -> Command:
        shown: list[inspect.Parameter] = []
        groups: dict[str, tuple[Any, list[inspect.Parameter]]] = {}
        for name, own in inspect.signature(command, eval_str=True).parameters.items():
            build, spec = own.annotation, own.annotation
            if get_args(own.annotation)[:1] == (Given,):
                build, spec = dict, get_args(own.annotation)[1]
            if dataclasses.is_dataclass(spec):
                members = [each for each in _fields(spec) if each.name not in left_out]
                groups[name] = build, members
                shown += members
            else:
                shown.append(own)

        @functools.wraps(command)
        def run(**values: Any) -> None:
            built = {
                name: build(**_pop_given(values, members))
                for name, (build, members) in groups.items()
            }
            command(**values, **built)

        parameters = [_for_typer(each) for each in shown]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {each.name: each.annotation for each in parameters}
        return run

    return decorate


def _fields(spec: Any) -> list[inspect.Parameter]:
    hints, kind = get_type_hints(spec, include_extras=True), inspect.Parameter.KEYWORD_ONLY
    return [
        inspect.Parameter(name, kind, default=getattr(spec, name), annotation=hints[name])
        for name in options_of(spec)
    ]


def _pop_given(values: dict[str, Any], members: list[inspect.Parameter]) -> Given:
    given = {}
    for each in members:
        value, option = values.pop(each.name), option_of(each.annotation)
        if value not in (each.default, _typed_default(each)):
            given[each.name] = ",".join(value).split(",") if option and option.commas else value
    return given


def _typed_default(parameter: inspect.Parameter) -> Any:
    """The default as it arrives: as text, for a setting that may be a number or text."""
    is_text = _type_on_command_line(get_args(parameter.annotation)[0]) is str
    return (
        str(parameter.default) if is_text and parameter.default is not None else parameter.default
    )


def _for_typer(parameter: inspect.Parameter) -> inspect.Parameter:
    option = option_of(parameter.annotation)
    assert option is not None, f"{parameter.name} has no Option"
    kind = _type_on_command_line(get_args(parameter.annotation)[0])
    if option.panel is None:
        info = typer.Argument(metavar=option.metavar, help=option.help)
        _FLAGS[parameter.name] = str(option.metavar)
    else:
        word = parameter.name.replace("_", "-")
        flags = option.flags or (f"--{word}",)
        _FLAGS[parameter.name] = flags[0]
        if kind is bool and parameter.default is None:
            flags, _FLAGS[f"no_{parameter.name}"] = (f"--{word}/--no-{word}",), f"--no-{word}"
        info = typer.Option(
            *flags, metavar=option.metavar, help=option.help, rich_help_panel=option.panel
        )
    return parameter.replace(kind=parameter.KEYWORD_ONLY, annotation=Annotated[kind, info])


def _type_on_command_line(annotation: Any) -> Any:
    """A list makes an option repeatable. One that may be text is text, for the spec to parse."""
    is_union = get_origin(annotation) in (Union, UnionType)
    kinds = get_args(annotation) if is_union else (annotation,)
    if any(get_origin(kind) in (list, Sequence) for kind in kinds):
        return list[float] if float in kinds else list[str]
    return str if str in kinds else kinds[0]
