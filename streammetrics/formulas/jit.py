"""How kernels are compiled, and the few machine operations that Numba has no word for."""

from __future__ import annotations

import functools
import os
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from .interpreter import Allowance, remember_last, with_stand_in
from .interrupts import holding_interrupts
from .kernel_cache import KernelCache

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(
    interpretable: bool = False, pure: bool = False, **options: Any
) -> Callable[[Callable[..., Any]], Any]:
    """Compile on first use, without the GIL, and keep the machine code on disk.

    An `interpretable` kernel runs as plain Python for as long as that is quicker than compiling.
    Meanwhile a `pure` one, which changes no argument, remembers its last result.
    """
    # fastmath is explicit because a callee would otherwise inherit its caller's.
    options = {"nogil": True, "error_model": "numpy", "fastmath": False} | options

    def compiled(function: Callable[..., Any]) -> Any:
        dispatcher = numba.njit(**options)(function)
        dispatcher._cache = KernelCache(dispatcher)
        # Numba would search every installed package for extensions, which no kernel uses.
        dispatcher._compilation_chain_init_hook = lambda: None
        _defer_compiling(dispatcher, interpretable, pure)
        return dispatcher

    return compiled


def find_cache_folder() -> str | None:
    """Where this folder's kernels are cached, which may be read-only. None if nowhere."""
    return KernelCache(numba.njit(kernel)).cache_path


@functools.cache
def _allowance() -> Allowance:
    folder = find_cache_folder()
    return Allowance(Path(folder, "interpreted") if folder else Path(os.devnull))


def _defer_compiling(dispatcher: Any, interpretable: bool, pure: bool) -> None:
    """Numba asks this method for code only when it has none, so compiled calls pay nothing."""
    compile_for, cache = dispatcher._compile_for_args, dispatcher._cache

    def run(*arguments: Any) -> Any:
        with holding_interrupts():
            return _allowance().run(dispatcher.py_func, *arguments)

    interpreted = functools.partial(remember_last(run) if pure else run)

    def choose(*arguments: Any) -> Any:
        if interpretable and _allowance().covers(arguments):
            signature = tuple(map(dispatcher.typeof_pyval, arguments))
            if not cache.has(signature, dispatcher.targetctx):
                return interpreted
        with holding_interrupts():
            return compile_for(*arguments)

    dispatcher._compile_for_args = choose


class EntryPoint:
    """`call` runs a kernel on arguments like the example's, without the cost of checking types."""

    def __init__(self, dispatcher: Any, *example: Any) -> None:
        self.call: Callable[..., Any] = self._find_and_call
        self._dispatcher, self._example = dispatcher, example

    def _find_and_call(self, *arguments: Any) -> Any:
        code = self._dispatcher._compile_for_args(*self._example)
        if not isinstance(code, functools.partial):  # it is machine code, and not interpreted
            self.call = code
        return code(*arguments)


def step(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """A part of a kernel. Python cannot call it, which spares compiling a wrapper."""
    return kernel(no_cpython_wrapper=True, no_cfunc_wrapper=True, **options)


def jitable(**options: Any) -> Callable[[Function], Function]:
    """A plain Python function that kernels can call too."""

    def registered(function: Any) -> Any:
        function.jit_options = options  # for the cache's stamp, which cannot see Numba's copy
        return register_jitable(**options)(function) if options else register_jitable(function)

    return registered


def _bitcast(source: Any, target: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(target))

    cast = intrinsic(lambda typing_context, value: (target(source), generate))
    before, after = (struct.Struct("d" if x is types.float64 else "q") for x in (source, target))
    kind = np.dtype(target.name).type
    return with_stand_in(cast, lambda value: kind(*after.unpack(before.pack(value))))


bits_of = _bitcast(types.float64, types.int64)
float_from = _bitcast(types.int64, types.float64)


@intrinsic
def _borrowed(typing_context: Any, array: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        view = context.make_array(array)(context, builder, arguments[0])
        view.meminfo = cgutils.get_null_value(view.meminfo.type)
        return view._getvalue()

    return array(array), generate


# A view that does not count references, which would cost more than the work in a hot loop.
# It must not outlive the array: borrow only arguments, and never return the view to Python.
borrowed = with_stand_in(_borrowed, lambda array: array)


@intrinsic(prefer_literal=True)
def _stack(typing_context: Any, length: Any, dtype: Any) -> Any:
    def generate(context: Any, builder: Any, *_: Any) -> Any:
        item = context.get_data_type(dtype.dtype)
        space = cgutils.alloca_once(builder, item, size=length.literal_value)
        space.align = 64  # no vector spans two cache lines
        return space

    return types.CPointer(dtype.dtype)(length, dtype), generate


# `numba.carray(stack(N, dtype), n)` is scratch space that costs no allocation and aliases nothing.
stack = with_stand_in(_stack, np.empty)


@intrinsic
def _prefetch(typing_context: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        data = context.make_array(array)(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t)
        to_read, keep_close, is_data = map(cgutils.int32_t, (0, 3, 1))
        kind = ir.FunctionType(ir.VoidType(), [address.type, *[cgutils.int32_t] * 3])
        function = builder.module.declare_intrinsic("llvm.prefetch", [address.type], kind)
        builder.call(function, [address, to_read, keep_close, is_data])

    return types.void(array, types.uint64), generate


# `prefetch(array, index)` starts loading an item that will be wanted soon.
prefetch = with_stand_in(_prefetch, lambda array, index: None)
