"""`Field(crop=)`: draw a part of each row from its shape alone, so that only that part is read.

The fields of a group cover the same stretch at different rates, which their crops' lengths tell. Draws count *ticks*:
the steps of the field with the shortest crop.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar, cast

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.config import Crop
from lightning_latents.dataset.batch.tensors import shape_of
from lightning_latents.dataset.fields.declared import all_options, options_of
from lightning_latents.dataset.source import OpenSource
from lightning_latents.errors import LatentsError, examples
from lightning_latents.formats.base import Cells
from lightning_latents.order.groups import groups
from lightning_latents.order.hashing import Keys, Stream, below, hash_arrays, hash_text
from lightning_latents.order.shuffles.permutation import permute
from lightning_latents.storage.memory.page_hints import reading_parts, request_pages

_Key = TypeVar("_Key")

_RUN_ROWS = 8
_SLACK_TICKS = 2  # encoders round a recording's length in different ways


class CropGroup:
    """The cropped fields of a source that share one draw."""

    def __init__(self, source: OpenSource, label: str, crops: dict[str, Crop]) -> None:
        self.crops = crops
        self._source = source
        self._key = hash_text(label)
        self._ticks = min(crop.length for crop in crops.values())
        self._is_scattered = any(crop.scattered for crop in crops.values())
        self._loads_files = any(option.load == "path" for option in all_options(source.fields))
        if self._is_scattered and not all(crop.scattered and not crop.length % self._ticks for crop in crops.values()):
            raise LatentsError(
                f"The crops of {examples(crops)} in source {source.name!r} share a group, but cannot take the same "
                f"part: {examples(crops.values())}. If one is scattered, all must be, and each length must be a "
                "multiple of the shortest."
            )

    @property
    def copies_rows(self) -> bool:
        """Whether a part can lie in several pieces, which are then copied together."""
        return self._is_scattered or any(crop.axis for crop in self.crops.values())

    def read(self, rows: Ints, seeds: Ints | None, read_whole: Callable[[str, slice], Cells]) -> dict[str, Cells]:
        """`read_whole` locates a field of some of the rows. With no seeds, as in evaluation, the part is fixed."""

        def read_run(run: slice) -> dict[str, Cells]:
            whole = {name: read_whole(name, run) for name in self.crops}
            keys = None if seeds is None else hash_arrays(Stream.CHOICE, self._key, seeds[run])
            return self._crop(rows[run], keys, whole)

        return self._in_runs(len(rows), read_run)

    def variants(self, name: str, rows: Ints, read_whole: Callable[[Ints], Sequence[Cells]]) -> list[Cells]:
        """A fixed part of each variant of one field. Every draw has its shape."""

        def read_run(run: slice) -> dict[int, Cells]:
            parts = (self._crop(rows[run], None, {name: whole})[name] for whole in read_whole(rows[run]))
            return dict(enumerate(parts))

        return list(self._in_runs(len(rows), read_run).values())

    @property
    def _holds_rows(self) -> bool:
        """Whether a located row can take a map or a copy of its own, which must be given up soon."""
        return self._loads_files or self._source.table.locate_is_slow

    def _in_runs(self, count: int, read_run: Callable[[slice], dict[_Key, Cells]]) -> dict[_Key, Cells]:
        size = _RUN_ROWS if self._holds_rows else count
        runs = [slice(start, start + size) for start in range(0, count, size)]
        with reading_parts():
            found = list(map(read_run, runs))
        return {
            key: Cells.merge(count, [(run, cells[key]) for run, cells in zip(runs, found, strict=True)])
            for key in found[0]
        }

    def _crop(self, rows: Ints, keys: Keys | None, whole: Mapping[str, Cells]) -> dict[str, Cells]:
        lengths = {name: self._lengths(name, rows, cells) for name, cells in whole.items()}
        ticks = self._common_ticks(rows, lengths)
        picks = self._scatter(ticks, keys) if self._is_scattered else self._slide(ticks, keys)
        parts = {}
        for name, cells in whole.items():
            crop = self.crops[name]
            kept = np.minimum(lengths[name], crop.length)
            starts = picks * crop.length // self._ticks
            if self._is_scattered:
                widths = np.where(starts < lengths[name][:, None], crop.length // self._ticks, 0)
            else:
                widths = kept[:, None]
            parts[name] = self._take(cells, crop.axis, starts * (widths > 0), widths)
        return parts

    def _lengths(self, name: str, rows: Ints, cells: Cells) -> Ints:
        shapes = cast(Ints, cells.shapes)
        axis = self.crops[name].axis
        is_wrong = (shapes < 0).any(axis=1) | (not -shapes.shape[1] <= axis < shapes.shape[1])
        if is_wrong.any():
            place = int(is_wrong.argmax())
            raise LatentsError(
                f"Field {name!r} of {self._source.describe(int(rows[place]))} has shape {shape_of(shapes[place])}, but "
                f"its Crop needs an axis {axis}, and as many axes in each row. Correct the Crop, or leave the row out "
                "with exclude=."
            )
        return shapes[:, axis]

    def _common_ticks(self, rows: Ints, lengths: Mapping[str, Ints]) -> Ints:
        """The ticks that all fields of each row have. An empty one, such as a default, does not count."""
        ticks = np.array([own * self._ticks / self.crops[name].length for name, own in lengths.items()])
        most = ticks.max(axis=0)
        fewest = np.where(ticks > 0, ticks, most).min(axis=0)
        differ = (most != fewest) | (most % 1 != 0) if self._is_scattered else most - fewest > _SLACK_TICKS
        if len(lengths) > 1 and differ.any():
            place = int(differ.argmax())
            found = [
                f"{name!r} has {own[place]:,} and takes {self.crops[name].length:,}" for name, own in lengths.items()
            ]
            raise LatentsError(
                f"In {self._source.describe(int(rows[place]))}, {', and '.join(found)}. Crops of one group must take "
                "the same share of their fields. Correct their lengths, or leave the row out with exclude=."
            )
        common: Ints = fewest.astype(np.int64)
        return common

    def _slide(self, ticks: Ints, keys: Keys | None) -> Ints:
        """The first tick of each row's window, as a column. The fixed one lies in the middle."""
        spare = np.maximum(ticks - self._ticks, 0)
        return (spare // 2 if keys is None else below(keys, spare + 1))[:, None]

    def _scatter(self, ticks: Ints, keys: Keys | None) -> Ints:
        """Each row's ticks, in their stored order. The fixed ones are evenly spaced."""
        numbers = np.arange(self._ticks)
        picks: Ints = numbers * np.maximum(ticks, self._ticks)[:, None] // self._ticks
        if keys is None:
            return picks
        for count, members in groups(ticks):
            if count > self._ticks:
                own_keys = keys[members]
                drawn = permute(np.tile(numbers, len(own_keys)), count, own_keys.repeat(self._ticks))
                picks[members] = np.sort(drawn.reshape(-1, self._ticks))
        return picks

    def _take(self, cells: Cells, axis: int, starts: Ints, widths: Ints) -> Cells:
        """`widths` steps from each of a row's `starts` along the axis, for each element of the axes before it."""
        shapes = cast(Ints, cells.shapes).copy()
        lengths = shapes[:, axis].copy()
        outer = shapes[:, : axis % shapes.shape[1]].prod(axis=1) * (cells.spans.sizes > 0)
        step_sizes = cells.spans.sizes // np.maximum(outer * lengths, 1)
        owners = np.repeat(np.arange(len(shapes)), outer)
        numbers_in_row = np.arange(len(owners)) - np.repeat(np.cumsum(outer) - outer, outer)
        offsets = ((numbers_in_row * lengths[owners])[:, None] + starts[owners]) * step_sizes[owners, None]
        sizes = widths[owners] * step_sizes[owners, None]
        spans = cells.spans[owners.repeat(starts.shape[1])].narrow(offsets.reshape(-1), sizes.reshape(-1))

        shapes[:, axis] = widths.sum(axis=1)
        if self._holds_rows:
            request_pages(spans)
        if self._holds_rows or (outer * starts.shape[1] != 1).any():
            spans = spans.compacted(outer * shapes[:, axis] * step_sizes)
        return Cells(spans, shapes)


def crop_groups(source: OpenSource) -> list[CropGroup]:
    """A field that names no group is one of its own."""
    by_label: dict[str, dict[str, Crop]] = {}
    for name, field in source.fields.items():
        crop = cast(Crop | None, options_of(field)[0].crop)
        if crop is not None:
            label = f"crop of {name}" if crop.group is None else f"crop group {crop.group}"
            by_label.setdefault(label, {})[name] = crop
    return [CropGroup(source, label, crops) for label, crops in by_label.items()]
