"""Writing files so that they appear whole or not at all."""

from __future__ import annotations

import os
import shutil
import uuid
from collections.abc import Iterable
from pathlib import Path

from streammetrics.io.formats.table import FileError


def check_destination(path: Path, keep: Iterable[str | Path] = ()) -> None:
    """Refuse, before a long run, a path that cannot be written or that is one of `keep`."""
    target = path.resolve()
    if any(target == Path(other).resolve() for other in keep):
        raise FileError(
            f"Writing {path} would replace another file of this run. Choose a new name."
        )
    if target.is_dir():
        raise FileError(f"Cannot write {path}: it is a folder.")
    if not path.exists() and not os.access(target.parent, os.W_OK):
        raise FileError(f"Cannot write {path}: its folder is absent or read-only.")


def write_atomically(path: Path, data: bytes) -> None:
    """Replace the file at `path`, or leave it as it was."""
    try:
        if path.exists() and not path.is_file():  # a pipe or a device must stay what it is
            path.write_bytes(data)
        else:
            _replace(path.resolve(), data)
    except OSError as error:
        raise FileError(f"Cannot write {path}: {error.strerror}.") from error


def _replace(target: Path, data: bytes) -> None:
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
