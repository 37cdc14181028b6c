"""Writing files so that they appear whole or not at all."""

from __future__ import annotations

import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from streammetrics.io.files import storage
from streammetrics.io.files.object_store import Url
from streammetrics.io.files.table import FileError


def check_destination(name: str, keep: Iterable[str] = ()) -> None:
    """Refuse, before a long run, a path that cannot be written or that is one of `keep`."""
    path = storage.locate(name)
    if is_among(path, keep):
        raise FileError(
            f"Writing {path} would replace another file of this run. Choose a new name."
        )
    with writing(path):
        problem = _object_problem(path) if isinstance(path, Url) else _file_problem(Path(path))
    if problem:
        raise FileError(f"Cannot write {path}: {problem}.")


def is_among(name: str, others: Iterable[str]) -> bool:
    """Whether any of the others is the same file."""
    target = storage.resolve(storage.locate(name))
    return any(target == storage.resolve(storage.locate(other)) for other in others)


def _file_problem(path: Path) -> str | None:
    if _real(path).is_dir():
        return "it is a folder"
    if path.exists() and not os.access(path, os.W_OK):
        return "it is read-only"
    if not _is_device(path) and not os.access(_real(path).parent, os.W_OK):
        return "its folder is absent or read-only"
    return None


def _object_problem(url: Url) -> str | None:
    with suppress(PermissionError):  # a key may be allowed only to write
        if (info := url.store.find(url)) is not None and not info.is_file:
            return "it is a folder"
        if info is None and url.store.find(Url(url.store, "")) is None:
            return "its bucket does not exist"
    return None


@contextmanager
def writing(place: object) -> Iterator[None]:
    """Word any failure to write. A reader that has had enough, such as `head`, is none."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise FileError(f"Cannot write {place}: {error.strerror}.") from error


def write_atomically(files: Mapping[str, bytes]) -> None:
    """Replace these files. If one cannot be written, all are left as they were.

    An upload cannot be taken back, so of several, those before a failed one stay.
    """
    drafts, uploads = {}, []
    with ExitStack() as stack:
        for name, data in files.items():
            if isinstance(place := storage.locate(name), Url):
                uploads.append((place, data))
                continue
            path = Path(place)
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
        for url, data in uploads:
            with writing(url):
                url.store.write(url, data)
        for path, draft in drafts.items():
            with writing(path):
                draft.replace(_real(path))


def _is_device(path: Path) -> bool:
    """A pipe or a device must stay what it is."""
    return path.exists() and not path.is_file()


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # `Path.resolve` raises on a loop of links
