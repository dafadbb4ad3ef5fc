"""The digests by which a state of version 2 knows a source again. They are a stored format: no result may change.

They are made of what opening reads anyway: a sample of each series of files, a mark for each shard, and the values of a
few rows. So their cost does not grow with the data, and no remote shard gets another request.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.dataset.fields.declared import stored_names
from lightning_latents.dataset.fields.reader import sample_rows
from lightning_latents.dataset.select.pieces import Pieces
from lightning_latents.dataset.select.skipped import read_past_damage
from lightning_latents.dataset.source import OpenSource
from lightning_latents.dataset.views import identity, is_joined, main_table, origin
from lightning_latents.formats.base import FileSeries, Table, spread
from lightning_latents.formats.derived import ColumnWriter, derive
from lightning_latents.order.hashing import digest
from lightning_latents.order.saving.records import Content, Landmark, shards_of
from lightning_latents.storage.cache.cache import Cache
from lightning_latents.storage.files.base import File
from lightning_latents.storage.memory.page_hints import reading_parts

_SAMPLED_ROWS = 32
_VALUE_BYTES = 256
_LANDMARKS = 8
_MOST_SHARDS_LOOKED_INTO = 512
_LOOK_BYTES = 1024


@dataclass(frozen=True)
class Digests:
    """What is known of a source's content, and the landmarks that a state records if rows are held out of it."""

    content: Content
    row_landmarks: tuple[Landmark, ...]
    shard_landmarks: tuple[Landmark, ...]


def take_digests(source: OpenSource) -> Digests:
    """They cover the rows that opening reads without `skip_rows`, so that a skip is no change of the data."""
    sample = sample_rows(source.selection)
    names = stored_names(source.fields)
    own = [name for name in names if not is_joined(source.table, name)]
    joined = [name for name in names if is_joined(source.table, name)]
    rows = sample[spread(len(sample), _SAMPLED_ROWS)]
    values = read_past_damage(partial(_value_digests, source.table, names), rows, source.skipped, source.selection)

    fields = _whole_columns(source, [name for name in names if origin(source.table, name)[0].is_parsed_whole])
    shard_orders: dict[str, str] = {}
    own_marks: list[list[str]] = []
    for series, names_here in _file_series(source.table, [name for name in names if name not in fields]):
        marks = _marks(series)
        files = digest([*series.sample, "".join(marks).encode()])
        fields |= {name: digest_texts([files, *values[name]]) for name in names_here}
        shard_orders |= _shard_orders(series, marks)
        if names_here[0] in own and series.marks_cover != "sizes":
            own_marks.append(marks)

    can_grow = own_marks and main_table(source.table).can_grow and len(own_marks[0]) == len(source.table.shard_rows)
    content = Content(
        selection=source.selection_digest,
        fields={name: fields[name] for name in own},
        joined={column: fields[name] for name, column in _joined_columns(source.table, joined).items()},
        shard_orders=shard_orders,
        shards=shards_of(own_marks[0]) if can_grow else None,
        marks=own_marks[0] if can_grow else (),
    )
    row_landmarks = _landmarks(rows, [values[name] for name in own])
    return Digests(content, row_landmarks, _landmarks(_shard_starts(source.table), own_marks))


def row_digests(table: Table, names: Sequence[str], rows: Ints) -> list[str]:
    """For each row, what its landmark would hold."""
    return _merge(list(_value_digests(table, names, rows).values()))


def shard_digests(table: Table, names: Sequence[str]) -> list[Landmark]:
    """The landmark of every shard. There are none where opening knows no more of a shard than its size."""
    marks = [_marks(series) for series, _ in _file_series(table, names) if series.marks_cover != "sizes"]
    return list(zip(_shard_starts(table).tolist(), _merge(marks), strict=False))


def digest_texts(texts: Iterable[str]) -> str:
    return digest([" ".join(texts).encode()])


