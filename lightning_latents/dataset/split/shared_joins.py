"""Warn where `val_fraction` holds out a row of a joined table through one source, and another trains on it.

The table may hold the samples themselves, as when two tables of captions are joined to one of latents, or only describe
them, as embedded prompts do. The files cannot tell which, so this is no refusal.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lightning_latents.arrays import Ints, Mask
from lightning_latents.dataset.fields.declared import stored_names
from lightning_latents.dataset.join.joined import JoinedTable
from lightning_latents.dataset.select.pieces import in_pieces
from lightning_latents.dataset.source import OpenSource
from lightning_latents.dataset.split.overlap import identify_file
from lightning_latents.dataset.views import View, main_table, origin
from lightning_latents.errors import examples, warn
from lightning_latents.formats.base import Table
from lightning_latents.order.selection import Selection


@dataclass(frozen=True)
class _Use:
    """A table from which a source reads more than text. Without `join`, it is the source's own."""

    source: OpenSource
    table: Table
    join: JoinedTable | None
    training: Selection
    held: Selection

    def reached(self, selection: Selection) -> Mask:
        """Which rows of the table these rows of the source read."""
        parts = self.source.table.rows // main_table(self.source.table).rows
        is_reached = np.zeros(self.table.rows, bool)
        for rows in in_pieces(selection):
            stored_rows = rows // parts
            if self.join:
                stored_rows = stored_rows[self.join.match.are_matched(stored_rows)]
            is_reached[self.join.match.their_rows(stored_rows) if self.join else stored_rows] = True
        return is_reached


def warn_of_shared_joins(
    sources: Sequence[OpenSource], training: Sequence[Selection], held: Sequence[Selection]
) -> None:
    """`training` and `held` are the two sides of each source."""
    if len(sources) < 2 or not any(source.config.join for source in sources):
        return
    by_table: dict[Hashable, list[_Use]] = {}
    for source, trained_rows, held_rows in zip(sources, training, held, strict=True):
        for table, join in _tables_read(source):
            ends = [identify_file(table.file_of(row)) for row in (0, table.rows - 1)]
            by_table.setdefault((table.rows, *ends), []).append(_Use(source, table, join, trained_rows, held_rows))

    for uses in by_table.values():
        is_shared = any(use.source is not uses[0].source for use in uses)
        leaked = _leaked_rows(uses) if is_shared and any(use.join for use in uses) else ()
        if len(leaked):
            warn(
                f"The sources {examples(use.source.name for use in uses)} all read {uses[0].table.label}, and "
                f"val_fraction splits each on its own. So {len(leaked):,} of its rows are held out by one source and "
                "trained on in another. That is harmless if it only describes the samples, as prompts do. If it holds "
                "them, name the key of the join as split_by in a new run."
            )
            return


def _tables_read(source: OpenSource) -> Iterator[tuple[Table, JoinedTable | None]]:
    origins = [origin(source.table, name) for name in stored_names(source.fields)]
    read = [table for table, column in origins if table.fields[column].kind != "text"]
    table = source.table
    while isinstance(table, View):
        if isinstance(table, JoinedTable) and table.other in read:
            yield table.other, table
        table = table.inner
    if table in read:
        yield table, None


def _leaked_rows(uses: Sequence[_Use]) -> Ints:
    """The rows that one source reads for validation alone, and another for training."""
    is_trained = np.zeros(uses[0].table.rows, bool)
    is_held_out = np.zeros_like(is_trained)
    for use in uses:
        trained = use.reached(use.training)
        unseen = use.reached(use.held) & ~trained
        is_trained |= trained
        # Classes are shared by many rows, so the source itself trains on all but the rarest.
        if 2 * np.count_nonzero(unseen) > use.held.count:
            is_held_out |= unseen
    return np.flatnonzero(is_trained & is_held_out)
