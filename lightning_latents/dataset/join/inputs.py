"""Join by position where a writer has skipped inputs: rows match by their place in the input, not in the files."""

import hashlib
from collections.abc import Sequence

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.dataset.select.skipped import AllRowsBut
from lightning_latents.dataset.views import View, main_table
from lightning_latents.errors import LatentsError, warn
from lightning_latents.formats.base import Cells, FileSeries, Table

_NONE = np.empty(0, np.int64)


class SharedRows(View):
    """A table without the rows that the other side has skipped. Two of these match row by row."""

    def __init__(self, table: Table, own_skips: Ints, other_skips: Ints) -> None:
        super().__init__(table)
        lost = np.setdiff1d(other_skips, own_skips)
        self.left_out = lost - np.searchsorted(own_skips, lost)  # as rows of `table`
        self.selection = AllRowsBut(table.rows, self.left_out)
        self.shard_rows = np.diff(self.selection.count_below(table.shard_ends), prepend=0)
        self.index_columns = table.index_columns

    def locate(self, rows: Ints, names: Sequence[str]) -> dict[str, Cells]:
        return self.inner.locate(self.selection.rows(rows), names)

    def file_series(self, names: Sequence[str]) -> list[FileSeries]:
        """Where the files begin tells nothing here."""
        return []

    def identity(self, names: Sequence[str]) -> str:
        return f"{super().identity(names)} {hashlib.sha256(self.left_out.tobytes()).hexdigest()}"


def warn_of_lagging_side(table: Table, other: Table) -> None:
    """Two folders with as many rows but other numbers of inputs: one was made from the other's rows, or lags behind."""
    inputs = [side.rows + len(main_table(side).skipped_inputs) for side in (table, other)]
    if inputs[0] != inputs[1] and main_table(table).can_grow and other.can_grow:
        warn(
            f"{table.label} was made from {inputs[0]:,} inputs and {other.label} from {inputs[1]:,}. They are joined "
            'as if one was made from the stored rows of the other. If so, give Join(key="_row"). If one of them has '
            "not been appended to yet, do that first, or their rows are out of line."
        )


def shared_rows(table: Table, other: Table) -> tuple[SharedRows, SharedRows] | None:
    """The rows that both sides have. None if neither has skipped any."""
    ours = main_table(table).skipped_inputs
    theirs = other.skipped_inputs
    if not len(ours) and not len(theirs):
        return None
    # Both were made from one input, or one was made from the stored rows of the other.
    for our_skips, their_skips in [(ours, theirs), (_NONE, theirs), (ours, _NONE)]:
        if table.rows + len(our_skips) == other.rows + len(their_skips):
            return SharedRows(table, our_skips, their_skips), SharedRows(other, their_skips, our_skips)
    raise LatentsError(
        f"With the skipped ones, {table.label} has {table.rows + len(ours):,} rows, but {other.label} has "
        f"{other.rows + len(theirs):,}, so they cannot be joined by position. Make both from the same input, or name "
        "a column that both store with Join(key=)."
    )