def _value_digests(table: Table, names: Sequence[str], rows: Ints) -> dict[str, list[str]]:
    """For each field and row, a digest of the value's size, its start and its middle."""
    digests = {}
    with reading_parts():
        located = table.locate(rows, names)
    for name, cells in located.items():
        sizes = cells.spans.sizes
        starts = cells.spans.narrow(0, np.minimum(sizes, _VALUE_BYTES)).to_bytes()
        middles = cells.spans.narrow(sizes // 2, np.minimum(sizes - sizes // 2, _VALUE_BYTES)).to_bytes()
        parts = zip(sizes.tolist(), starts, middles, strict=True)
        digests[name] = [digest([b"%d " % size, start, middle]) for size, start, middle in parts]
    return digests


def _whole_columns(source: OpenSource, names: Sequence[str]) -> dict[str, str]:
    """For each of these fields, a digest of its value in every selected row. It is worked out once per node."""
    if not names:
        return {}

    def fill(writer: ColumnWriter) -> None:
        for name in names:
            writer.metadata[name] = digest(_all_values(source, name))

    key = f"{source.fingerprint} {names!a} {identity(source.table, names)}"
    return dict(derive(Cache.of(source.config), "digests", key, fill).metadata)


def _all_values(source: OpenSource, name: str) -> Iterator[bytes]:
    pieces = Pieces(source.selection, first_rows=1024)
    for rows in pieces:
        values = source.table.locate(rows, [name])[name].spans.joined()
        pieces.saw(len(values))
        yield values.tobytes()


def _file_series(table: Table, names: Sequence[str]) -> Iterator[tuple[FileSeries, list[str]]]:
    """Each series of files that holds any of these fields, with the fields that it holds."""
    by_table: dict[Table, dict[str, list[str]]] = {}
    for name in names:
        stored, column = origin(table, name)
        by_table.setdefault(stored, {}).setdefault(column, []).append(name)
    for stored, columns in by_table.items():
        for series in stored.file_series(list(columns)):
            yield series, [name for column in series.fields for name in columns[column]]


def _joined_columns(table: Table, names: Sequence[str]) -> dict[str, str]:
    """A joined field is known by its column's name, so that reading another column under its name is no change."""
    origins = {name: origin(table, name) for name in names}
    counts = Counter(column for _, column in origins.values())
    return {name: column if counts[column] == 1 else name for name, (_, column) in origins.items()}


def _marks(series: FileSeries) -> list[str]:
    return [digest([mark]) for mark in series.marks]


def _shard_orders(series: FileSeries, marks: Sequence[str]) -> dict[str, str]:
    """Shards with equal marks could change places unnoticed. Where that costs little, we look into them."""
    sequences = [marks]
    if series.marks_cover != "all":
        counts = Counter(marks)
        alike = [file for file, mark in zip(series.files, marks, strict=False) if counts[mark] > 1]
        if len(alike) <= _MOST_SHARDS_LOOKED_INTO and not any(file.is_remote for file in alike):
            sequences.append([_look_into(file) for file in alike])
    return {digest_texts(sorted(each)): digest_texts(each) for each in sequences if len(set(each)) > 1}


def _look_into(file: File) -> str:
    offsets = (file.size // 2, max(file.size - _LOOK_BYTES, 0))
    return digest(file.read(offset, _LOOK_BYTES) for offset in offsets)


def _merge(columns: Sequence[Sequence[str]]) -> list[str]:
    """One digest for each line of several columns, whatever the order of the columns."""
    return [digest_texts(line) for line in _lines(columns)]


def _lines(columns: Sequence[Sequence[str]]) -> list[tuple[str, ...]]:
    return list(map(tuple, map(sorted, zip(*columns, strict=True))))


def _shard_starts(table: Table) -> Ints:
    return table.shard_ends - table.shard_rows


def _landmarks(rows: Ints, columns: Sequence[Sequence[str]]) -> tuple[Landmark, ...]:
    """A few of the rows whose line comes once. A value that many rows share would be found in the wrong place."""
    lines = _lines(columns)
    counts = Counter(lines)
    unique = [number for number, line in enumerate(lines) if counts[line] == 1]
    chosen = [unique[place] for place in spread(len(unique), _LANDMARKS)]
    return tuple((int(rows[number]), digest_texts(lines[number])) for number in chosen)
