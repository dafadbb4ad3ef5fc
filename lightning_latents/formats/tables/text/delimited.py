"""Parse CSV and TSV as people save them, into columns of text. `cell_types` then finds the numbers among them.

The first lines tell the delimiter and the header. `pyarrow.csv` parses the rest.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from lightning_latents.errors import LatentsError, examples

# Ties go to the first: decimal commas can line up as well as the semicolons between them do.
_DELIMITERS = "\t;|,"
_DELIMITER_LINE = re.compile(rb'"?sep=([\t;|,])"?[\t;|,]*\n')  # Excel's way of naming the delimiter
_HEAD_BYTES = 2**20
_HEAD_RECORDS = 200
_BLOCK_BYTES = 2**24  # and so the longest row
_NUMBER = re.compile(r"[+-]?[0-9][0-9.,]*")


@dataclass(frozen=True)
class _Record:
    """A row of cells. With quotes it may span several lines."""

    cells: list[str]
    last_line: int

    @property
    def filled(self) -> int:
        """The number of cells up to the last one that is not blank."""
        return max(place for place, cell in enumerate(self.cells, 1) if cell)


@dataclass(frozen=True)
class _Head:
    """The first records of a file as one delimiter cuts them, and the number of cells that most of them have."""

    delimiter: str
    records: list[_Record]
    width: int

    @property
    def fit(self) -> tuple[bool, float]:
        """The higher, the likelier the delimiter. A file of one column counts as having commas."""
        if self.width == 1:
            return False, self.delimiter == ","
        fitting = sum(len(record.cells) == self.width for record in self.records)
        return True, fitting / len(self.records)


def read_delimited(texts: Sequence[tuple[str, bytes]]) -> tuple[dict[str, pa.ChunkedArray], str]:
    """The columns of files that make one table, and the first file's delimiter.

    `texts` holds each file's label, and its content from `to_utf8`. Cells lose the spaces around them, and blank rows
    and repeated headers are dropped. A column with a blank header is named as pandas names it: `Unnamed: 0`.
    """
    first_label, first_data = texts[0]
    first, delimiter = _read_file(first_data, first_label)
    chunks = {name: list(column.chunks) for name, column in first.items()}
    for label, data in texts[1:]:
        columns, _ = _read_file(data, label)
        if columns.keys() != first.keys():
            raise LatentsError(
                f"{label} has the columns {examples(columns, 30)}, but {first_label} has {examples(first, 30)}. "
                "The files of one table must agree."
            )
        for name, column in columns.items():
            chunks[name] += column.chunks
    return {name: pa.chunked_array(parts, pa.large_string()) for name, parts in chunks.items()}, delimiter


def _read_file(data: bytes, label: str) -> tuple[dict[str, pa.ChunkedArray], str]:
    delimiters = _DELIMITERS
    named_delimiter = _DELIMITER_LINE.match(data)
    if named_delimiter:
        delimiters = named_delimiter[1].decode()
        data = b"\n" + data[named_delimiter.end() :]  # The other lines keep their numbers.

    heads = filter(None, (_read_head(data, delimiter) for delimiter in delimiters))
    head = max(heads, key=lambda head: head.fit, default=None)
    if head is None:
        raise _no_header(label)
    header = _find_header(head, label)
    names = header.cells + [""] * (head.width - len(header.cells))

    body = b"".join(data.split(b"\n", header.last_line)[header.last_line :])
    body, is_quoted = _check_quotes(body, head.delimiter, label, header.last_line)
    columns = _parse(body, head.delimiter, is_quoted, len(names), label)
    return _named_columns(columns, names, header.last_line, label), head.delimiter


def _read_head(data: bytes, delimiter: str) -> _Head | None:
    """None if all lines are blank."""
    if len(data) > _HEAD_BYTES:
        end_of_line = data.rfind(b"\n", 0, _HEAD_BYTES) + 1
        data = data[: end_of_line or None]
    reader = csv.reader(io.StringIO(data.decode()), delimiter=delimiter, skipinitialspace=True)
    records = []
    with suppress(csv.Error):  # A cell is longer than the csv module takes. The records before it will do.
        for cells in islice(reader, _HEAD_RECORDS):
            stripped = [cell.strip() for cell in cells]
            if any(stripped):
                records.append(_Record(stripped, reader.line_num))
    if not records:
        return None
    counts = Counter(len(record.cells) for record in records)
    return _Head(delimiter, records, max(counts, key=lambda width: (counts[width], width)))


def _find_header(head: _Head, label: str) -> _Record:
    """Pass over titles and notes: they are narrower than the table, or a spreadsheet filled them up with blanks."""
    used = max(record.filled for record in head.records if len(record.cells) == head.width)
    before = None
    for record in head.records:
        is_narrow = len(record.cells) < head.width or 2 * record.filled <= used
        is_note = record.filled < used and is_narrow
        is_comment = record.cells[0].startswith("#") and len(record.cells) != head.width
        if is_note or is_comment:
            before = record
            continue
        looks_like_data = any(map(_NUMBER.fullmatch, record.cells))
        if looks_like_data and before and (before.filled > 1 or used == 2):
            raise LatentsError(
                f"{label} has {before.filled} names on line {before.last_line} ({examples(before.cells)}), but "
                f"{used} values on line {record.last_line} ({examples(record.cells)}). "
                "Name every column, and quote values that hold the delimiter."
            )
        return record
    raise _no_header(label)


def _no_header(label: str) -> LatentsError:
    return LatentsError(f"{label} has no header line. A table needs one, with a name for each column.")


def _check_quotes(body: bytes, delimiter: str, label: str, lines_before: int) -> tuple[bytes, bool]:
    """Refuse an unclosed quote, which would swallow rows without a word.

    Returns the text without the spaces around quoted cells, and whether quotes enclose cells at all.
    """
    if b'"' not in body:
        return body, True
    in_cell = f"[^{re.escape(delimiter)}\n]"
    quoted_cell = '"[^"]*(?:""[^"]*)*"'
    # At the start of a cell: a whole quoted cell, which is group 1, or else a lone quote.
    pattern = re.compile(f'(?<!{in_cell}) *(?:({quoted_cell}) *(?!{in_cell})|")'.encode())
    is_padded = False
    for match in pattern.finditer(body):
        is_unclosed = match[1] is None
        if is_unclosed and delimiter == "\t":
            return body, False  # Many programs write TSV with no quoting at all.
        if is_unclosed:
            line = lines_before + body.count(b"\n", 0, match.start()) + 1
            raise LatentsError(
                f"{label} has a quote on line {line:,} that is not closed at the end of its cell. "
                'Enclose the whole cell in quotes, and write a quote within it as "".'
            )
        is_padded = is_padded or match.span() != match.span(1)
    if is_padded:
        body = pattern.sub(rb"\1", body)
    return body, True


def _parse(body: bytes, delimiter: str, is_quoted: bool, width: int, label: str) -> list[pa.ChunkedArray]:
    if not body.strip():
        raise LatentsError(f"{label} has a header but no rows. Restore it, or correct the path.")
    misfits: list[Any] = []

    def on_misfit(row: Any) -> str:
        if not row.text.strip(f" \t{delimiter}"):
            return "skip"
        misfits.append(row)
        return "error"

    names = list(map(str, range(width)))
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(body),
            pyarrow.csv.ReadOptions(column_names=names, block_size=_BLOCK_BYTES, use_threads=False),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter,
                quote_char='"' if is_quoted else False,
                newlines_in_values=True,
                invalid_row_handler=on_misfit,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
        )
    except pa.ArrowInvalid as error:
        if not misfits:
            raise LatentsError(f"{label} cannot be parsed as a table: {error!s:.200}.") from error
        raise LatentsError(
            f"{label} has {width} columns, but its row {misfits[0].text!r:.120} has {misfits[0].actual_columns}. "
            f"Remove or complete that row, and quote values that hold {delimiter!r}."
        ) from error
    return [pc.utf8_trim_whitespace(column) for column in table.columns]


def _named_columns(
    columns: list[pa.ChunkedArray], header: list[str], header_line: int, label: str
) -> dict[str, pa.ChunkedArray]:
    is_dropped = _rows_equal_to([""] * len(header), columns)
    # pandas names columns 0, 1, 2, and a row of data may hold just those.
    if not all(map(_NUMBER.fullmatch, filter(None, header))):
        is_dropped = pc.or_(is_dropped, _rows_equal_to(header, columns))
    is_kept = pc.invert(is_dropped)

    named = {}
    for place, (name, column) in enumerate(zip(header, columns, strict=True)):
        if not name and not pc.any(pc.not_equal(column, "")).as_py():
            continue
        if place == 0:
            name = name.removeprefix("# ")  # as `np.savetxt` writes a header
        name = name or f"Unnamed: {place}"
        if name in named:
            raise LatentsError(
                f"{label} has two columns named {name!r}, in its header on line {header_line}: "
                f"{examples(header)}. Rename one, or add a header if that line is data."
            )
        named[name] = column.filter(is_kept)
    return named


def _rows_equal_to(cells: list[str], columns: list[pa.ChunkedArray]) -> pa.ChunkedArray:
    is_equal = pa.scalar(True)
    for cell, column in zip(cells, columns, strict=True):
        is_equal = pc.and_(is_equal, pc.equal(column, cell))
    return is_equal
