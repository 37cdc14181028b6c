"""Finding files, and opening each as a table, whatever its format and compression."""

from __future__ import annotations

import bz2
import codecs
import glob
import gzip
import io
import lzma
import os
import re
import shutil
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from streammetrics.core.codec import MAGIC
from streammetrics.core.errors import Setting, StreamMetricsError
from streammetrics.io.event_formats import detect_line_format
from streammetrics.io.files.blocks import read_lines
from streammetrics.io.files.delimited import open_delimited
from streammetrics.io.files.table import FileError, TableReader
from streammetrics.io.spec import ReadOptions

STANDARD_INPUT = "-"
MAX_WORKBOOK_BYTES = 1 << 30  # unpacked: a sheet, unlike the other formats, is held in memory

# Formats are told by their first bytes, since a pipe has no name and part files no extension.
_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda file: pa.CompressedInputStream(file, "zstd"),
    b"\x04\x22\x4d\x18": lambda file: pa.CompressedInputStream(file, "lz4"),
}
PARQUET, _ZIP, _OLD_EXCEL = b"PAR1", b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
_UNSUPPORTED = {
    rb"ARROW1\0": "an Arrow file. Save it as Parquet first",
    rb"\x93NUMPY": "a NumPy array. Save it as CSV first, or pass it to update_many in Python",
    rb"(?s).{257}ustar(  )?\0": "a tar archive. Unpack it first",
    MAGIC + rb"[\0-\x08]": "a saved state. Run merge on it, not report",
}
_CORRUPTION_ERRORS = (EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException)
_ENCODING_ADVICE = (
    "Give its encoding, such as " + Setting("`encoding`") + " cp1252, utf-16 or gb18030."
)


class _FullReads(io.RawIOBase):
    """A buffered file as a raw one, whose reads are short only at its end."""

    def __init__(self, file: Any) -> None:
        self._file = file

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._file.readinto(buffer)


def expand(patterns: Iterable[str]) -> list[str]:
    """The files that names, globs and folders stand for. One that several fit counts once."""
    files: dict[str, str] = {}
    for pattern in patterns:
        if pattern == STANDARD_INPUT or os.path.exists(pattern):
            matches = [pattern]
        else:
            matches = sorted(glob.glob(os.path.expanduser(pattern), recursive=True))
        found = [file for match in matches for file in _files_under(match)]
        if not found:
            raise FileError(f"No file matches {pattern}.")
        for file in found:
            files.setdefault(os.path.realpath(file), file)
    return list(files.values())


def display_name(path: str) -> str:
    """What messages call a file."""
    return "standard input" if path == STANDARD_INPUT else path


@contextmanager
def open_binary(path: str) -> Iterator[IO[bytes]]:
    """A file or standard input. Any error in reading it is worded with its name."""
    name = display_name(path)
    try:
        with ExitStack() as stack:
            piped = path == STANDARD_INPUT
            if piped and sys.stdin is None:
                raise FileError("It is closed. Name a file.")
            yield sys.stdin.buffer if piped else stack.enter_context(open(path, "rb"))
    except UnicodeError as error:
        raise FileError(f"{name}: Its text cannot be decoded. " + _ENCODING_ADVICE) from error
    except StreamMetricsError as error:
        raise FileError(f"{name}: " + error.message) from error
    except MemoryError as error:
        raise FileError(f"{name}: There is not enough memory to read it.") from error
    except (OSError, *_CORRUPTION_ERRORS) as error:
        cause = getattr(error, "strerror", None) or f"It is damaged or cut short ({error})"
        raise FileError(f"{name}: {cause}.") from error


@contextmanager
def open_table(
    file: IO[bytes], options: ReadOptions, expected: frozenset[str] = frozenset()
) -> Iterator[TableReader]:
    """The table in a file. `expected` names help to find its header below any titles.

    >>> file = io.BufferedReader(io.BytesIO(b"Results\\nwon;chance\\n1;0,7\\n"))
    >>> with open_table(file, ReadOptions()) as table:
    ...     table.names, [chunk.parse()[0].to_pylist() for chunk in table.chunks([1])]
    (['won', 'chance'], [['0,7']])
    """
    with ExitStack() as stack:
        yield _open(file, options, expected, stack)


