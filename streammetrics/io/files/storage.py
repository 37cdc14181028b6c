"""Every call that finding and reading files makes to a disk or to an object store.

A path is local, or a `Url` that `locate` gave. Local paths go to the operating system, since
Arrow's file system knows neither pipes nor links.
"""

from __future__ import annotations

import glob
import os
import re
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import PurePath
from typing import IO

from streammetrics.io.files.object_store import Url, parse_url
from streammetrics.io.files.table import FileError


def locate(text: str) -> str:
    """The path that a user's text stands for. Only this is safe to show."""
    if isinstance(text, Url) or not re.match(r"\w\w+://", text):
        return text
    if text.startswith("file:///"):
        from urllib.request import url2pathname

        return url2pathname(text.removeprefix("file://"))
    return parse_url(text)


@contextmanager
def _naming(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileError(f"{path}: {error.strerror}.") from error


def open_file(path: str) -> AbstractContextManager[IO[bytes]]:
    return path.store.open_file(path) if isinstance(path, Url) else open(path, "rb")


def exists(path: str) -> bool:
    with _naming(path):
        return bool(path.store.find(path)) if isinstance(path, Url) else os.path.exists(path)


def is_folder(path: str) -> bool:
    if not isinstance(path, Url):
        return os.path.isdir(path)
    with _naming(path):
        return (info := path.store.find(path)) is not None and not info.is_file


def file_size(path: str) -> int | None:
    """None for a folder or a pipe."""
    if not isinstance(path, Url):
        return os.path.getsize(path) if os.path.isfile(path) else None
    with _naming(path):
        return None if (info := path.store.find(path)) is None else info.size


def resolve(path: str) -> str:
    """The one name that all the paths to a file share."""
    if isinstance(path, Url):
        return f"{path.store.identity}/{path.key}"
    return os.path.realpath(path)


def join(folder: str, name: str) -> str:
    return folder / name if isinstance(folder, Url) else str(PurePath(folder, name))


def parents(path: str) -> list[str]:
    """The folders that really hold a path, from the nearest outwards."""
    if isinstance(path, Url):
        return [path.parent, *parents(path.parent)] if path.key else []
    return [str(folder) for folder in PurePath(resolve(path)).parents]


def one_of_each_folder(paths: Iterable[str]) -> Iterable[str]:
    """Enough of these paths to have all their `parents`, which are slow to find."""

    def place(path: str) -> tuple[str, bool]:
        if isinstance(path, Url):
            return resolve(path.parent), True
        with suppress(OSError, ValueError):
            if stat.S_ISREG(os.lstat(path).st_mode):
                return os.path.dirname(path), True
        return path, False

    return {place(path): path for path in paths}.values()


def list_folder(path: str) -> list[str]:
    """The names in a folder, sorted."""
    with _naming(path):
        return sorted(path.store.list_folder(path) if isinstance(path, Url) else os.listdir(path))


def match(pattern: str) -> list[str]:
    """The paths that fit a glob, sorted."""
    if not isinstance(pattern, Url):
        return sorted(glob.glob(os.path.expanduser(pattern), recursive=True))
    with _naming(pattern):
        return sorted(_match_objects(Url(pattern.store, ""), pattern.key.split("/")))


def can_list(folder: str) -> bool:
    """A store's key is often good for one prefix only, or only for objects that it names."""
    if not isinstance(folder, Url):
        return os.access(folder, os.R_OK) or not os.path.isdir(folder)
    with _naming(folder):
        try:
            folder.store.list_folder(folder)  # one request, which answers for every name
        except PermissionError:
            return False
    return True


def contains(folder: str, pattern: str) -> bool:
    """Whether anything under a folder is seen to fit a glob."""
    if not isinstance(folder, Url):
        return any(glob.iglob(pattern, root_dir=folder))
    with _naming(folder), suppress(PermissionError):
        return any(_match_objects(folder, pattern.split("/")))
    return False


def _match_objects(url: Url, steps: Sequence[str]) -> Iterator[Url]:
    """As `glob` does, listing only the folders that a wildcard is in."""
    if not steps:
        yield from [url] if url.store.find(url) else []
        return
    step, *rest = steps
    if not glob.has_magic(step):
        if not url.store.is_known_absent(url / step):
            yield from _match_objects(url / step, rest)
        return
    if step == "**":
        yield from _match_objects(url, rest)
    for name, info in url.store.list_folder(url).items():
        is_shown = step.startswith(".") or not name.startswith(".")
        if is_shown and fnmatchcase(name, step) and not (rest and info.is_file):
            goes_deeper = step == "**" and not info.is_file
            yield from _match_objects(url / name, steps if goes_deeper else rest)
