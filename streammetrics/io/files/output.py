"""Writing files so that they appear whole or not at all."""

from __future__ import annotations

import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from streammetrics.io.files.table import FileError


def check_destination(path: Path, keep: Iterable[str | Path] = ()) -> None:
    """Refuse, before a long run, a path that cannot be written or that is one of `keep`."""
    target = _real(path)
    if any(target == _real(other) for other in keep):
        raise FileError(
            f"Writing {path} would replace another file of this run. Choose a new name."
        )
    with writing(path):
        if target.is_dir():
            raise FileError(f"Cannot write {path}: it is a folder.")
        if path.exists() and not os.access(path, os.W_OK):
            raise FileError(f"Cannot write {path}: it is read-only.")
        if not _is_device(path) and not os.access(target.parent, os.W_OK):
            raise FileError(f"Cannot write {path}: its folder is absent or read-only.")


@contextmanager
def writing(place: object) -> Iterator[None]:
    """Word any failure to write. A reader that has had enough, such as `head`, is none."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise FileError(f"Cannot write {place}: {error.strerror}.") from error


def write_atomically(files: Mapping[Path, bytes]) -> None:
    """Replace these files. If one cannot be written, all are left as they were."""
    drafts = {}
    with ExitStack() as stack:
        for path, data in files.items():
            with writing(path):
                if _is_device(path):
                    path.write_bytes(data)
                    continue
                drafts[path] = draft = _real(path).with_name(f".{uuid.uuid4().hex}.tmp")
                with draft.open("xb") as file:
                    stack.callback(draft.unlink, missing_ok=True)
                    if path.exists():
                        shutil.copymode(path, draft)
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
        for path, draft in drafts.items():
            with writing(path):
                draft.replace(_real(path))


def _is_device(path: Path) -> bool:
    """A pipe or a device must stay what it is."""
    return path.exists() and not path.is_file()


def _real(path: str | Path) -> Path:
    return Path(os.path.realpath(path))  # `Path.resolve` raises on a loop of links
