"""Find the columns of numbers among columns of text, in either way of writing decimals."""

from collections.abc import Mapping
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

_MISSING = ["", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "-", "\\n"]
_MISSING += ["#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"]  # a spreadsheet's failed formulas
_GROUP_MARKS = " '\u00a0\u202f\u2019"
_OTHER_MARK = {".": ",", ",": "."}


@dataclass(frozen=True)
class Ambiguous:
    """A column in which a value such as `1,234` may be a thousand or a little over one."""

    example: str


def typed_columns(
    columns: Mapping[str, pa.ChunkedArray], delimiter: str, key: str | None
) -> dict[str, pa.ChunkedArray | Ambiguous]:
    """Each column as int64, float64 or bool where all of its values agree, with nulls for the missing ones."""
    cells = {name: _normalised(column) for name, column in columns.items() if name != key}
    marks = {name: [mark for mark in ".," if _all_match(column, _number(mark))] for name, column in cells.items()}
    # Columns that can be read in one way only show the file's habit. Failing that, its delimiter suggests one.
    habits = {found[0] for found in marks.values() if len(found) == 1}

    typed: dict[str, pa.ChunkedArray | Ambiguous] = dict(columns)
    for name, column in cells.items():
        if _all_match(column, "true|false"):
            typed[name] = pc.equal(column, "true")
        elif len(marks[name]) == 1:
            typed[name] = _numbers(column, marks[name][0], columns[name])
        elif marks[name]:
            written = {mark for mark in ".," if pc.any(pc.match_substring(column, mark)).as_py()}
            usual = {"," if delimiter == ";" else "."}
            if len(habits) == 1 or written <= usual:
                typed[name] = _numbers(column, min(habits if len(habits) == 1 else usual), columns[name])
            else:
                typed[name] = Ambiguous(column.filter(pc.match_substring(column, min(written - usual)))[0].as_py())
    return typed


def stray_text(column: pa.ChunkedArray) -> str | None:
    """A value that keeps a column of text from being numbers, where most of its values are."""
    cells = _normalised(column).drop_null()
    # Numerals with leading zeros count for neither side: they are names, and meant as text.
    is_number = pc.match_substring_regex(cells, f"^(?:{_number('.')}|{_number(',')})$")
    strays = cells.filter(pc.invert(pc.or_(is_number, pc.ascii_is_decimal(cells))))
    return str(strays[0].as_py()) if len(strays) and 2 * pc.sum(is_number).as_py() > len(cells) else None


def _normalised(column: pa.ChunkedArray) -> pa.ChunkedArray:
    column = pc.replace_substring(pc.ascii_lower(column), "\u2212", "-")
    return pc.if_else(pc.is_in(column, pa.array(_MISSING, column.type)), None, column)


def _all_match(column: pa.ChunkedArray, pattern: str) -> bool:
    """A column of captions fails on its first few values."""
    return all(
        pc.all(pc.match_substring_regex(part, f"^(?:{pattern})$"), min_count=least).as_py()
        for part, least in ((column[:64], 0), (column, 1))
    )


def _number(mark: str) -> str:
    """Leading zeros, as in `007`, make a name and not a number."""
    grouped = f"[1-9][0-9]{{0,2}}(?:[{_OTHER_MARK[mark]}{_GROUP_MARKS}][0-9]{{3}})+"
    digits = f"(?:0|[1-9][0-9]*|{grouped})(?:[{mark}][0-9]*)?|[{mark}][0-9]+"
    return f"[+-]?(?:(?:{digits})(?:e[+-]?[0-9]+)?|inf|infinity)"


def _numbers(column: pa.ChunkedArray, mark: str, original: pa.ChunkedArray) -> pa.ChunkedArray:
    plain = pc.replace_substring_regex(column, f"^[+]|[{_OTHER_MARK[mark]}{_GROUP_MARKS}]", "")
    if not _all_match(plain, "-?[0-9]+"):
        return pc.replace_substring(plain, mark, ".").cast(pa.float64())
    try:
        return plain.cast(pa.int64())
    except pa.ArrowInvalid:
        return original  # Identifiers beyond 64 bits, which a float would round.