def _files_under(path: str, above: frozenset[str] = frozenset()) -> list[str]:
    if path == STANDARD_INPUT or not os.path.isdir(path):
        return [path]
    if (real := os.path.realpath(path)) in above:  # a link back to a folder that holds it
        return []
    # Spark and Hive keep their markers and checksums under names that start with _ or a dot.
    try:
        children = sorted(child for child in Path(path).iterdir() if child.name[0] not in "._")
    except OSError as error:
        raise FileError(f"{path}: {error.strerror}.") from error
    return [file for child in children for file in _files_under(str(child), above | {real})]


def _open(
    file: Any, options: ReadOptions, expected: frozenset[str], stack: ExitStack, packed: int = 0
) -> TableReader:
    if packed > 2:
        raise FileError("It is compressed more than twice over. Unpack it first.")
    if packed or not file.seekable():  # one read from a pipe may give too few bytes to tell by
        file = io.BufferedReader(_FullReads(file))
    start = file.peek(8)
    for magic, kind in _UNSUPPORTED.items():
        if re.match(magic, start):
            raise FileError(f"It is {kind}.")
    for magic, decompress in _DECOMPRESSORS.items():
        if start.startswith(magic):
            return _open(
                stack.enter_context(decompress(file)), options, expected, stack, packed + 1
            )
    if not start.startswith((PARQUET, _ZIP, _OLD_EXCEL)):
        return _open_text(file, options, expected, stack)

    if packed or not file.seekable():  # these formats keep their index at the end
        spooled = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        shutil.copyfileobj(file, spooled)
        file = spooled
    if start.startswith(PARQUET):
        from streammetrics.io.files.parquet import open_parquet

        return open_parquet(file)
    if start.startswith(_ZIP):
        archive = stack.enter_context(zipfile.ZipFile(file))
        if not {"[Content_Types].xml", "mimetype"} & set(archive.namelist()):
            member = stack.enter_context(_only_member(archive))
            return _open(member, options, expected, stack, packed + 1)
        if sum(member.file_size for member in archive.infolist()) > MAX_WORKBOOK_BYTES:
            raise FileError("It unpacks to more than a workbook's limit of 1 GiB. Save it as CSV.")
    from streammetrics.io.files.workbook import open_workbook

    file.seek(0)
    return open_workbook(file, options, expected)


def _only_member(archive: zipfile.ZipFile) -> IO[bytes]:
    members = [m for m in archive.infolist() if not m.is_dir() and "__MACOSX" not in m.filename]
    if len(members) != 1:
        raise FileError(f"The archive holds {len(members)} files, not one. Unpack it first.")
    try:
        return archive.open(members[0])
    except RuntimeError as error:  # a password, or a method that Python lacks
        raise FileError("The archive is encrypted or of a rare kind. Unpack it first.") from error


def _open_text(
    file: IO[bytes], options: ReadOptions, expected: frozenset[str], stack: ExitStack
) -> TableReader:
    try:
        stream = io.TextIOWrapper(file, options.encoding)
    except LookupError:
        raise FileError(f"{options.encoding!r} is no encoding. " + _ENCODING_ADVICE) from None
    stack.callback(stream.detach)  # the file is the caller's to close
    head = read_lines(stream).removeprefix(codecs.BOM_UTF8)
    if head.count(b"\0", 0, 100) > 2:
        raise FileError(f"It is not {options.encoding} text, Parquet or xlsx. " + _ENCODING_ADVICE)
    if format_name := detect_line_format(head):
        from streammetrics.io.files.event_lines import open_event_lines

        return open_event_lines(head, stream, format_name)
    return open_delimited(head, stream, options, expected)
