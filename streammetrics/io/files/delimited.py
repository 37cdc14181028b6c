"""CSV, TSV and their kin. Every column comes as text."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial, reduce
from itertools import islice
from typing import NamedTuple, TextIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from streammetrics.core.errors import Setting
from streammetrics.io.columns.arrays import text_array
from streammetrics.io.files.blocks import (
    MAX_ROW_LENGTH,
    QUOTE_ADVICE,
    Block,
    blocks,
    count_byte,
    open_quote_error,
    read_lines,
)
from streammetrics.io.files.header import ROWS_TO_INSPECT, count_filled, find_header, named_row
from streammetrics.io.files.table import EMPTY, Chunk, FileError, TableReader
from streammetrics.io.spec import ReadOptions

# The comma comes last, and so loses ties, because it is also a decimal mark.
_SEPARATORS = "\t;|,"
_MAX_CELLS = 1 << 22  # in a block whose short rows are padded


class _Row(NamedTuple):
    cells: list[str]
    lines_before: int
    lines_through: int


def open_delimited(
    head: bytes, stream: TextIO, options: ReadOptions, expected: frozenset[str]
) -> TableReader:
    """The table whose text is `head` and then `stream`."""
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_LENGTH))
    separator = options.separator or _find_separator(head, expected, options.quotes)
    if len(separator) != 1 or not separator.isascii() or separator in '"\r\n':
        raise FileError(
            Setting("`separator`") + f" is {separator!r}, but must be one character, such as ';'."
        )
    rows = _read_top(_rows(head, separator, options.quotes), expected, options.header)
    if not rows:
        if read_lines(stream):
            raise FileError("It starts with millions of blank rows or characters. Remove them.")
        return EMPTY
    names, first = find_header([row.cells for row in rows], expected, options.header)
    if separator == " " and names[0] == "#":  # as numpy.savetxt writes its header
        del names[0]
    elif separator != "," and _has_row_numbers(rows[first:], len(names)):
        names.insert(0, "")
    lines_above = rows[first - 1].lines_through if first else 0
    body = b"".join(head.split(b"\n", lines_above)[lines_above:])
    parser = _Parser(separator, len(names), options.quotes)

    def chunks(indices: Sequence[int]) -> Iterator[Chunk]:
        for block in blocks(body, stream, lines_above + 1, parser.unfinished_row):
            yield Chunk(partial(parser.parse, block, indices), partial(parser.place, block))

    return TableReader(names, chunks)


def _read_top(rows: Iterator[_Row], expected: frozenset[str], header: bool | None) -> list[_Row]:
    """Enough rows to find the header by. Two will do if the first plainly names the second."""
    top = list(islice(rows, 2))
    cells = [row.cells for row in top]
    if header is False or named_row(cells, expected) != 0 or len(cells[-1]) > len(cells[0]):
        top += islice(rows, ROWS_TO_INSPECT - 2)
    return top


def _has_row_numbers(rows: Sequence[_Row], names: int) -> bool:
    """R's write.table puts a number before each row, and no cell for it in the header."""
    numbers = {row.cells[0] for row in rows if len(row.cells) == names + 1}
    is_numbered = len(numbers) == len(rows) and all(map(str.isdecimal, numbers))
    return is_numbered and any(count_filled(row.cells[names:]) for row in rows)


def _rows(text: bytes, separator: str, quotes: bool | None) -> Iterator[_Row]:
    """The rows that are not blank."""
    lines = map(bytes.decode, io.BytesIO(text))
    quote = None if quotes is False else '"'
    reader = csv.reader(lines, delimiter=separator, quotechar=quote, skipinitialspace=True)
    lines_before = 0
    for cells in reader:
        if "".join(cells).strip():
            yield _Row(cells, lines_before, reader.line_num)
        lines_before = reader.line_num


def _find_separator(head: bytes, expected: frozenset[str], quotes: bool | None) -> str:
    """The one that reveals the expected names, or else splits the most rows alike."""

    def top(separator: str) -> Iterator[list[str]]:
        return (row.cells for row in islice(_rows(head, separator, quotes), ROWS_TO_INSPECT))

    def rows_alike(separator: str) -> int:
        rows = list(top(separator))
        widths = Counter(len(row) for row in rows if len(row) > 1)
        return max(widths.values(), default=0) if 2 * widths.total() >= len(rows) else 0

    present = [separator for separator in _SEPARATORS if ord(separator) in head]
    named = [separator for separator in present if named_row(top(separator), expected) is not None]
    if len(named) == 1:
        return named[0]
    splitting = named or [*filter(rows_alike, present)] or [*filter(rows_alike, " ")]
    return max(splitting, key=rows_alike, default=_SEPARATORS[0])


