"""Opening a file as a table, whatever its format and compression."""

from __future__ import annotations

import codecs
import io
import re
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

from streammetrics.core.codec import MAGIC
from streammetrics.core.errors import Setting, StreamMetricsError
from streammetrics.io.compression import COMPRESSIONS, CORRUPTION_ERRORS
from streammetrics.io.event_formats import detect_line_format
from streammetrics.io.files import storage
from streammetrics.io.files.batches import open_arrow_file, open_arrow_stream, open_npz
from streammetrics.io.files.blocks import read_lines
from streammetrics.io.files.delimited import open_delimited
from streammetrics.io.files.finding import DELTA, STANDARD_INPUT, table_format
from streammetrics.io.files.table import FileError, Source, TableReader
from streammetrics.io.spec import ReadOptions

MAX_UNPACKED_BYTES = 1 << 30  # of a workbook or an .npz file, which are held in memory

# Formats are told by their first bytes, since a pipe has no name and part files no extension.
_DECOMPRESSORS = {each.magic: each.open for each in COMPRESSIONS}
PARQUET, _ZIP, _OLD_EXCEL = b"PAR1", b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
_ARROW_FILE, _ARROW_STREAM = b"ARROW1\0", b"\xff\xff\xff\xff"
_AVRO = b"Obj\x01"
_UNSUPPORTED = {
    rb"FEA1[\0-\x08]": "a Feather file of version 1. Save it with version=2",
    rb"ORC[\0-\x08\x11]": "an ORC file. Save it as Parquet first",
    rb"\x80[\x02-\x05]": "a pickle, which could run code if it were read. Save it as Parquet",
    rb"\x93NUMPY": "a NumPy array. Save it with names: numpy.savez(FILE, label=..., score=...)",
    rb"(?s).{257}ustar(  )?\0": "a tar archive. Unpack it first",
    MAGIC + rb"[\0-\x08]": "a saved state. Run merge on it, not report",
}
_OBJECT = rb'\s*+\{\s*+["}]'
_JSON_START = re.compile(rb"(\xef\xbb\xbf)?(\s*+\[)?" + _OBJECT)
# An array of objects, or an object that is alone or whose first line does not end it.
_JSON_DOCUMENT = re.compile(
    rb"\s*+\[(%b|\s*+\]\s*+\Z)|(?=%b)\s*+(.*+\s*+\Z|.*(\[ *+\n|[{,:] *+\n(?!\{)))"
    % (_OBJECT, _OBJECT)
)
_CORRUPTION_ERRORS = (*CORRUPTION_ERRORS, zipfile.BadZipFile)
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


def display_name(path: Source) -> str:
    """What messages call a file."""
    if isinstance(path, TableReader):
        return "The data"
    return "standard input" if path == STANDARD_INPUT else str(storage.locate(path))


@contextmanager
def open_binary(path: str) -> Iterator[IO[bytes]]:
    """A file or standard input. Any error in reading it is worded with its name."""
    path = storage.locate(path)
    with naming_errors(path), ExitStack() as stack:
        piped = path == STANDARD_INPUT
        if piped and sys.stdin is None:
            raise FileError("It is closed. Name a file.")
        yield sys.stdin.buffer if piped else stack.enter_context(storage.open_file(path))


@contextmanager
def open_path(
    path: Source, options: ReadOptions, expected: frozenset[str]
) -> Iterator[tuple[TableReader, Callable[[], int]]]:
    """The table at one of `expand`'s paths, and a function that gives the bytes read of it."""
    if isinstance(path, TableReader):
        yield path, lambda: 0
        return
    if path != STANDARD_INPUT and table_format(path) == DELTA:
        from streammetrics.io.files.delta import open_delta

        with naming_errors(path):
            yield open_delta(path), lambda: 0
        return
    with open_binary(path) as file, open_table(file, options, expected) as table:
        # A buffered file's `tell` takes no lock, and would mislead a thread that reads it.
        raw = getattr(file, "raw", file)
        yield table, lambda: raw.tell() if not raw.closed and raw.seekable() else 0


@contextmanager
def naming_errors(path: Source) -> Iterator[None]:
    """Word any error in reading a file with its name."""
    if isinstance(path, TableReader):
        yield
        return
    name = display_name(path)
    try:
        yield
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
    if start.startswith(_ARROW_STREAM):
        return open_arrow_stream(file)
    if start.startswith(_AVRO):
        from streammetrics.io.files.avro import open_avro

        return open_avro(file)
    if not start.startswith((PARQUET, _ARROW_FILE, _ZIP, _OLD_EXCEL)):
        return _open_text(file, options, expected, stack)

    if packed or not file.seekable():  # these formats keep their index at the end
        spooled = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        shutil.copyfileobj(file, spooled)
        file = spooled
    if start.startswith(PARQUET):
        from streammetrics.io.files.parquet import open_parquet

        return open_parquet(file)
    if start.startswith(_ARROW_FILE):
        return open_arrow_file(file)
    if start.startswith(_ZIP):
        archive = stack.enter_context(zipfile.ZipFile(file))
        is_npz = {name[-4:] for name in archive.namelist()} == {".npy"}
        if not is_npz and not {"[Content_Types].xml", "mimetype"} & set(archive.namelist()):
            member = stack.enter_context(_only_member(archive))
            return _open(member, options, expected, stack, packed + 1)
        if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise FileError(
                "It unpacks to more than 1 GiB, the limit for a workbook or an .npz file. "
                "Save it as CSV or Parquet."
            )
        if is_npz:
            return open_npz(archive)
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
    file: Any, options: ReadOptions, expected: frozenset[str], stack: ExitStack
) -> TableReader:
    may_be_json = bool(_JSON_START.match(file.peek(8)))  # whose one line may be the whole file
    try:
        stream = io.TextIOWrapper(file, options.encoding)
    except LookupError:
        raise FileError(f"{options.encoding!r} is no encoding. " + _ENCODING_ADVICE) from None
    stack.callback(stream.detach)  # the file is the caller's to close
    head = read_lines(stream, may_be_json).removeprefix(codecs.BOM_UTF8)
    if head.count(b"\0", 0, 100) > 2:
        raise FileError(f"It is not {options.encoding} text, Parquet or xlsx. " + _ENCODING_ADVICE)
    if may_be_json and head.strip().count(b"\n") == 0:  # only the next line shows if it is alone
        head += read_lines(stream, may_be_json)
    if _JSON_DOCUMENT.match(head):
        from streammetrics.io.files.json_document import open_json_document

        return open_json_document(head, stream, expected)
    if format_name := detect_line_format(head):
        from streammetrics.io.files.event_lines import open_event_lines

        return open_event_lines(head, stream, format_name)
    return open_delimited(head, stream, options, expected)
