"""Compare the shards of two tables that are joined by position.

Twin folders, such as `x/shard_3.npy` and `y/shard_3.npy`, were most likely written shard by shard. Tables with
different numbers of shards were cut each in its own way, so their shards tell nothing.
"""

from collections.abc import Hashable, Sequence

from lightning_latents.formats.base import Table
from lightning_latents.formats.names import NUMBER, stem_of


def shards_out_of_line(table: Table, other: Table) -> str | None:
    """A sentence on the first shard that both sides have, but that starts at another row in each. None if none does."""
    if len(table.shard_rows) != len(other.shard_rows) or len(table.shard_rows) < 2:
        return None
    theirs = _starts(other)
    for shard, (label, start) in _starts(table).items():
        their_label, their_start = theirs.get(shard, (label, start))
        if their_start != start:
            return f"{label} starts at row {start:,}, but {their_label} at row {their_start:,}."
    return None


def _starts(table: Table) -> dict[Hashable, tuple[str, int]]:
    """The path and the first row of each shard, by what tells it from the others."""
    series = table.file_series(list(table.fields)[:1])
    labels = [file.label for own in series for file in own.files]
    if len(labels) != len(table.shard_rows):
        return {}
    first_rows = (table.shard_ends - table.shard_rows).tolist()
    return dict(zip(_shard_names(labels), zip(labels, first_rows, strict=True), strict=True))


def _shard_names(labels: Sequence[str]) -> Sequence[Hashable]:
    """The numbers that vary within a series, or else the files' stems."""
    numbers = [tuple(map(int, NUMBER.findall(label))) for label in labels]
    if len(set(map(len, numbers))) > 1 or len(set(numbers)) < len(labels):
        return list(map(stem_of, labels))
    varying = [place for place in zip(*numbers, strict=True) if len(set(place)) > 1]
    return list(zip(*varying, strict=True))
