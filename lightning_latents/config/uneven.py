"""How rows of different sizes are put into batches."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import pairwise
from numbers import Real
from typing import Any

from lightning_latents.config.fields import field_names
from lightning_latents.config.values import as_config, build, flag, is_list, settle, short_repr, whole
from lightning_latents.errors import LatentsError

BY_SOURCE = "_source"


@dataclass(frozen=True)
class Buckets:
    """Which rows share a step, and how many of them. Give it as `bucket_by=`.

    For example, `Buckets("tokens", edges=32, budget=65_536)` sorts rows into 32 ranges of length, and gives each range
    as many rows as fit into 65,536 tokens. `sizes` and `budget` are for one rank's batch if you gave `batch_size`, and
    for a whole step if you gave `global_batch_size`. That size is also the default, and the most that a budget gives.

    Args:
        by: A field, whose shape or single value names the bucket; "_source"; or a list of these, which gives
            names such as "photos/4x32x32".
        edges: Group into ranges, by the length or the single value of the last field in `by`. Give the upper bounds, or
            a number of ranges of equal total length, which are chosen once and kept in the state.
        axis: The axis of a row whose length `edges` goes by.
        sizes: The rows for some buckets, by their names: a shape such as "4x32x32", a value, or an upper bound.
        budget: Give each other bucket `budget // cost` rows. The cost is a row's element count, or the upper bound.
        multiple: Round the rows of a budget down to a multiple of this.
        per_step: Make each step of this many parts, each from one bucket and with that share of the bucket's size.
    """

    by: Sequence[str | int] | str | int
    _: KW_ONLY
    edges: Sequence[int | float] | int | None = None
    axis: int = 0
    sizes: Mapping[str | int | float, int] | None = None
    budget: int | None = None
    multiple: int = 1
    per_step: int = 1

    def __post_init__(self) -> None:
        settle(
            self,
            by=field_names("Buckets(by=)", self.by),
            edges=_edges(self.edges),
            axis=whole("Buckets axis", self.axis, None),
            sizes=_sizes(self.sizes),
            budget=None if self.budget is None else whole("budget", self.budget),
            multiple=whole("multiple", self.multiple),
            per_step=whole("per_step", self.per_step),
        )
        if self.multiple > 1 and self.budget is None:
            raise LatentsError("Buckets(multiple=) rounds the rows of a budget. Give budget= too, or remove it.")
        if self.edges is not None and self.by == (BY_SOURCE,):
            raise LatentsError("Buckets(edges=) goes by a field's length or value. Add a field to by=, or remove it.")
        if self.axis and self.edges is None:
            raise LatentsError("Buckets(axis=) says which length edges= goes by. Give edges= too, or remove it.")

    def __repr__(self) -> str:
        return short_repr(self)


@dataclass(frozen=True)
class Pack:
    """Whole rows, put end to end in packs of one length. Give it as `pack=`. Batch sizes then count packs.

    A batch also gets `segment_ids`, `position_ids`, `cu_seqlens` and `max_seqlen`, which keep the rows apart. Its other
    fields have one entry for each row.

    Args:
        fields: The field to pack, or several that have the same length in each row.
        length: The length of a pack.
        axis: The axis of a row along which the rows are joined.
        value: The number that fills the rest of a pack, or a mapping from fields to numbers, where the default is 0.
        truncate: Keep only the start of a row that is longer than a pack. Without this, such a row is an error.
    """

    fields: Sequence[str | int] | str | int
    length: int
    _: KW_ONLY
    axis: int = 0
    value: Mapping[str | int, int | float] | int | float = 0
    truncate: bool = False

    def __post_init__(self) -> None:
        fields = field_names("Pack(fields=)", self.fields)
        settle(
            self,
            fields=fields,
            length=whole("A pack's length", self.length),
            axis=whole("Pack axis", self.axis, None),
            value=_filling(self.value, fields),
            truncate=flag("truncate", self.truncate),
        )

    def __repr__(self) -> str:
        return short_repr(self)


def as_bucket_by(value: Any) -> Buckets | str | None:
    """Normalise `bucket_by=`. A plain name stays one."""
    if value is None or isinstance(value, Buckets):
        return value
    if isinstance(value, Mapping) or is_list(value):
        return as_config(Buckets, value)
    return str(value)


def as_pack(value: Any) -> Pack | None:
    """Normalise `pack=`."""
    if value is None or isinstance(value, Pack):
        return value
    if not isinstance(value, Mapping):
        raise LatentsError(f"pack must be a Pack, such as Pack('input_ids', 4096), not {value!r}.")
    return build(Pack, value)


def number_name(value: float) -> str:
    """The name of the bucket of a value or an upper bound. 3 and 3.0 are one bucket."""
    return str(int(value) if value % 1 == 0 else float(value))


def _edges(edges: Any) -> tuple[float, ...] | int | None:
    if hasattr(edges, "tolist"):  # an array, such as `np.quantile` gives
        edges = edges.tolist()
    if not is_list(edges):
        return None if edges is None else whole("edges (unless it is a list of upper bounds)", edges)
    if not edges or not all(_is_number(edge) and edge == edge for edge in edges):
        raise LatentsError(f"edges must be a list of numbers, or a count of ranges, not {edges!r}.")
    if any(low >= high for low, high in pairwise(edges)):
        raise LatentsError(f"edges are upper bounds, so each must be above the one before: {list(edges)}.")
    return tuple(int(edge) if edge % 1 == 0 else float(edge) for edge in edges)


def _sizes(sizes: Any) -> dict[str, int] | None:
    if sizes is None:
        return None
    if not isinstance(sizes, Mapping):
        raise LatentsError(f"sizes must be a mapping from the names of buckets to rows, not {sizes!r}.")
    named = {number_name(name) if isinstance(name, int | float) else str(name): rows for name, rows in sizes.items()}
    for name, rows in named.items():
        if whole(f"The size of bucket {name!r}", rows) >= 2**63:
            raise LatentsError(f"The size of bucket {name!r} does not fit 64 bits. Give a smaller one.")
    return {name: int(rows) for name, rows in named.items()}


def _filling(value: Any, fields: tuple[str, ...]) -> dict[str, float] | float:
    is_mapping = isinstance(value, Mapping)
    if not all(map(_is_number, value.values() if is_mapping else [value])):
        raise LatentsError(f"The value that fills a pack must be a number, or one for each field, not {value!r}.")
    if not is_mapping:
        return value  # type: ignore[no-any-return]
    values = {str(name): number for name, number in value.items()}
    for name in values:
        if name not in fields:
            raise LatentsError(f"Pack(value=) names {name!r}, but the packed fields are {list(fields)}. Name those.")
    return values


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)
