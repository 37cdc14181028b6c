"""Every call to the file system that finding and reading files needs."""

from __future__ import annotations

import glob
import os
from typing import IO

from streammetrics.io.files.table import FileError


def open_file(path: str) -> IO[bytes]:
    return open(path, "rb")


def exists(path: str) -> bool:
    return os.path.exists(path)


def is_folder(path: str) -> bool:
    return os.path.isdir(path)


def resolve(path: str) -> str:
    """The one name that all the paths to a file share."""
    return os.path.realpath(path)


def list_folder(path: str) -> list[str]:
    """The names in a folder, sorted."""
    try:
        return sorted(os.listdir(path))
    except OSError as error:
        raise FileError(f"{path}: {error.strerror}.") from error


def match(pattern: str) -> list[str]:
    """The paths that fit a glob, sorted."""
    return sorted(glob.glob(os.path.expanduser(pattern), recursive=True))


def contains(folder: str, pattern: str) -> bool:
    """Whether anything under a folder fits a glob."""
    return any(glob.iglob(pattern, root_dir=folder))
