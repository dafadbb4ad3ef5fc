"""A dataset as the order sees it, and the way back from the order's draws to stored rows."""

from collections import defaultdict
from fractions import Fraction

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.config import Choice
from lightning_latents.dataset.batch.chunk import Chunk
from lightning_latents.dataset.buckets import find_buckets
from lightning_latents.dataset.dataset import LatentDataset, release_maps
from lightning_latents.dataset.fields.schema import stack_within_buckets
from lightning_latents.formats.base import spread
from lightning_latents.order.groups import groups
from lightning_latents.order.recipe import Lane, Recipe, Settings, SourceFacts
from lightning_latents.order.selection import AllRows, Selection
from lightning_latents.storage.files.fileset import FileSet
from lightning_latents.storage.remote.ranges import probing

_SAMPLED_BUCKETS = 64
_SAMPLED_ROWS = 32


class Lanes:
    def __init__(self, dataset: LatentDataset, settings: Settings) -> None:
        self.readers, self.outputs = dataset._readers, dataset._outputs
        self.sources = [reader.source for reader in self.readers]
        self._selections: list[Selection] = []
        lanes, facts = [], []
        bucket_files: list[FileSet] = []
        for number, reader in enumerate(self.readers):
            source, weight = reader.source, reader.source.config.weight
            exact_weight = None if weight is None else Fraction(str(weight))
            facts.append(SourceFacts(source.name, source.selection.count, source.fingerprint, exact_weight))
            buckets: dict[str, Selection] = {"": source.selection} if source.selection.count else {}
            if settings.bucket_by is not None:
                found = find_buckets(reader, settings.bucket_by)
                buckets, bucket_files = found.rows, [*bucket_files, *found.files]
            for label, selection in buckets.items():
                lanes.append(Lane(number, label, selection.count, selection.count_below(source.table.shard_ends)))
                self._selections.append(selection)
        self.recipe = Recipe(tuple(facts), tuple(lanes), settings)
        self._selects_all = all(isinstance(selection, AllRows) for selection in self._selections)
        self._sources = np.array([lane.source for lane in lanes])
        if settings.bucket_by is not None:
            with probing():
                self.outputs = stack_within_buckets(self.outputs, self.readers, self._bucket_samples())
        self.row_bytes = max(sum(output.row_bytes for output in self.outputs.values()), 1)
        release_maps(dataset)
        for files in bucket_files:
            files.release()

    @property
    def has_choices(self) -> bool:
        return any(isinstance(field, Choice) for reader in self.readers for field in reader.source.fields.values())

    def file_sets(self) -> list[FileSet]:
        """The files that the rows of all sources are read from."""
        return [files for source in self.sources for files in source.table.file_sets()]

    def stored_rows(self, lanes: Ints, indices: Ints) -> tuple[Ints, Ints]:
        """The source and the stored row of each draw."""
        if self._selects_all:
            return self._sources[lanes], indices
        rows = np.empty_like(indices)
        for lane, members in groups(lanes):
            rows[members] = self._selections[lane].rows(indices[members])
        return self._sources[lanes], rows

    def dataset_indices(self, sources: Ints, rows: Ints) -> Ints:
        """The index of each row in the `LatentDataset`."""
        starts = np.cumsum([0, *(source.rows for source in self.recipe.sources)])
        indices = np.empty_like(rows)
        for source, members in groups(sources):
            indices[members] = starts[source] + self.readers[source].source.selection.count_below(rows[members])
        return indices

    def chunk(self, sources: Ints, rows: Ints, seeds: Ints | None) -> Chunk:
        return Chunk(self.readers, self.outputs, sources, rows, seeds)

    def describe(self, source: int, row: int) -> str:
        return self.readers[source].source.describe(row)

    def _bucket_samples(self) -> list[list[tuple[int, Ints]]]:
        """The first rows of the largest buckets, which are the likeliest to show two shapes in one bucket."""
        samples: dict[str, list[tuple[int, Ints]]] = defaultdict(list)
        for lane, selection in sorted(zip(self.recipe.lanes, self._selections, strict=True), key=lambda x: -x[0].rows):
            if lane.bucket in samples or len(samples) < _SAMPLED_BUCKETS:
                indices = np.array(spread(min(lane.rows, 8 * _SAMPLED_ROWS), _SAMPLED_ROWS))
                samples[lane.bucket].append((lane.source, selection.rows(indices)))
        return list(samples.values())
