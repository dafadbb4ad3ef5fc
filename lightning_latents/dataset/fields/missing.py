"""The messages about rows that have no value in a field: a null, an empty cell, or an absent member."""

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.dataset.fields.flatten import FlatTable
from lightning_latents.dataset.join.joined import JoinedTable
from lightning_latents.dataset.select.expression import quote_name
from lightning_latents.dataset.source import OpenSource
from lightning_latents.dataset.views import View
from lightning_latents.errors import examples


def describe_missing(source: OpenSource, name: str, rows: Ints, word: str | None = None) -> str:
    """Name the field and the rows, and for the first of them the file that lacks the value, which may be joined."""
    table = source.table
    column = name
    rows = np.unique(rows)[:9]
    which = f"in its rows {examples(rows.tolist())} (counting from 0)"
    while isinstance(table, View):
        if isinstance(table, FlatTable):
            rows = rows // table.parts
        if isinstance(table, JoinedTable) and column in table.columns:
            column = table.columns[column]
            rows = table.match.their_rows(rows)
            keys = table.match.name_rows(rows)
            which = f"for the keys {keys}" if keys else which
            table = table.other
        else:
            table = table.inner
    first = int(rows[0])
    return (
        f"Field {name!r} of source {source.name!r} has missing values, {which}. "
        f"{column!r} is {word or table.missing_word} in row {first} ({table.file_of(first)})."
    )


def advise_on_missing(source: OpenSource, name: str, *, is_decoded: bool = False) -> str:
    """`is_decoded` means that the rows do have bytes, which decode to None."""
    stored = source.table.fields[name]
    if is_decoded or stored.kind == "text" or stored.shape == ():
        condition = f"{quote_name(name)} is not None"
    else:
        condition = f"size({quote_name(name)}) > 0"
    rows = "those rows" if is_decoded or stored.shape is not None else "those rows, and any empty ones,"
    return f"Fill them in, leave the field out, or leave {rows} out with {where_setting(source, condition)}."


def where_setting(source: OpenSource, condition: str) -> str:
    """The `where=` that adds a condition to the one that the source has."""
    if source.config.where is not None:
        condition = f"({source.config.where}) and {condition}"
    return f"where={condition!r}"
