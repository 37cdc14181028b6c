"""The disk cache of compiled kernels.

Numba's own cache stamps a kernel by its file alone, although the machine code also holds callees
and constants from other files. It also writes its index before the code, so a failed write leaves
a fresh index that points at stale code. Here each signature has one file, replaced atomically,
whose checksum covers both the code and everything that it was compiled from.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
import os
import pickle
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import llvmlite
import numba
import numpy as np
from llvmlite import binding as llvm
from numba.core import caching
from numba.core.dispatcher import Dispatcher
from numba.core.runtime import rtsys
from numba.core.serialize import dumps
from numba.extending import _Intrinsic

# Code from these packages is identified by its name and their versions.
LIBRARIES = frozenset({"llvmlite", "numba", "numpy", *sys.stdlib_module_names})
VERSIONS = (sys.version, llvmlite.__version__, numba.__version__, np.__version__)
CHECKSUM_BYTES = hashlib.sha256().digest_size


class _GivenFolder(caching.UserProvidedCacheLocator):
    """`NUMBA_CACHE_DIR`, even if it is read-only, as in an image. Numba would pass over it."""

    def ensure_cache_path(self) -> None:
        os.makedirs(self.get_cache_path(), exist_ok=True)


class _Folders(caching.CompileResultCacheImpl):
    _locator_classes = (
        _GivenFolder,
        caching.InTreeCacheLocator,
        caching.UserWideCacheLocator,
        caching.ZipCacheLocator,
    )


class _Unpickler(pickle.Unpickler):
    """Leaves out the environments of Numba's own functions where they hold no constants.

    Each would import its module, and some of those import much of SciPy.
    """

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)

        def rebuild_if_used(home: str, constants: list[Any], *others: Any) -> Any:
            return found(home, constants, *others) if constants or not _is_library(home) else None

        return rebuild_if_used if name == "_rebuild_env" else found


class KernelCache(caching.NullCache):
    """Numba still chooses the folder and serializes the code. Any failure is a cache miss."""

    def __init__(self, dispatcher: Any) -> None:
        self._py_func, self._options = dispatcher.py_func, dispatcher.targetoptions

    @functools.cached_property
    def _impl(self) -> Any:
        """None if no folder is usable. Finding one takes a trial write, so it waits for a call."""
        with contextlib.suppress(RuntimeError, OSError):
            return _Folders(self._py_func)

    @property
    def cache_path(self) -> str | None:
        return self._impl and self._impl.locator.get_cache_path()

    def has(self, signature: Any, context: Any) -> bool:
        """Whether this signature has been compiled before, from these sources or others."""
        return bool(self._impl) and os.path.exists(self._path(signature, context.codegen()))

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba's own would import all that a compiler needs. Loaded code needs only the runtime.
        rtsys.initialize(context)
        if not self._impl:
            return None
        try:
            content = self._path(signature, context.codegen()).read_bytes()
        except OSError:
            return None
        checksum, payload = content[:CHECKSUM_BYTES], content[CHECKSUM_BYTES:]
        if checksum != self._checksum(signature, payload):  # stale or damaged
            return None
        try:
            saved_signature, code = _Unpickler(io.BytesIO(payload)).load()
        except Exception:  # such as a class that has moved to another module
            return None
        return self._rebuild(context, code) if saved_signature == signature else None

    def _rebuild(self, context: Any, code: Any) -> Any:
        """Beside the machine code lies LLVM bitcode, for kernels that are compiled later to link.

        Parsing and scanning that is two thirds of a load. So Numba is handed a stub that names
        only the entry from Python, and gets the bitcode if it comes to link it.
        """
        library, function, *rest, environments = code
        rest.append([each for each in environments if each is not None])
        if self._options.get("no_cpython_wrapper"):  # a step is loaded only to be linked
            return self._impl.rebuild(context, (library, function, *rest))
        name, kind, (machine_code, bitcode) = library
        stub = llvm.parse_assembly(f'@"{function.llvm_cpython_wrapper_name}" = global i8 0')
        library = name, kind, (machine_code, stub.as_bitcode())
        result = self._impl.rebuild(context, (library, function, *rest))
        result.library._get_module_for_linking = functools.partial(llvm.parse_bitcode, bitcode)
        return result

    def save_overload(self, signature: Any, result: Any) -> None:
        if not (self._impl and self._impl.check_cachable(result)):
            return
        _summarize_function.cache_clear()  # a constant may have been patched since it was read
        payload = dumps((signature, self._impl.reduce(result)))
        path = self._path(signature, result.codegen)
        temporary = path.with_suffix(f".{uuid.uuid4().hex[:16]}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary.write_bytes(self._checksum(signature, payload) + payload)
            os.replace(temporary, path)
        except OSError:  # a full or read-only disk: the next process compiles again
            with contextlib.suppress(OSError):
                temporary.unlink()

    def _path(self, signature: Any, codegen: Any) -> Path:
        variant = hashlib.sha256(repr((signature, codegen.magic_tuple())).encode()).hexdigest()
        return Path(str(self.cache_path), f"{self._impl.filename_base}.{variant[:16]}.nbc")

    def _checksum(self, signature: Any, payload: bytes) -> bytes:
        return hashlib.sha256(stamp(self._py_func, self._options, signature) + payload).digest()


def stamp(*values: Any) -> bytes:
    """A hash of these values, and of all the code and constants that they refer to.

    It reads the loaded objects and not their files, which may have changed since the import.
    """
    digest, functions = _summarize((VERSIONS, values))
    digests, queue, seen = [digest], list(functions), dict[FunctionType, int]()
    for function in queue:  # the queue grows on the way
        if function not in seen:
            seen[function] = len(seen)
            digest, callees = _summarize_function(function)
            digests.append(digest)
            queue += callees
    calls = repr([seen[function] for function in queue])  # which function each callee is
    return hashlib.sha256(b"".join(digests) + calls.encode()).digest()


@functools.cache  # kernels share most of their steps
def _summarize_function(function: FunctionType) -> tuple[bytes, list[FunctionType]]:
    return _summarize(list(_function_parts(function)))


def _summarize(value: Any) -> tuple[bytes, list[FunctionType]]:
    """A hash that is the same in every process, and the functions that it leaves to be hashed."""
    words, functions, stack = [], [], [value]
    while stack:
        value = stack.pop()
        if value is None or isinstance(value, (int, float, str, bytes)):
            words.append(repr(value))
        elif isinstance(value, (tuple, list)):
            words.append(f"{len(value)} of {getattr(value, '_fields', None)}")
            stack += value
        elif isinstance(value, FunctionType) and not _is_library(value.__module__):
            words.append("callee")
            functions.append(value)
        else:
            words.append(type(value).__name__)
            stack.append(_parts(value))
    return hashlib.sha256("\0".join(words).encode()).digest(), functions


def _parts(value: Any) -> Any:
    """What matters to the compiler about an object, as simpler values."""
    if isinstance(value, Dispatcher):
        return value.py_func, value.targetoptions
    if isinstance(value, CodeType):
        names = repr((value.co_names, value.co_varnames, value.co_freevars, value.co_argcount))
        return value.co_code.hex(), value.co_exceptiontable, names, value.co_consts
    if isinstance(value, _Intrinsic):
        return value._defn, value._ctor_kwargs
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, (set, frozenset)):
        return sorted(value, key=repr)
    if isinstance(value, np.ndarray):
        return str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, numba.types.BaseTuple):  # its name omits a named tuple's fields
        return value.name, getattr(value, "fields", None), value.types
    if isinstance(value, (type, FunctionType)):
        members = [repr(item) for item in getattr(value, "__members__", {}).values()]  # an enum
        fields = getattr(value, "_fields", None), getattr(value, "_field_defaults", None)
        return value.__module__, value.__qualname__, members, fields
    return repr(value)  # if this holds an address, the kernel is compiled again, which is safe


def _function_parts(function: FunctionType) -> Iterator[Any]:
    yield function.__code__
    yield function.__defaults__
    yield function.__dict__.get("jit_options")
    names = dict.fromkeys(_names(function.__code__))
    values = [cell.cell_contents for cell in function.__closure__ or ()]
    values += [function.__globals__[name] for name in names if name in function.__globals__]
    searched = set()
    for value in values:  # the list grows on the way
        yield value
        if isinstance(value, ModuleType) and not (value in searched or _is_library(value.__name__)):
            # `layout.COUNT` leaves two separate names in the code, so try each on the module.
            searched.add(value)
            values += [vars(value)[name] for name in names if name in vars(value)]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in LIBRARIES
