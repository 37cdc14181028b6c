"""Importing a user's accumulator. Only an option or the configuration file may name one."""

from __future__ import annotations

import importlib
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from streammetrics.core.accumulator import Accumulator
from streammetrics.core.errors import Setting, StreamMetricsError

_SETTING = Setting("`accumulator`")


def load_accumulator(name: Any, folder: Path | None = None) -> type[Accumulator]:
    """The class that "MODULE:CLASS" names, or else `name` itself, if that is an accumulator's.

    The module is sought in `folder`, in the current folder, and then wherever Python looks.

    >>> load_accumulator("streammetrics:GroupedAUC").__name__
    'GroupedAUC'
    """
    kind = _find(name, folder) if isinstance(name, str) else name
    if isinstance(kind, Accumulator):
        raise StreamMetricsError(
            _SETTING + f" takes a class, such as {type(kind).__name__}, and not one of its states."
        )
    if not (isinstance(kind, type) and issubclass(kind, Accumulator)):
        raise StreamMetricsError(
            _SETTING + f" is {name!r}, which is not a subclass of streammetrics.Accumulator."
        )
    if not kind.inputs:
        raise StreamMetricsError(_SETTING + f" is {name!r}, whose class declares no `inputs`.")
    if kind.add is Accumulator.add:
        raise StreamMetricsError(_SETTING + f" is {name!r}, whose class has no `add` method.")
    return kind


def _find(name: str, folder: Path | None) -> Any:
    module_name, _, class_name = name.partition(":")
    parts = [*module_name.split("."), class_name]
    if module_name.endswith(".py") or not all(part.isidentifier() for part in parts):
        raise StreamMetricsError(
            _SETTING + f" is {name!r}. Give MODULE:CLASS, such as regression:RegressionMetrics "
            "for a class in regression.py."
        )
    folders = dict.fromkeys(os.path.abspath(each) for each in (folder or ".", "."))
    module = _import(module_name, list(folders))
    if not hasattr(module, class_name):
        place = getattr(module, "__file__", None) or f"the module {module_name!r}"
        raise StreamMetricsError(_SETTING + f" is {name!r}, but {place} has no {class_name!r}.")
    return getattr(module, class_name)


def _import(name: str, folders: list[str]) -> ModuleType:
    sys.path[:0] = folders
    importlib.invalidate_caches()
    try:
        return importlib.import_module(name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            problem = f"is not in {' or '.join(folders)}, nor on PYTHONPATH."
        else:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = "" if isinstance(error, SyntaxError) else f" ({frame.filename}:{frame.lineno})"
            problem = f"cannot be imported. {type(error).__name__}: {error}{place}"
        raise StreamMetricsError(
            _SETTING + f" names the module {name!r}, which {problem}"
        ) from error
    finally:
        # They move to the end: the module's later imports need them, but they must hide no library.
        for each in folders:
            sys.path.remove(each)
        sys.path += [each for each in folders if each not in sys.path]
