"""Load chosen runs of a `LatentLoader`'s rows on one rank, for a writer that shares out the work itself."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from lightning_latents.dataset.dataset import LatentDataset, _with_sources, opened_sources
from lightning_latents.loading.feeds.batching import Batching
from lightning_latents.loading.feeds.evaluation import EvaluationFeed
from lightning_latents.loading.feeds.place import Placement
from lightning_latents.loading.loader import LatentLoader, feed_of
from lightning_latents.order.selection import Run


def load_runs(loader: LatentLoader, runs: Sequence[range]) -> Iterator[Any]:
    """The rows at these dataset indices, in order, as evaluation gives them. Each run starts a batch.

    Buckets would reorder the rows and a skip would lose one, so there are no buckets, and a skip is an error.
    """
    feed = feed_of(loader)
    options = replace(feed.options, bucket_by=None, max_skipped=0, persistent_workers=False)
    placement = Placement(Batching(loader.batch_size, None), ranks=(0, 1), device=feed.placement.device)
    for run in runs:
        yield from EvaluationFeed(_only(feed.dataset, run), options, placement).batches(loader.worker_init_fn)


def _only(dataset: LatentDataset, run: range) -> LatentDataset:
    sources = []
    first = 0  # the dataset's index of a source's first row
    for source in opened_sources(dataset):
        sources.append(replace(source, selection=Run(source.selection, run.start - first, run.stop - first)))
        first += source.selection.count
    return _with_sources(dataset, sources)
