"""Find the gaps in a CSV or JSON Lines table at opening, and not when a batch first meets them."""

from collections.abc import Callable, Mapping

from lightning_latents.arrays import Ints
from lightning_latents.dataset.select.expression import quote_name
from lightning_latents.dataset.select.scan import read_scalars
from lightning_latents.errors import LatentsError, examples, warn
from lightning_latents.formats.tables.text_table import TextTable


def by_number(rows: Ints) -> str:
    return f"in its rows {examples(rows[:9].tolist())} (counting from 0)"


class MissingValues:
    """`columns` maps the name by which a filter knows each column that is read to the table's own name for it."""

    def __init__(
        self, table: TextTable, columns: Mapping[str, str], name_rows: Callable[[Ints], str] = by_number
    ) -> None:
        self._table, self._name_rows = table, name_rows
        for column in sorted(table.stray_text.keys() & set(columns.values())):
            warn(
                f"Column {column!r} of {table.label} is read as text. Most of its values are numbers, but "
                f"{table.stray_text[column]!r:.60} is not. Mend such values if the column should hold numbers."
            )
        with_missing = table.with_gaps | table.with_nans
        self.watched = {name: column for name, column in columns.items() if column in with_missing}

    def check(self, rows: Ints) -> None:
        """NaN may be meant, as for a task that has no label in some rows. Other types cannot hold it."""
        for name, column in list(self.watched.items()):
            cells = self._table.locate(rows, [column])[column]
            if not len(missing := rows[read_scalars(self._table, column, rows, cells, False).missing]):
                continue
            del self.watched[name]
            problem = f"Column {column!r} of {self._table.label} has missing values, {self._name_rows(missing)}."
            where = f"{quote_name(name)} is not None"
            way_out = f"Fill them in, or leave those rows out with where={where!r}."
            if not str(self._table.fields[column].dtype).startswith("float"):
                raise LatentsError(f"{problem} {way_out}")
            warn(f"{problem} They are read as NaN. {way_out}")
