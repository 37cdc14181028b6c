"""Running a kernel's own source as plain Python, so that a small job need not wait for a compiler.

Compiling takes seconds, in which Python gets through a few hundred thousand events. So a kernel
that is not in the disk cache is interpreted on short arrays, until an installation has lost a
few seconds that way. From then on, everything is compiled.

NumPy's scalars stand in for machine numbers. Unlike Numba they do not widen a narrow integer, so
an interpretable kernel casts one before it sums, and masks a value before it stores it in one.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import os
import pickle
from collections.abc import Callable
from pathlib import Path
from time import thread_time
from types import FunctionType
from typing import Any

import numba
import numpy as np
from numba.core.dispatcher import Dispatcher
from numba.cpython.unsafe.numbers import leading_zeros, trailing_zeros
from numba.np.unsafe.ndarray import to_fixed_tuple

MAX_EVENTS = 120_000  # in an argument
MAX_STATE_WORDS = 250_000  # in the first argument, which is most often a state: some 8 a score
MAX_SECONDS = 5
_TICK = 0.01  # seconds that one byte of the tally file stands for


def _cast(kind: Any) -> Callable[[Any], Any]:
    """It wraps round, as a machine does. Adding to a zero is far quicker than the constructor."""
    zero, lowest, span = kind(0), int(np.iinfo(kind).min), 2 ** np.iinfo(kind).bits
    return lambda number: zero + ((int(number) - lowest) % span + lowest)


# What only the compiler understands, by its `id`, and the same in Python.
_stand_ins: dict[int, Callable[..., Any]] = {
    id(numba.int64): _cast(np.int64),
    id(numba.uint64): _cast(np.uint64),
    id(numba.uint32): _cast(np.uint32),
    id(numba.carray): lambda space, length: space[:length],
    id(leading_zeros): lambda word: 64 - (int(word) % 2**64).bit_length(),
    id(trailing_zeros): lambda word: (int(word) & -int(word)).bit_length() - 1 if word else 64,
    id(to_fixed_tuple): lambda array, length: tuple(array[:length]),
}


def with_stand_in(intrinsic: Any, stand_in: Callable[..., Any]) -> Any:
    """The intrinsic, for which interpreted kernels will call `stand_in`."""
    _stand_ins[id(intrinsic)] = stand_in
    return intrinsic


@functools.cache
def _rebind(function: FunctionType) -> FunctionType:
    """The same code, among globals that Python can run."""
    scope = dict(function.__globals__)
    for name in scope.keys() & function.__code__.co_names:
        value = scope[name]
        is_kernel = isinstance(value, Dispatcher)
        scope[name] = _rebind(value.py_func) if is_kernel else _stand_ins.get(id(value), value)
    return FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)


def _to_python(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_to_python, value))
    return value.item() if isinstance(value, np.generic) else value


def interpret(function: FunctionType, *arguments: Any) -> Any:
    """What the compiled function would do, but for the order in which it may add floats."""
    typed = [np.array(each)[()] if isinstance(each, int | float) else each for each in arguments]
    with np.errstate(all="ignore"):  # machine arithmetic wraps round, and divides by zero
        return _to_python(_rebind(function)(*typed))


def remember_last(function: Callable[..., Any]) -> Callable[..., Any]:
    """A report reads one state's bins twenty times, which only machine code can afford."""
    load = functools.lru_cache(1)(lambda pickled: function(*pickle.loads(pickled)))
    return lambda *arguments: copy.deepcopy(load(pickle.dumps(arguments)))


class Allowance:
    """The time that may still go into interpreting. Processes add theirs to one file's length."""

    def __init__(self, tally: Path) -> None:
        self._tally, self._unsaved, self._spent = tally, 0.0, 0.0
        self._limit = float(os.environ.get("STREAMMETRICS_INTERPRET_SECONDS") or MAX_SECONDS)
        with contextlib.suppress(OSError):
            self._spent = tally.stat().st_size * _TICK

    def covers(self, arguments: tuple[Any, ...]) -> bool:
        first, *others = (each.size if isinstance(each, np.ndarray) else 0 for each in arguments)
        is_short = first <= MAX_STATE_WORDS and max(others, default=0) <= MAX_EVENTS
        return is_short and self._spent < self._limit

    def run(self, function: FunctionType, *arguments: Any) -> Any:
        start = thread_time()
        result = interpret(function, *arguments)
        seconds = thread_time() - start
        self._spent += seconds
        ticks, self._unsaved = divmod(self._unsaved + seconds, _TICK)
        if ticks:
            with contextlib.suppress(OSError), self._tally.open("ab") as file:
                file.write(bytes(int(ticks)))
        return result
