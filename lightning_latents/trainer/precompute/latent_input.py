"""A `LatentLoader` as the input of `PrecomputeLatents`. Its batches are those of an evaluation on a single rank."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.errors import LatentsError
from lightning_latents.lazy import cached_property
from lightning_latents.loading.distributed.ranks import find_ranks_per_node
from lightning_latents.loading.feeds.evaluation import EvaluationFeed
from lightning_latents.loading.loader import LatentLoader, feed_of
from lightning_latents.loading.pipeline import Pipeline
from lightning_latents.loading.user_code.rows import Skip
from lightning_latents.order.plans.evaluation import EvaluationPlan
from lightning_latents.order.plans.plan import Draws, Plan
from lightning_latents.order.recipe import Layout, Recipe
from lightning_latents.trainer.precompute.batches import ListedBatches
from lightning_latents.trainer.precompute.inputs import Broadcast, Input, Loaded

_BATCHES_DRAWN_AT_ONCE = 1024


class LatentInput(Input):
    """Reads the batches of an evaluation plan, and parts of them."""

    def __init__(self, loader: LatentLoader) -> None:
        feed = feed_of(loader)
        if feed.options.pack is not None:
            raise LatentsError("PrecomputeLatents stores a row for each row, so it cannot take packs. Remove pack.")
        if any(len(source.skipped) for source in feed.lanes.sources):
            raise LatentsError(
                "PrecomputeLatents cannot number the rows of a source with skip_rows. Raise SkipRow for those rows in "
                "eval_transform, which keeps the others' places in the input, or give them as exclude."
            )
        layout = feed.layout()
        # Sizes that were given for a whole step are still shared among as many batches.
        placement = replace(feed.placement, ranks=(0, 1), accumulate=layout.world_size * layout.accumulate)
        options = replace(feed.options, pad_eval=False, persistent_workers=False)
        self._feed = EvaluationFeed(feed.dataset, options, placement)
        self._plan = self._feed.whole_plan()
        self._ranks_per_node = placement.ranks_per_node or find_ranks_per_node(layout.world_size)
        self._worker_init_fn = loader.worker_init_fn
        self.rows = len(feed.dataset)
        self.batch_size = self._plan.layout.batch_size

    def grouping(self, world_size: int, broadcast: Broadcast) -> ListedBatches | None:
        return self._bucketed

    def load(self, batches: Iterable[list[int]], rank: int, *, are_few: bool = False) -> Iterator[Loaded]:
        options = self._feed.options
        if are_few and not self._worker_init_fn:
            options = replace(options, num_workers=0)
        with closing(Pipeline(self._feed.lanes, options, training=False)) as pipeline:
            for numbers, places in self._runs(batches):
                yield from self._read(pipeline, numbers, places)

    @cached_property
    def _bucketed(self) -> ListedBatches | None:
        if self._feed.options.bucket_by is None:
            return None
        lanes = self._feed.lanes
        batches = []
        for start in range(0, len(self._plan), _BATCHES_DRAWN_AT_ONCE):
            draws = self._plan.draw(np.arange(start, min(start + _BATCHES_DRAWN_AT_ONCE, len(self._plan))))
            rows = lanes.dataset_indices(*lanes.stored_rows(draws.lanes, draws.indices))
            batches += np.split(rows, draws.bounds[1:-1])
        return ListedBatches.of(batches)

    @cached_property
    def _batch_numbers(self) -> Ints:
        """With buckets, the number of each row's batch."""
        assert self._bucketed is not None
        numbers = np.empty(self.rows, np.int64)
        numbers[self._bucketed.rows] = np.repeat(np.arange(len(self._plan)), np.diff(self._bucketed.bounds))
        return numbers

    def _rows_of(self, number: int) -> Ints:
        if self._bucketed is None:
            return np.arange(number * self.batch_size, min((number + 1) * self.batch_size, self.rows))
        return self._bucketed.rows[self._bucketed.bounds[number] : self._bucketed.bounds[number + 1]]

    def _runs(self, batches: Iterable[list[int]]) -> list[tuple[range, Ints | None]]:
        """Consecutive whole batches, or one batch with the places in it that are wanted."""
        runs: list[tuple[range, Ints | None]] = []
        for rows in batches:
            number = rows[0] // self.batch_size if self._bucketed is None else int(self._batch_numbers[rows[0]])
            whole = self._rows_of(number)
            last, places = runs[-1] if runs else (range(0), whole)
            if len(rows) < len(whole):
                runs.append((range(number, number + 1), np.flatnonzero(np.isin(whole, rows))))
            elif places is None and number == last.stop:
                runs[-1] = (range(last.start, number + 1), None)
            else:
                runs.append((range(number, number + 1), None))
        return runs

    def _read(self, pipeline: Pipeline, numbers: range, places: Ints | None) -> Iterator[Loaded]:
        plan = self._plan if places is None else _PartOfBatch(self._plan.recipe, self._plan.layout, places)
        skips: list[Skip] = []
        batches = pipeline.run(
            plan,
            numbers,
            device=self._feed.placement.device,
            ranks_per_node=self._ranks_per_node,
            epoch_rows=self.rows,
            worker_init_fn=self._worker_init_fn,
            on_skips=skips.extend,
        )
        with closing(batches):
            for number, batch in zip(numbers, batches, strict=True):
                rows = self._rows_of(number)[slice(None) if places is None else places].tolist()
                skipped = {rows[skip.place]: skip.reason for skip in skips}
                skips.clear()
                yield Loaded(batch, [row for row in rows if row not in skipped], skipped)


class _PartOfBatch(EvaluationPlan):
    """A plan for reading a single batch, of which it gives only the rows at some places."""

    def __init__(self, recipe: Recipe, layout: Layout, places: Ints) -> None:
        super().__init__(recipe, layout)
        self._places = places

    def factory(self) -> Callable[[Recipe], Plan]:
        return partial(_PartOfBatch, layout=self.layout, places=self._places)

    def draw(self, batches: Ints) -> Draws:
        draws = super().draw(batches)
        columns = {name: getattr(draws, name)[self._places] for name in ("lanes", "items", "indices", "valid")}
        return replace(draws, bounds=[0, len(self._places)], **columns)
