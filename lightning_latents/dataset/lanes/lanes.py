"""A dataset as the order sees it, and the way back from the order's draws to stored rows."""

from dataclasses import replace

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.dataset.batch.chunk import Chunk
from lightning_latents.dataset.batch.form import BatchForm
from lightning_latents.dataset.batch.stored_part import StoredPart
from lightning_latents.dataset.dataset import LatentDataset, file_sets, opened_sources, release_maps
from lightning_latents.dataset.digests import digest_texts
from lightning_latents.dataset.lanes.arrangement import Arrangement
from lightning_latents.dataset.lanes.buckets import Bucketing
from lightning_latents.dataset.lanes.counts import LossCounts
from lightning_latents.dataset.lanes.index import SourceBuckets, one_bucket
from lightning_latents.dataset.lanes.outputs import warn_of_sizes, within_buckets
from lightning_latents.dataset.lanes.packs import packed_outputs, with_packs
from lightning_latents.dataset.lanes.rows import SourceLanes, source_lanes, warn_of_idle_repeats
from lightning_latents.dataset.lanes.sizes import field_count, item_bytes
from lightning_latents.dataset.split.leaks import TodaysSource, refuse_leaks
from lightning_latents.errors import LatentsError
from lightning_latents.order.groups import groups
from lightning_latents.order.recipe import Recipe, Settings, SourceFacts
from lightning_latents.order.saving.state import State
from lightning_latents.order.selection import AllRows, Selection
from lightning_latents.order.steering.stages import shares
from lightning_latents.order.steering.weights import exact, weight_schedule
from lightning_latents.storage.files.fileset import FileSet
from lightning_latents.storage.remote.ranges import probing


class IfKnown(str):
    """A fact that a rank may lack, such as one that only local files tell. Ranks that have it must agree on it."""


