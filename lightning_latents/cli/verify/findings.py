"""What `verify` has found in one source."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from lightning_latents.arrays import Ints

Kind = Literal["source", "file", "row", "nonfinite"]

_MOST_PROBLEMS = 100


def _no_rows() -> Ints:
    return np.empty(0, np.int64)


@dataclass
class Problem:
    """One message, and all the rows that gave it. A problem of the kind "source" has no rows."""

    kind: Kind
    message: str
    rows: list[Ints]


@dataclass
class Findings:
    """The problems of a source, and counts of what was checked."""

    rows: int = 0  # that were checked
    checksums: int = 0  # that were compared
    is_complete: bool = True  # false if leaving out the bad rows may not be enough
    problems: list[Problem] = field(default_factory=list)
    unlisted: list[Ints] = field(default_factory=list)  # the rows of problems beyond `_MOST_PROBLEMS`
    excluded: Ints = field(default_factory=_no_rows)  # what the source leaves out already

    def add(self, kind: Kind, message: str, rows: Ints) -> None:
        for problem in self.problems:
            if problem.message == message:
                problem.rows.append(rows)
                return
        if len(self.problems) < _MOST_PROBLEMS or kind == "source":
            self.problems.append(Problem(kind, message, [rows]))
        else:
            self.unlisted.append(rows)

    def add_without_rows(self, message: str) -> None:
        """Note a problem that leaving out rows does not mend."""
        self.is_complete = False
        self.add("source", message, _no_rows())

    def bad_rows(self) -> Ints:
        listed = [rows for problem in self.problems for rows in problem.rows]
        return np.unique(np.concatenate([_no_rows(), *self.unlisted, *listed]))
