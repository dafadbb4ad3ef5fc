"""Check what `pack` asks for, and find the templates of each lane's packs. They are made once a node."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from lightning_latents.arrays import Column, Ints
from lightning_latents.config import BlockShuffle, Buckets, Pack
from lightning_latents.config.fields import field_names
from lightning_latents.dataset.batch.packing import filling_value, refuse_unequal
from lightning_latents.dataset.batch.padding import mask_name
from lightning_latents.dataset.batch.segments import SEGMENT_FIELDS
from lightning_latents.dataset.batch.tensors import torch_dtype
from lightning_latents.dataset.fields.field import ValueType
from lightning_latents.dataset.fields.reader import SourceReader
from lightning_latents.dataset.lanes.arrangement import Arrangement
from lightning_latents.dataset.lanes.measures import RowNumbers, row_lengths
from lightning_latents.dataset.source import OpenSource
from lightning_latents.errors import LatentsError, examples, suggest
from lightning_latents.formats.derived import ColumnFile, ColumnWriter, derive
from lightning_latents.order.groups import groups
from lightning_latents.order.hashing import digest
from lightning_latents.order.recipe import Lane, Recipe
from lightning_latents.order.selection import Selection
from lightning_latents.order.uneven.packing import Packing, pack_lane
from lightning_latents.storage.cache.cache import Cache

_VERSION = 1  # of the cached file
_COLUMN = "number"
_TABLES = ("sorted_indices", "stratum_firsts", "stratum_rows", "template_strata", "template_packs", "region_ends")
_MOST_IN_MEMORY = 4096
_PART_ROWS = 2**18


def packed_outputs(
    outputs: Mapping[str, ValueType], readers: Sequence[SourceReader], arrangement: Arrangement
) -> Mapping[str, ValueType]:
    """The outputs, with those that are packed marked. Whatever cannot be packed is refused, before any scan."""
    pack = arrangement.pack
    if pack is None:
        return outputs
    _refuse_other_settings(readers, arrangement)
    masks = {mask_name(name, output.pad) for name, output in outputs.items()}
    taken = [name for name in SEGMENT_FIELDS if name in outputs or name in masks]
    if taken:
        raise LatentsError(
            f"pack adds {examples(taken)}, which the data also has. Rename it or leave it out with fields=. Blocks "
            "with documents= are packed already."
        )
    return {**outputs, **{name: _packed(name, outputs, pack) for name in field_names("pack", pack.fields)}}


def with_packs(
    recipe: Recipe, selections: Sequence[Selection], readers: Sequence[SourceReader], arrangement: Arrangement
) -> Recipe:
    """The recipe whose items are packs. `selections` has the rows of each lane."""
    pack = arrangement.pack
    if pack is None:
        return recipe
    shuffle = arrangement.shuffle if arrangement.training else False
    lanes = list(recipe.lanes)
    sources = list(recipe.sources)
    for number, members in groups(np.array([lane.source for lane in lanes])):
        places = np.arange(len(lanes))[members].tolist()
        content = sources[number].content
        assert content is not None
        own = [(lanes[place], selections[place]) for place in places]
        left_out = None if arrangement.training else sources[number].skipped
        file = _templates(readers[number], own, f"{content.buckets} {left_out and left_out.digest}", pack, shuffle)
        for place, bounds in zip(places, file.metadata["lanes"], strict=True):
            lanes[place] = replace(lanes[place], packing=_packing(file, lanes[place].rows, bounds))
        sources[number] = replace(sources[number], content=replace(content, lengths=file.metadata["lengths"]))
        file.files.release()
    settings = replace(recipe.settings, pack=f"length {pack.length}")
    return replace(recipe, sources=tuple(sources), lanes=tuple(lanes), settings=settings)


def _refuse_other_settings(readers: Sequence[SourceReader], arrangement: Arrangement) -> None:
    if isinstance(arrangement.bucket_by, Buckets) and arrangement.bucket_by.budget is not None:
        raise LatentsError(
            "All packs have one length, so the batch size is their budget already. Remove Buckets(budget=) or pack=."
        )
    for reader in readers:
        source = reader.source
        if source.dataset is not None:
            raise LatentsError(
                f"pack needs the length of every row to be known before any row is fetched, but source {source.name!r} "
                "is a dataset of your own. Store its rows with LatentWriter, or pack them in a collate_fn."
            )


def _packed(name: str, outputs: Mapping[str, ValueType], pack: Pack) -> ValueType:
    if name not in outputs:
        raise LatentsError(f"pack names {name!r}, which is not among the fields. {suggest(name, outputs)}")
    output = outputs[name]
    if output.cast is None:
        raise LatentsError(f"Field {name!r} holds {output} values, and only arrays can be packed. Name another field.")
    if output.pad:
        raise LatentsError(f"Field {name!r} is both padded and packed. Remove its pad=: Pack(value=) fills the rest.")
    filling_value(pack, name, torch_dtype(output.cast))
    return replace(output, pack=pack, stacked=False, declared_uneven=True)


def _templates(
    reader: SourceReader,
    lanes: Sequence[tuple[Lane, Selection]],
    lanes_key: str,
    pack: Pack,
    shuffle: BlockShuffle | bool,
) -> ColumnFile:
    """The tables of all of a source's lanes, end to end. `lanes_key` tells which row is in which lane."""
    source = reader.source
    lengths = {name: row_lengths(reader, name, pack.axis, "pack") for name in field_names("pack", pack.fields)}
    for name, numbers in lengths.items():
        if numbers.largest > pack.length and not pack.truncate:
            raise _too_long(source, name, numbers, pack)

    blocks = shuffle.block_rows if isinstance(shuffle, BlockShuffle) else shuffle
    shards = digest(np.asarray(lane.shard_ends, "<i8").tobytes() for lane, _ in lanes)
    key = f"{_VERSION} {[numbers.key for numbers in lengths.values()]} {pack.length} {blocks} {lanes_key} {shards}"
    fill = partial(_write_templates, source, lanes, lengths, pack.length, shuffle)
    file = derive(Cache.of(source.config), "packs", key, fill)
    for numbers in lengths.values():
        numbers.file.files.release()
    return file