class Lanes:
    """A dataset cut into lanes, each the rows of one source in one bucket. It is all that a loader knows of the data.

    `recipe` describes the lanes to the order. `stored_rows` turns the order's draws into rows of the `sources`, and
    `chunk` finds those rows in their files.
    """

    def __init__(self, dataset: LatentDataset, arrangement: Arrangement) -> None:
        self._arrangement = arrangement
        settings = Settings(arrangement.seed, arrangement.shuffle, arrangement.epoch_size)
        self.sources = opened_sources(dataset)
        self.readers = dataset._readers
        self.outputs = packed_outputs(dataset._outputs, self.readers, arrangement)
        self.datasets = [source.dataset for source in self.sources if source.dataset is not None]  # the user's own

        self._bucketing = None if arrangement.bucket_by is None else Bucketing(self.readers, self.outputs, arrangement)
        buckets = self._bucketing.sources if self._bucketing else list(map(one_bucket, self.sources))
        cut = [source_lanes(number, self.sources[number], found, arrangement) for number, found in enumerate(buckets)]
        lanes = [lane for own in cut for lane in own.lanes]
        if not lanes:
            raise LatentsError("skip_rows names every row that val_fraction holds out. Hold out a larger share.")
        warn_of_idle_repeats(self.sources, arrangement)
        self._selections = [rows for own in cut for rows in own.selections]
        facts = [_source_facts(dataset, number, found, cut[number]) for number, found in enumerate(buckets)]
        self.recipe = Recipe(tuple(facts), tuple(lanes), settings, skip_steps=arrangement.skip_steps)
        self._selects_all = all(isinstance(selection, AllRows) for selection in self._selections)
        self._lane_sources = np.array([lane.source for lane in lanes])

        with probing():
            if self._bucketing:
                self.recipe = self._bucketing.added_to(self.recipe)
                warn_of_sizes(dataset, self.outputs, self._bucketing)
            self.outputs = within_buckets(self.outputs, self.readers, self._bucketing)
        self.recipe = with_packs(self.recipe, self._selections, self.readers, arrangement)
        self.loss_counts = None
        if arrangement.loss_weight is not None:
            self.loss_counts = LossCounts(arrangement.loss_weight, self.readers, self.outputs, arrangement.training)
            self.recipe = self.loss_counts.added_to(self.recipe, self._selections)
        self.row_bytes = max(sum(output.row_bytes for output in self.outputs.values()), 1)
        self.item_bytes = max(sum(map(item_bytes, self.outputs.values())), 1)  # of a row, or of a pack
        self.field_count = field_count(self.outputs.values())
        release_maps(dataset)
        for found in buckets:
            for files in found.files:
                files.release()

    @property
    def rows_per_item(self) -> float:
        """How many rows a pack holds on average, or 1 where there are no packs."""
        packed = [lane for lane in self.recipe.lanes if lane.packing]
        return sum(lane.rows for lane in packed) / sum(lane.items for lane in packed) if packed else 1

    @property
    def has_draws(self) -> bool:
        return any(reader.has_draws for reader in self.readers)

    @property
    def locate_is_slow(self) -> bool:
        """Whether making a chunk reads, decodes or converts its rows. Usually it only works out where they lie."""
        for reader in self.readers:
            table = reader.source.table
            if table.locate_is_slow or reader.copies_rows:
                return True
            for name, own_type in reader.types.items():
                is_decoded = any(table.fields[stored].kind == "object" for stored in reader.stored_names(name))
                if is_decoded or own_type.dtype != self.outputs[name].dtype:
                    return True
        return False

    def file_sets(self) -> list[FileSet]:
        """The files that the rows of all sources are read from."""
        return file_sets(self.sources)

    def selection(self, lane: int) -> Selection:
        """The stored rows of a lane."""
        return self._selections[lane]

    def stored_rows(self, lanes: Ints, indices: Ints) -> tuple[Ints, Ints]:
        """The source and the stored row of each draw."""
        if self._selects_all:
            return self._lane_sources[lanes], indices
        rows = np.empty_like(indices)
        for lane, members in groups(lanes):
            rows[members] = self._selections[lane].rows(indices[members])
        return self._lane_sources[lanes], rows

    def dataset_indices(self, sources: Ints, rows: Ints) -> Ints:
        """The index of each row in the `LatentDataset`."""
        starts = np.cumsum([0, *(source.rows for source in self.recipe.sources)])
        indices = np.empty_like(rows)
        for source, members in groups(sources):
            indices[members] = starts[source] + self.sources[source].selection.count_below(rows[members])
        return indices

    def chunk(self, sources: Ints, rows: Ints, seeds: Ints | None, form: BatchForm) -> Chunk:
        chunk_class = StoredPart if self.datasets else Chunk
        return chunk_class(self.readers, self.outputs, sources, rows, seeds, form)

    def describe(self, source: int, row: int) -> str:
        return self.sources[source].describe(row)

    def facts(self) -> dict[str, object]:
        """What all ranks must agree on about the sources. Names and paths may differ between nodes."""
        weights = shares([source.weight for source in self.recipe.sources])
        facts: dict[str, object] = {"loss_weight": self._arrangement.loss_weight}
        for number, source in enumerate(self.recipe.sources):
            content = source.content
            assert content is not None
            digests = sorted([*content.fields.values(), *content.joined.values()])
            facts[f"source {number} rows"] = source.rows
            facts[f"source {number} fingerprint"] = digest_texts([content.selection, *digests])
            facts[f"source {number} weight"] = None if weights is None else weights[number]
            facts[f"source {number} weight schedule"] = source.schedule and digest_texts([repr(source.schedule)])
            facts[f"source {number} repeats"] = source.repeats
            facts[f"source {number} split"] = source.held_out and str(source.held_out.split)
            facts[f"source {number} row_weight"] = source.row_weights
            facts[f"source {number} skip_rows"] = source.skipped and source.skipped.digest
            if content.buckets is not None:
                facts[f"source {number} rows in each bucket"] = content.buckets
            if content.lengths is not None:
                facts[f"source {number} lengths of the packed rows"] = content.lengths
            for shards, order in content.shard_orders.items():
                facts[f"source {number} order of the shards {shards}"] = IfKnown(order)
        lanes = [ascii((lane.source, lane.bucket, lane.rows)) for lane in self.recipe.lanes]
        if self.recipe.settings.bucket_by is not None:
            facts["buckets"] = digest_texts(lanes)
        for name in ("sizes", "budget", "multiple", "per_step") if self.recipe.buckets else ():
            facts[f"Buckets({name}=)"] = getattr(self.recipe.buckets, name)
        return facts

    def check_resume(self, saved: State) -> None:
        """Raise if going on from `saved` would train on rows that its run held out for validation."""
        today = [
            TodaysSource(reader.source, facts, reader.sample, self.row_bytes)
            for reader, facts in zip(self.readers, self.recipe.sources, strict=True)
        ]
        refuse_leaks(saved.sources, today)

    def resumed(self, dataset: LatentDataset, saved: State) -> "Lanes":
        """The lanes that go on from `saved`. They are these, unless its run has other edges or source names."""
        if self._bucketing is None:
            return self
        first_choices = self._bucketing.first_choices_in(saved, self.recipe)
        if first_choices == self._bucketing.first_choices:
            return self
        return Lanes(dataset, replace(self._arrangement, first_choices=first_choices))


def _source_facts(dataset: LatentDataset, number: int, buckets: SourceBuckets, lanes: SourceLanes) -> SourceFacts:
    source = dataset._readers[number].source
    schedule = None if source.config.weight is None else weight_schedule(source.config.weight)
    return SourceFacts(
        name=source.name,
        rows=source.selection.count,
        fingerprint=source.fingerprint,
        weight=None if schedule is None else schedule.knots[0][1],
        content=replace(dataset._digests[number].content, selection=source.selection_digest, buckets=buckets.digest),
        held_out=dataset._held_out[number],
        schedule=schedule if schedule and len(schedule.knots) > 1 else None,
        repeats=exact(source.config.repeats),
        row_weights=lanes.row_weights,
        skipped=lanes.skipped,
    )
