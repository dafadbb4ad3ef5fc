"""Parse CSV and TSV as people save them, into columns of text. `cell_types` then finds the numbers among them."""

import csv
import io
import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from lightning_latents.errors import LatentsError, examples

# Ties go to the first: decimal commas can line up as well as the semicolons between them do.
_DELIMITERS = "\t;|,"
_SNIFFED_BYTES = 2**20
_SNIFFED_RECORDS = 200
_BLOCK_BYTES = 2**24  # and so the longest row
_NUMBER = re.compile(r"[+-]?[0-9][0-9.,]*")


@dataclass(frozen=True)
class Delimited:
    columns: dict[str, pa.ChunkedArray]
    delimiter: str
    unnamed: set[str]  # such as the index that pandas writes


@dataclass(frozen=True)
class _Record:
    cells: list[str]
    last_line: int


def read_delimited(data: bytes, label: str) -> Delimited:
    """`data` comes from `to_utf8`. Cells lose the spaces around them; blank rows and repeated headers are dropped."""
    delimiters = _DELIMITERS
    if hint := re.match(rb'"?sep=([\t;|,])"?[\t;|,]*\n', data):
        delimiters, data = hint[1].decode(), b"\n" + data[hint.end() :]
    head = data if len(data) <= _SNIFFED_BYTES else data[: data.rfind(b"\n", 0, _SNIFFED_BYTES) + 1 or None]
    delimiter, records, width = _sniff(head.decode(), delimiters, label)
    header = _find_header(records, width, label)
    cells = header.cells + [""] * (width - len(header.cells))

    body = b"".join(data.split(b"\n", header.last_line)[header.last_line :])
    body, is_quoted = _check_quotes(body, delimiter, label, header.last_line)
    columns = [pc.utf8_trim_whitespace(column) for column in _parse(body, delimiter, is_quoted, len(cells), label)]
    is_blank = is_header = pa.scalar(True)
    for column, cell in zip(columns, cells, strict=True):
        is_blank, is_header = pc.and_(is_blank, pc.equal(column, "")), pc.and_(is_header, pc.equal(column, cell))
    # pandas names columns 0, 1, 2, and a row may hold just those.
    keep = pc.invert(is_blank if all(map(_NUMBER.fullmatch, filter(None, cells))) else pc.or_(is_blank, is_header))

    named: dict[str, pa.ChunkedArray] = {}
    unnamed = set()
    for place, (cell, column) in enumerate(zip(cells, columns, strict=True)):
        if not cell and not pc.any(pc.not_equal(column, "")).as_py():
            continue
        name = (cell if place else cell.removeprefix("# ")) or f"Unnamed: {place}"
        if name in named:
            raise LatentsError(
                f"{label} has two columns named {name!r}, in its header on line {header.last_line}: "
                f"{examples(cells)}. Rename one, or add a header if that line is data."
            )
        named[name] = column.filter(keep)
        if name.startswith("Unnamed: "):
            unnamed.add(name)
    return Delimited(named, delimiter, unnamed)


def _sniff(text: str, delimiters: str, label: str) -> tuple[str, list[_Record], int]:
    """The delimiter that gives most records one width, with those records and that width."""
    readings = []
    for delimiter in delimiters:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        records = []
        try:
            for cells in islice(reader, _SNIFFED_RECORDS):
                if any(stripped := [cell.strip() for cell in cells]):
                    records.append(_Record(stripped, reader.line_num))
        except csv.Error:
            pass  # A cell is longer than the csv module takes. The records before it will do.
        if records:
            widths = Counter(len(record.cells) for record in records)
            count, width = max((count, width) for width, count in widths.items())
            readings.append(
                ((width > 1, count / len(records) if width > 1 else delimiter == ","), delimiter, records, width)
            )
    if not readings:
        raise LatentsError(f"{label} has no header line. A table needs one, with a name for each column.")
    return max(readings, key=lambda reading: reading[0])[1:]


def _find_header(records: list[_Record], width: int, label: str) -> _Record:
    """Pass over titles and notes: they are narrower than the table, or a spreadsheet filled them up with blanks."""

    def filled(record: _Record) -> int:
        return max(place for place, cell in enumerate(record.cells, 1) if cell)

    used = max(filled(record) for record in records if len(record.cells) == width)
    for place, record in enumerate(records):
        is_note = filled(record) < used and (len(record.cells) < width or 2 * filled(record) <= used)
        is_comment = record.cells[0].startswith("#") and len(record.cells) != width
        if is_note or is_comment:
            continue
        before = records[place - 1] if place else None
        if before and (filled(before) > 1 or used == 2) and any(map(_NUMBER.fullmatch, record.cells)):
            raise LatentsError(
                f"{label} has {filled(before)} names on line {before.last_line} ({examples(before.cells)}), but "
                f"{used} values on line {record.last_line} ({examples(record.cells)}). "
                "Name every column, and quote values that hold the delimiter."
            )
        return record
    raise LatentsError(f"{label} has no header line. A table needs one, with a name for each column.")


def _check_quotes(body: bytes, delimiter: str, label: str, lines_before: int) -> tuple[bytes, bool]:
    """An unclosed quote would swallow rows without a word. Returns the text, and whether quotes enclose cells."""
    if b'"' not in body:
        return body, True
    inside = f"[^{re.escape(delimiter)}\n]"
    pattern = re.compile(f'(?<!{inside}) *(?:("[^"]*(?:""[^"]*)*") *(?!{inside})|")'.encode())
    is_padded = False
    for match in pattern.finditer(body):
        if match[1] is None and delimiter == "\t":
            return body, False  # Many programs write TSV with no quoting at all.
        if match[1] is None:
            line = lines_before + body.count(b"\n", 0, match.start()) + 1
            raise LatentsError(
                f"{label} has a quote on line {line:,} that is not closed at the end of its cell. "
                'Enclose the whole cell in quotes, and write a quote within it as "".'
            )
        is_padded = is_padded or match.span() != match.span(1)
    return pattern.sub(rb"\1", body) if is_padded else body, True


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
            raise LatentsError(f"{label} is not a valid table: {str(error)!r:.200}. Save it again.") from error
        raise LatentsError(
            f"{label} has {width} columns, but its row {misfits[0].text!r:.120} has {misfits[0].actual_columns}. "
            f"Remove or complete that row, and quote values that hold {delimiter!r}."
        ) from error
    return list(table.columns)