def _too_long(source: OpenSource, name: str, lengths: RowNumbers, pack: Pack) -> LatentsError:
    count = sum(int((part > pack.length).sum()) for part in lengths.parts())
    return LatentsError(
        f"{count:,} row(s) of field {name!r} are longer than a pack of {pack.length:,}. The longest is "
        f"{source.describe(lengths.row_of_largest)}, with length {lengths.largest:,}. Set "
        f"Pack(length={lengths.largest}) or Pack(truncate=True), or leave such rows out with where= or exclude=."
    )


def _write_templates(
    source: OpenSource,
    lanes: Sequence[tuple[Lane, Selection]],
    lengths: Mapping[str, RowNumbers],
    capacity: int,
    shuffle: BlockShuffle | bool,
    writer: ColumnWriter,
) -> None:
    writer.metadata["lengths"] = digest(part.astype("<i8").tobytes() for part in _agreed(source, lengths, capacity))
    writer.metadata["lanes"] = []
    dtype = np.int32 if source.selection.count < 2**31 else np.int64
    end = 0
    for lane, rows in lanes:
        column = next(iter(lengths.values())).of_lane(rows)
        lengths_of_rows = _whole(column, lane.rows).clip(max=capacity)
        packing = pack_lane(lengths_of_rows, capacity, np.asarray(lane.shard_ends), shuffle)
        bounds = {}
        for name in _TABLES:
            table = getattr(packing, name)
            writer.append({_COLUMN: table.astype(dtype)})
            bounds[name] = [end, end + len(table)]
            end += len(table)
        writer.metadata["lanes"].append(bounds)


def _agreed(source: OpenSource, lengths: Mapping[str, RowNumbers], capacity: int) -> Iterator[Ints]:
    """The room that each row takes in a pack, a part at a time."""

    def describe(rows: Ints, place: int) -> str:
        return source.describe(int(rows[place]))

    start = 0
    for parts in zip(*(numbers.parts() for numbers in lengths.values()), strict=True):
        rows = source.selection.rows(start + np.arange(len(parts[0])))
        is_served = ~np.isin(rows, source.skipped)  # the others may be damaged
        served = {name: part[is_served] for name, part in zip(lengths, parts, strict=True)}
        refuse_unequal(served, partial(describe, rows[is_served]))
        start += len(rows)
        yield parts[0].clip(max=capacity)


@dataclass(frozen=True)
class _MappedTable:
    """A `Column` that lies in a derived file from place `start` on."""

    file: ColumnFile
    start: int

    def take(self, indices: Ints, /) -> Ints:
        return self.file.take(_COLUMN, self.start + indices).astype(np.int64)


def _packing(file: ColumnFile, rows: int, bounds: Mapping[str, Sequence[int]]) -> Packing:
    """The tables that grow with the rows stay in the file, unless they are small."""

    def read(name: str) -> Ints:
        start, stop = bounds[name]
        return _whole(_MappedTable(file, start), stop - start)

    def mapped(name: str) -> Column:
        return read(name) if rows <= _MOST_IN_MEMORY else _MappedTable(file, bounds[name][0])

    return Packing(
        rows=rows,
        sorted_indices=mapped("sorted_indices"),
        stratum_firsts=mapped("stratum_firsts"),
        stratum_rows=mapped("stratum_rows"),
        template_strata=read("template_strata"),
        template_packs=read("template_packs"),
        region_ends=read("region_ends"),
    )


def _whole(column: Column, count: int) -> Ints:
    """A look-up takes many times the memory of its result, so it goes in parts."""
    numbers = np.empty(count, np.int64)
    for start in range(0, count, _PART_ROWS):
        stop = min(start + _PART_ROWS, count)
        numbers[start:stop] = column.take(np.arange(start, stop))
    return numbers
