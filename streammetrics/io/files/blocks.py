"""Cutting text into blocks of whole lines, which threads can parse side by side."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import TextIO

import numpy as np

from streammetrics.core.errors import Setting
from streammetrics.io.files.table import FileError

BLOCK_SIZE = 3 << 20
_PIECES = 32
MAX_ROW_LENGTH = 1 << 24
TOO_LONG = f"is longer than the limit of {MAX_ROW_LENGTH:,} characters"
QUOTE_ADVICE = "If quotes are only text in this file, give " + Setting("no_quotes") + "."


@dataclass(frozen=True)
class Block:
    """Whole rows in UTF-8, whose lines end in a line feed."""

    data: bytes
    first_line: int


def read_lines(stream: TextIO, may_stop_short: bool = False) -> bytes:
    """About `BLOCK_SIZE` characters, up to the end of a line, in UTF-8.

    A line that is too long is an error, or with `may_stop_short` is left unfinished.
    """
    # Decoding copies text several times over, which is cheap only while it fits the CPU's cache.
    pieces = islice(iter(partial(stream.read, BLOCK_SIZE // _PIECES), ""), _PIECES)
    encoded = [piece.encode() for piece in pieces]
    rest = stream.readline(MAX_ROW_LENGTH)
    if len(rest) == MAX_ROW_LENGTH and not may_stop_short:
        raise FileError(f"A line {TOO_LONG}.")
    return b"".join([*encoded, rest.encode()])


def blocks(
    head: bytes,
    stream: TextIO,
    first_line: int = 1,
    unfinished_row: Callable[[bytes], int] = len,
) -> Iterator[Block]:
    """The lines of `head`, then those of `stream`.

    `unfinished_row` gives the offset at which a row that goes on in the next block starts.
    """
    carried = b""
    text = head or read_lines(stream)
    while text:
        data = carried + text
        end = unfinished_row(data)
        data, carried = data[:end], data[end:]
        if data:
            yield Block(data, first_line)
            first_line += count_byte(data, "\n")
        if len(carried) > MAX_ROW_LENGTH:
            raise FileError(f"The row at line {first_line:,} {TOO_LONG}. " + QUOTE_ADVICE)
        text = read_lines(stream)
    if carried:
        raise open_quote_error(first_line)


def open_quote_error(line: int) -> FileError:
    return FileError(
        f"The row at line {line:,} opens a quote that is never closed. " + QUOTE_ADVICE
    )


def count_byte(data: bytes, character: str) -> int:
    """`bytes.count`, but vectorised and without the GIL."""
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord(character)))
