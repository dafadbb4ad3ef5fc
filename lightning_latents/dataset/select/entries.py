"""Turn the entries of a list of rows, which are indices, booleans or keys, into checked rows of a table."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import filterfalse
from typing import TYPE_CHECKING, Any

import numpy as np

from lightning_latents.arrays import Ints, Mask
from lightning_latents.config import Source
from lightning_latents.dataset.fields.flatten import FlatTable
from lightning_latents.dataset.join.names import KEY, ROW
from lightning_latents.dataset.select.downloads import announce_scan
from lightning_latents.dataset.views import main_table
from lightning_latents.errors import LatentsError, examples
from lightning_latents.formats.base import Table
from lightning_latents.lazy import cached_property
from lightning_latents.order.selection import AllRows

if TYPE_CHECKING:
    import pyarrow as pa


class Entries:
    """Checks what one list says against one table. Each method gives rising rows.

    `argument` is "rows", "exclude" or "skip_rows", and `label` names the list in messages. Under `flatten`, indices
    count the flat rows, and a key stands for all parts of its stored row.
    """

    def __init__(self, source: Source, argument: str, table: Table, label: str, warn: Callable[[str], None]) -> None:
        self.warn = warn
        self.source = source
        self.table = table
        self.label = label
        self.main = main_table(table)
        self.argument = argument
        self._parts = table.parts if isinstance(table, FlatTable) else 1

    @cached_property
    def has_names(self) -> bool:
        return self.main.keys() is not None

    @property
    def has_keys(self) -> bool:
        """Whether the rows have names, or store their keys in a field."""
        return self.has_names or KEY in self.main.fields

    @cached_property
    def keys(self) -> "pa.Array":
        """The key of each stored row."""
        from lightning_latents.dataset.join.keys import read_keys

        return read_keys(self.main, None) if self.has_names else self._read_column(KEY)

    @cached_property
    def index(self) -> "pa.Array | None":
        """The source's pandas index, if its labels are other than the rows' numbers."""
        from lightning_latents.dataset.join.keys import are_distinct, can_be_keys, only_counts

        for name in self.main.index_columns:
            if can_be_keys(self.main.fields[name]):
                labels = self._read_column(name)
                counts_from_1 = labels[0].as_py() == "1" and are_distinct(labels)
                if counts_from_1 or not only_counts(labels):
                    return labels
        return None

    def from_mask(self, mask: Mask) -> Ints:
        if len(mask) == self.table.rows:
            return np.flatnonzero(mask)
        if len(mask) == self.main.rows:
            return self._all_parts(np.flatnonzero(mask))
        raise LatentsError(
            f"{self.label} is a mask of {len(mask):,} values, but {self.table.label} has {self.table.rows:,} rows. "
            "Give a value for each row."
        )

    def from_indices(self, indices: np.ndarray[Any, Any]) -> Ints:
        count = self.table.rows
        outside = indices[(indices < 0) | (indices >= count)]
        if len(outside):
            raise self._outside(outside[:9].tolist())
        if len(indices) > 2 and len(indices) in (count, self.main.rows) and indices.max() <= 1:
            raise LatentsError(
                f"{self.label} holds a 0 or a 1 for each row, which could be indices or a mask. "
                "Give a mask as booleans: true and false."
            )
        rows = indices.astype(np.int64)
        rows.sort()
        is_repeat = rows[1:] == rows[:-1]
        if not is_repeat.any():
            return rows
        self._refuse_repeats(np.unique(rows[1:][is_repeat])[:9].tolist())
        return np.unique(rows)

    def from_range(self, indices: range) -> range:
        """The same, with no list of the rows."""
        rising = indices if indices.step > 0 else indices[::-1]
        if rising and (rising[0] < 0 or rising[-1] >= self.table.rows):
            is_inside = range(self.table.rows).__contains__
            head = indices[: self.table.rows + 1] if is_inside(indices[0]) else range(0)
            inside = bisect_left(head, True, key=lambda row: not is_inside(row))
            raise self._outside(list(filterfalse(is_inside, indices[inside : inside + 9])))
        return rising

    def from_keys(self, keys: "pa.Array | Sequence[str]") -> Ints:
        """Several rows may store one key, which then stands for them all."""
        import pyarrow as pa
        import pyarrow.compute as pc

        from lightning_latents.dataset.join.keys import as_keys, find_keys, show

        wanted = keys if isinstance(keys, pa.Array) else pa.array(keys, pa.large_string())
        known = self.keys if self.has_keys else self.index
        if known is None:
            raise LatentsError(
                f"{self.label} lists keys ({show(wanted)}), but the rows of {self.table.label} have none. "
                "List indices, or filter on a stored field with where=."
            )
        places = find_keys(as_keys(wanted), known)
        unknown = np.flatnonzero(places < 0)
        if len(unknown):
            raise LatentsError(
                f"{self.label} lists keys that {self.table.label} is missing ({len(unknown):,} of {len(wanted):,}): "
                f"{examples(wanted.take(unknown[:9]).to_pylist())}. Its keys are {show(known)}. "
                f"Correct them, and remove any title. A text file of indices starts with the line {ROW}."
            )
        rows, counts = np.unique(places, return_counts=True)
        self._refuse_repeats(known.take(rows[counts > 1][:9]).to_pylist())
        if not self.has_names:
            rows = np.flatnonzero(pc.is_in(known, known.take(rows)).to_numpy(zero_copy_only=False))
        return self._all_parts(rows)

    def _read_column(self, name: str) -> "pa.Array":
        from lightning_latents.dataset.join.keys import read_keys

        announce_scan(self.label, self.source, self.main, [name], AllRows(self.main.rows))
        return read_keys(self.main, name, allow_pickle=self.source.allow_pickle)

    def _outside(self, rows: list[int]) -> LatentsError:
        return LatentsError(
            f"{self.label} lists the rows {examples(rows)}, but {self.table.label} has the rows "
            f"0 to {self.table.rows - 1:,}. Correct the list; it may belong to other data, or count from 1."
        )

    def _refuse_repeats(self, repeated: list[Any]) -> None:
        """Leaving a row out twice is harmless. Listing it twice may be meant as a weight, which it is not."""
        if repeated and self.argument == "rows":
            raise LatentsError(
                f"{self.label} has duplicates: {examples(repeated)}. A list selects rows, and cannot make them come "
                "more often. List each row once."
            )

    def _all_parts(self, stored_rows: Ints) -> Ints:
        return (stored_rows[:, None] * self._parts + np.arange(self._parts)).reshape(-1)
