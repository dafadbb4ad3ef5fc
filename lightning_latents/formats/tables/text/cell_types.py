"""Find the columns of numbers among columns of text, whether they have a decimal point or a decimal comma."""

from collections.abc import Mapping

import pyarrow as pa
import pyarrow.compute as pc

_FAILED_FORMULAS = ["#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"]
_MISSING = ["", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "-", "\\n", *_FAILED_FORMULAS]
_DECIMAL_MARKS = ".,"
_OTHER_MARK = {".": ",", ",": "."}
_THOUSANDS_MARKS = " '\u00a0\u202f\u2019"  # beside the other decimal mark
_MINUS_SIGN = "\u2212"
_FIRST_VALUES = 64


def typed_columns(
    columns: Mapping[str, pa.ChunkedArray], delimiter: str, key: str | None
) -> tuple[dict[str, pa.ChunkedArray], dict[str, str]]:
    """Each column as int64, float64 or bool where all of its values agree, with nulls for the missing ones.

    The column `key` stays text. So does one with a value such as `1,234`, if nothing shows whether that is a thousand
    or a little over one. The second result has such a value for each of these ambiguous columns.
    """
    cells = {name: _normalised(column) for name, column in columns.items() if name != key}
    marks = {name: _fitting_marks(column) for name, column in cells.items()}
    # Columns that can be read in one way only show the file's habit. Failing that, its delimiter suggests one.
    habits = {fitting[0] for fitting in marks.values() if len(fitting) == 1}
    usual = "," if delimiter == ";" else "."

    typed = dict(columns)
    ambiguous = {}
    for name, column in cells.items():
        if _all_match(column, "true|false"):
            typed[name] = pc.equal(column, "true")
        elif len(marks[name]) == 1:
            typed[name] = _numbers(column, marks[name][0], columns[name])
        elif marks[name] and len(habits) == 1:
            typed[name] = _numbers(column, min(habits), columns[name])
        elif marks[name]:
            unusual = column.filter(pc.match_substring(column, _OTHER_MARK[usual]))
            if len(unusual):
                ambiguous[name] = unusual[0].as_py()
            else:
                typed[name] = _numbers(column, usual, columns[name])
    return typed, ambiguous


def stray_text(column: pa.ChunkedArray) -> str | None:
    """A value that keeps a column of text from being numbers, where most of its values are."""
    cells = _normalised(column).drop_null()
    is_number = pc.match_substring_regex(cells, f"^(?:{_number_pattern('.')}|{_number_pattern(',')})$")
    # Numerals with leading zeros count for neither side: they are names, and meant as text.
    strays = cells.filter(pc.invert(pc.or_(is_number, pc.ascii_is_decimal(cells))))
    if len(strays) and 2 * pc.sum(is_number).as_py() > len(cells):
        return str(strays[0].as_py())
    return None


def _normalised(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """In lower case, and with null for every spelling of a missing value."""
    column = pc.replace_substring(pc.ascii_lower(column), _MINUS_SIGN, "-")
    return pc.if_else(pc.is_in(column, pa.array(_MISSING, column.type)), None, column)


def _fitting_marks(column: pa.ChunkedArray) -> list[str]:
    """The decimal marks with which every value is a number."""
    return [mark for mark in _DECIMAL_MARKS if _all_match(column, _number_pattern(mark))]


def _all_match(column: pa.ChunkedArray, pattern: str) -> bool:
    """Whether the column has values, and all of them match."""
    whole = f"^(?:{pattern})$"
    # A column of captions fails here already, and is spared the pass over all values.
    if not pc.all(pc.match_substring_regex(column[:_FIRST_VALUES], whole), min_count=0).as_py():
        return False
    return bool(pc.all(pc.match_substring_regex(column, whole)).as_py())


def _number_pattern(mark: str) -> str:
    """Leading zeros, as in `007`, make a name and not a number."""
    grouped = f"[1-9][0-9]{{0,2}}(?:[{_OTHER_MARK[mark]}{_THOUSANDS_MARKS}][0-9]{{3}})+"
    digits = f"(?:0|[1-9][0-9]*|{grouped})(?:[{mark}][0-9]*)?|[{mark}][0-9]+"
    return f"[+-]?(?:(?:{digits})(?:e[+-]?[0-9]+)?|inf|infinity)"


def _numbers(column: pa.ChunkedArray, mark: str, original: pa.ChunkedArray) -> pa.ChunkedArray:
    plain = pc.replace_substring_regex(column, f"^[+]|[{_OTHER_MARK[mark]}{_THOUSANDS_MARKS}]", "")
    if not _all_match(plain, "-?[0-9]+"):
        return pc.replace_substring(plain, mark, ".").cast(pa.float64())
    try:
        return plain.cast(pa.int64())
    except pa.ArrowInvalid:
        return original  # Identifiers beyond 64 bits, which a float would round.
