"""The exceptions and the warning of the public API, and helpers that keep messages alike."""

import warnings
from collections.abc import Iterable
from difflib import get_close_matches
from itertools import islice


class LatentsError(Exception):
    """Damaged, ambiguous or changed data, or settings that cannot work. The message names the cause and the way out."""


class LatentsWarning(UserWarning):
    """Something that may not be what you meant. The message gives both readings and the setting that settles it."""


class SkipRow(Exception):
    """Raise this from a `transform` to pass over a row.

    Training puts a repeatable substitute in the row's place. Evaluation drops it.
    """


def warn(message: str) -> None:
    """Issue a `LatentsWarning`."""
    warnings.warn(message, LatentsWarning, stacklevel=2)


def examples(values: Iterable[object], limit: int = 8) -> str:
    """List the first few values. `repr` keeps control characters in users' names out of the terminal."""
    first = list(islice(values, limit + 1))
    return ", ".join(map(repr, first[:limit])) + (", ..." if len(first) > limit else "")


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence or two that offer the nearest known name and list the rest."""
    known = list(known)
    folded = {other.casefold(): other for other in known}
    nearest = [folded[match] for match in get_close_matches(name.casefold(), folded, n=1)]
    return (f"Did you mean {nearest[0]!r}? " if nearest else "") + f"Available: {examples(known, 30) or 'none'}."
