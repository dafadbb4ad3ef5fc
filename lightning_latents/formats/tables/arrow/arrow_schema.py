"""Which fields a set of Parquet or Arrow files has, from their schemas."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from lightning_latents.errors import LatentsError, examples
from lightning_latents.formats.arrays.blobs import DEEPEST_NESTING, MOST_FIELDS
from lightning_latents.formats.base import StoredField
from lightning_latents.formats.tables.arrow.arrow_columns import stored_field, varying_rank

_RECENT_SCHEMAS = 4


@dataclass(frozen=True)
class LeafColumn:
    """A column that is no struct, or a member of a struct at any depth. Each becomes a field."""

    path: tuple[str, ...]  # the column's name, then those of the members that lead to it
    field: StoredField
    rank: int  # the number of axes that are recorded for each row

    @property
    def name(self) -> str:
        return ".".join(self.path)

    def __str__(self) -> str:
        if self.field.dtype is None:
            return self.field.kind
        return f"{self.field.dtype} {self.field.shape or (-1,) * self.rank}"


def common_leaves(
    schemas: Iterable[tuple[str, pa.Schema]], wanted: Sequence[str], unread: Collection[str]
) -> dict[str, LeafColumn]:
    """The leaves on which all files agree. `schemas` holds each file's label and schema.

    Files must agree on those that are read: the `wanted` ones, or if there are none, all that are not `unread`.
    """
    distinct: list[tuple[str, pa.Schema]] = []
    for label, schema in schemas:
        if not any(schema.equals(known) for _, known in distinct[-_RECENT_SCHEMAS:]):
            distinct.append((label, schema))

    first_label, first_schema = distinct[0]
    first = _leaves_by_name(first_label, first_schema, wanted)
    common = dict(first)
    for label, schema in distinct[1:]:
        leaves = _leaves_by_name(label, schema, wanted)
        for name in _disagreeing(first, leaves):
            is_read = name in wanted if wanted else name not in unread
            if is_read:
                types = [str(each.get(name, "missing")) for each in (leaves, first)]
                raise LatentsError(
                    f"{label} and {first_label} disagree on the column {name!r}: {examples(types)}. "
                    "Choose the files with a glob, or other columns with fields=."
                )
            common.pop(name, None)
    return common


def _disagreeing(one: Mapping[str, LeafColumn], other: Mapping[str, LeafColumn]) -> list[str]:
    def meaning(leaf: LeafColumn | None) -> object:
        return leaf and (leaf.path, leaf.rank, replace(leaf.field, type_name=None))

    return [name for name in {**one, **other} if meaning(one.get(name)) != meaning(other.get(name))]


def _leaves_by_name(label: str, schema: pa.Schema, wanted: Sequence[str]) -> dict[str, LeafColumn]:
    """Arrow allows several columns of one name. They are left out, or refused if they are to be read."""
    found = list(_walk(label, schema, (), False))
    if len(found) > MOST_FIELDS:
        raise LatentsError(
            f"{label} has {len(found):,} columns, and the limit is {MOST_FIELDS:,}. "
            "Store a vector as one column of lists."
        )
    counts = Counter(leaf.name for leaf, _ in found)
    repeated = dict.fromkeys(leaf.name for leaf, has_twin in found if has_twin or counts[leaf.name] > 1)
    leaves = {leaf.name: leaf for leaf, _ in found if leaf.name not in repeated}
    refused = [name for name in repeated if name in wanted or not wanted]
    if refused:
        way_out = f", or choose among the others with fields=: {examples(leaves, 30)}" if leaves else ""
        raise LatentsError(
            f"{label} has several columns of one name, so it is not clear which is meant by {examples(refused)}. "
            f"Rename them{way_out}."
        )
    return leaves


def _walk(
    label: str, columns: Iterable[pa.Field], parent: tuple[str, ...], parent_has_twin: bool
) -> Iterator[tuple[LeafColumn, bool]]:
    """Each leaf, and whether it or a struct around it shares its name with a neighbour."""
    if len(parent) > DEEPEST_NESTING:
        raise LatentsError(f"{label} nests structs deeper than the limit of {DEEPEST_NESTING}. Flatten them.")
    counts = Counter(column.name for column in columns)
    for column in columns:
        path = (*parent, column.name)
        has_twin = parent_has_twin or counts[column.name] > 1
        if pa.types.is_struct(column.type):
            yield from _walk(label, column.type, path, has_twin)
        else:
            yield LeafColumn(path, stored_field(column.type), varying_rank(column.type)), has_twin
