"""The package's exceptions and its warning, and helpers that keep messages alike.

Messages quote paths and names from users' files, which can hold control characters. Every error, warning and log line
passes through `printable`, so that no such character reaches a terminal.
"""

import logging
import warnings
from collections.abc import Iterable
from difflib import get_close_matches
from itertools import islice


class LatentsError(Exception):
    """Damaged, ambiguous or changed data, or settings that cannot work. The message names the cause and the way out.

    Args:
        lines: The lines of the message. Control characters within a line, such as a newline in a path, are escaped.
    """

    def __init__(self, *lines: object) -> None:
        # A DataLoader raises its worker's error again, with the whole traceback as the one argument.
        if len(lines) == 1 and str(lines[0]).startswith(f"Caught {type(self).__name__} "):
            lines = tuple(str(lines[0]).split("\n"))
        super().__init__(*(printable(str(line)) for line in lines))

    def __str__(self) -> str:
        return "\n".join(self.args)


class Unavailable(LatentsError):
    """A store gave no answer. That says nothing of the data, and another node may get one."""


class BadRow(LatentsError):
    """One row cannot be read or written. A caller that knows more, such as the row's file, catches it and adds that.

    `problem` continues a sentence about the row or its field, as in "holds a null".
    """

    def __init__(self, row: int, problem: str, field: str | None = None) -> None:
        subject = f"Row {row}" if field is None else f"Field {field!r} of row {row}"
        super().__init__(f"{subject} {problem}.")
        self.row = row
        self.problem = problem
        self.field = field

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return BadRow, (self.row, self.problem, self.field)


class LatentsWarning(UserWarning):
    """Something that may not be what you meant. The message gives both readings and the setting that settles it."""


class SkipRow(Exception):
    """Raise this from a `transform`, or from your dataset's `__getitem__`, to pass over a row.

    Training puts a repeatable substitute in the row's place. Evaluation drops it.
    """


def warn(message: str) -> None:
    """Issue a `LatentsWarning`."""
    warnings.warn(printable(message), LatentsWarning, stacklevel=2)


def printable(text: str) -> str:
    """The text, with each character that is not printable written as `repr` writes it."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def examples(values: Iterable[object], limit: int = 8) -> str:
    """The first few values, quoted and with commas between."""
    first = list(islice(values, limit + 1))
    listed = ", ".join(map(repr, first[:limit]))
    return f"{listed}, ..." if len(first) > limit else listed


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence or two that offer the nearest known name and list the rest."""
    known = list(known)
    available = f"Available: {examples(known, 30) or 'none'}."
    by_folded_name = {other.casefold(): other for other in known}
    nearest = get_close_matches(name.casefold(), by_folded_name, n=1)
    if not nearest:
        return available
    return f"Did you mean {by_folded_name[nearest[0]]!r}? {available}"


def _escape_record(record: logging.LogRecord) -> bool:
    record.msg = printable(record.getMessage())
    record.args = ()
    return True


logging.getLogger("lightning_latents").addFilter(_escape_record)
