"""The command line's options, derived from annotated fields, and how messages name them."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import click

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


class _Option(click.Option):
    panel = "Options"


class _Command(click.Command):
    """Its help lists the options under their panels' headings."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        panels: dict[str, list[tuple[str, str]]] = {}
        for each in self.get_params(ctx):
            if isinstance(each, click.Option) and (record := each.get_help_record(ctx)):
                panels.setdefault(getattr(each, "panel", _Option.panel), []).append(record)
        for panel, records in panels.items():
            with formatter.section(panel):
                formatter.write_dl(records)


def with_options(*left_out: str) -> Callable[[Command], click.Command]:
    """A command with an option for each parameter, or each field of one that is a dataclass."""

    def decorate(command: Command) -> click.Command:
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

        def run(**values: Any) -> None:
            # Click gives a repeatable option as a tuple, which is empty if it was left out.
            values = {k: (list(v) or None) if type(v) is tuple else v for k, v in values.items()}
            built = {
                name: build(**_pop_given(values, members))
                for name, (build, members) in groups.items()
            }
            command(**values, **built)

        options = (option_of(each.annotation) for each in shown)
        arguments = [f"{x.metavar}: {x.help}" for x in options if x and x.panel is None]
        text = "\n\n".join([str(command.__doc__), *arguments])
        parameters = [*map(_for_click, shown)]
        return _Command(command.__name__, None, run, parameters, text, short_help=command.__doc__)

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


def _for_click(parameter: inspect.Parameter) -> click.Parameter:
    name, option = parameter.name, option_of(parameter.annotation)
    assert option is not None, f"{name} has no Option"
    kind = _type_on_command_line(get_args(parameter.annotation)[0])
    is_required, is_list = parameter.default is parameter.empty, get_origin(kind) is list
    if option.panel is None:
        _FLAGS[name] = str(option.metavar)
        metavar = (str(option.metavar) if is_required else f"[{option.metavar}]") + "..." * is_list
        return click.Argument([name], is_required, nargs=-1 if is_list else 1, metavar=metavar)
    word = name.replace("_", "-")
    flags = option.flags or (f"--{word}",)
    _FLAGS[name] = flags[0]
    if kind is bool and parameter.default is None:
        flags, _FLAGS[f"no_{name}"] = (f"--{word}/--no-{word}",), f"--no-{word}"
    settings: dict[str, Any] = {"is_flag": True}
    if kind is not bool:
        kind = get_args(kind)[0] if is_list else kind
        kind = click.Choice(get_args(kind)) if get_origin(kind) is Literal else kind
        settings = {"type": kind, "multiple": is_list, "show_default": True}
    settings |= {"required": True} if is_required else {"default": _typed_default(parameter)}
    made = _Option([*flags, name], metavar=option.metavar, help=option.help, **settings)
    made.panel = option.panel
    return made


def _type_on_command_line(annotation: Any) -> Any:
    """A list makes an option repeatable. One that may be text is text, for the spec to parse."""
    is_union = get_origin(annotation) in (Union, UnionType)
    kinds = get_args(annotation) if is_union else (annotation,)
    if any(get_origin(kind) in (list, Sequence) for kind in kinds):
        return list[float] if float in kinds else list[str]
    return str if str in kinds else kinds[0]