class _Parser:
    def __init__(self, separator: str, width: int, quotes: bool | None) -> None:
        self._quotes = quotes
        self._separator = separator
        self._width = width
        escaped = re.escape(separator).encode()
        self._blank_row = re.compile(rb'\n(?:[ \t%b]|"")++(?![^\n])' % escaped)
        # A quote opens a cell only at the cell's start: the one in `5" disk` is text.
        cell = rb'(?: *+"(?:[^"]++|"")*+"|(?! *"))[^\n%b]*+' % escaped
        short_cell = cell.replace(b'[^"]', rb'[^"\n]')
        # Only text that is all on one line may go on after its closing quote.
        valid_cell = rb'(?: *+"(?:[^"]++|"")*+" *+(?![^\n%b])|%b)' % (escaped, short_cell)

        def rows(cell: bytes, repeat: bytes = b"") -> re.Pattern[bytes]:
            return re.compile(rb"(?:%b(?:%b%b)*+(?:\n|\Z))%b" % (cell, escaped, cell, repeat))

        self._row, self._valid_row = rows(cell), rows(valid_cell)
        self._whole_rows = rows(cell, b"*+")
        self._sure_rows = rows(short_cell if separator == "\t" else valid_cell, b"*+")

    def unfinished_row(self, data: bytes) -> int:
        if self._quotes is False or b'"' not in data or count_byte(data, '"') % 2 == 0:
            return len(data)
        whole = self._whole_rows.match(data)
        return whole.end() if whole else 0

    def parse(self, block: Block, indices: Sequence[int]) -> list[pa.Array | pa.ChunkedArray]:
        try:
            columns = self._parse_regular(block.data, indices)
            if _may_hold_blank_rows(columns):
                data, blanks = self._blank_row.subn(b"\n", b"\n" + block.data)
                columns = self._parse_regular(data, indices) if blanks else columns
        except pa.ArrowInvalid:
            self._check_quotes(block)
            return self._parse_ragged(block, indices)
        if b'"' in block.data and len(columns[0]) < count_byte(block.data[:-1], "\n") + 1:
            self._check_quotes(block)
        return columns

    def _check_quotes(self, block: Block) -> None:
        """Refuse a stray quote at the start of a cell, which would swallow the rows below it."""
        data, start = block.data, 0
        is_quoted = self._quotes is not False and b'"' in data
        while is_quoted and (skipped := self._sure_rows.match(data, start)):
            if (start := skipped.end()) == len(data):
                return
            row = self._row.match(data, start)
            if row is None or (self._quotes is None and self._is_several_rows(row[0])):
                line = block.first_line + data.count(b"\n", 0, start)
                if row is None:
                    raise open_quote_error(line)
                last = line + row[0].count(b"\n", 0, -1)
                problem = (
                    f"A quote makes one row of lines {line:,} to {last:,}, which look like rows of "
                    "their own. "
                )
                other_way = " If they are one row, give " + Setting("`quotes`") + "."
                raise FileError(problem + QUOTE_ADVICE + other_way)
            start = row.end()

    def _is_several_rows(self, row: bytes) -> bool:
        # Many programs write tabs with no quoting, and text seldom holds a tab.
        tabs = {line.count(b"\t") for line in row.split(b"\n") if line}
        is_table = self._separator == "\t" and tabs == {self._width - 1}
        return is_table or not self._valid_row.fullmatch(row)

    def place(self, block: Block, position: int) -> str:
        row = next(islice(self._rows(block), position, None))
        return f"line {block.first_line + row.lines_before:,}"

    def _rows(self, block: Block) -> Iterator[_Row]:
        return _rows(block.data, self._separator, self._quotes)

    def _parse_regular(self, data: bytes, indices: Sequence[int]) -> list[pa.ChunkedArray]:
        wanted = [str(i) for i in indices]
        return pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(
                column_names=[str(i) for i in range(self._width)],
                use_threads=False,
                block_size=len(data) + 1,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self._separator,
                quote_char=self._quotes is not False and '"',
                newlines_in_values=b'"' in data,
            ),
            pyarrow.csv.ConvertOptions(
                include_columns=wanted,
                column_types=dict.fromkeys(wanted, pa.string()),
                check_utf8=False,
            ),
        ).columns

    def _parse_ragged(self, block: Block, indices: Sequence[int]) -> list[pa.Array]:
        """Rows may leave out empty cells at their end, or have some to spare."""
        is_plain = b'"' not in block.data and self._separator != " "
        if is_plain and count_byte(block.data, "\n") * self._width < _MAX_CELLS:
            *columns, spare = _split(
                block.data, self._separator, self._width, [*indices, self._width]
            )
            if not len(_filled_lines(spare, self._separator)):
                return columns
        rows = []
        for cells, lines_before, _ in self._rows(block):
            if len(cells) > self._width and count_filled(cells[self._width :]):
                raise FileError(
                    f"Line {block.first_line + lines_before:,} has {len(cells)} cells, but there "
                    f"are {self._width} columns. A value that holds {self._separator!r} needs "
                    "quotes around it. If that is not the separator, give "
                    + Setting("`separator`")
                    + "."
                )
            rows.append([cells[i] if i < len(cells) else "" for i in indices])
        return [text_array([row[i] for row in rows]) for i in range(len(indices))]


def _split(data: bytes, separator: str, width: int, indices: Sequence[int]) -> list[pa.Array]:
    """Columns of unquoted rows of any length. The one at `width` holds the rest of each."""
    padded = data.replace(b"\n", separator.encode() * width + b"\n") + separator.encode() * width
    lines = pc.split_pattern(text_array([padded.decode()]), "\n").flatten()
    cells = pc.split_pattern(_filled_lines(lines, separator), separator, max_splits=width)
    return [pc.list_slice(cells, i, i + 1).flatten() for i in indices]


def _filled_lines(lines: pa.Array, separator: str) -> pa.Array:
    return lines.filter(pc.binary_length(pc.utf8_trim(lines, " \t" + separator)).cast(pa.bool_()))


def _may_hold_blank_rows(columns: Sequence[pa.ChunkedArray]) -> bool:
    """Whether some row has nothing in any of these columns."""
    has_text = []
    for column in columns:
        stripped = pc.ascii_ltrim_whitespace(column)
        has_text.append(pc.binary_length(stripped).cast(pa.bool_()))
        if pc.all(has_text[-1], min_count=0).as_py():
            return False
    return not pc.all(reduce(pc.or_, has_text)).as_py()
