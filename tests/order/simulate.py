"""Whole clusters in one process: every rank's plan, with no files and no torch."""

import json
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np
from hypothesis import strategies as st

from lightning_latents.config import BlockShuffle
from lightning_latents.order.cursor import Cursor
from lightning_latents.order.recipe import Lane, Layout, Recipe, Settings, SourceFacts
from lightning_latents.order.saving.stored import dump_state, load_state


def recipe(*sources, weights=None, shard_rows=7, names=None, **settings):
    """A source is a row count, or a dict of them by bucket."""
    lanes, facts = [], []
    for number, source in enumerate(sources):
        buckets = source if isinstance(source, dict) else {"": source}
        for bucket, rows in buckets.items():
            lanes.append(Lane(number, bucket, rows, np.append(np.arange(shard_rows, rows, shard_rows), rows)))
        name, weight = (names or "abcdefgh")[number], Fraction(str(weights[number])) if weights else None
        facts.append(SourceFacts(name, sum(buckets.values()), f"{name} with {sum(buckets.values())} rows", weight))
    if isinstance(sources[0], dict):
        settings["bucket_by"] = "latent"
    return Recipe(tuple(facts), tuple(lanes), Settings(**settings))


@dataclass(frozen=True, order=True)
class Row:
    source: str
    bucket: str
    index: int
    seed: int


def batches_of(plan, data):
    """For each batch its valid rows, and how many repeats it holds besides."""
    if not len(plan):
        return []
    draws = plan.draw(np.arange(len(plan)))
    seeds = plan.row_seeds(draws.lanes, draws.items, draws.indices)
    rows = [
        Row(data.sources[data.lanes[lane].source].name, data.lanes[lane].bucket, index, seed) if valid else None
        for lane, index, seed, valid in np.stack([draws.lanes, draws.indices, seeds, draws.valid], 1).tolist()
    ]
    parts = [rows[start:stop] for start, stop in zip(draws.bounds, draws.bounds[1:], strict=False)]
    return [([row for row in part if row], part.count(None)) for part in parts]


@dataclass
class Step:
    epoch: int
    rows: list[Row]  # sorted
    by_rank: list[list[Row]]
    state: dict  # after it, as a checkpoint would hold it


def run(data, layout, epochs=2, state=None, on_data_change="error"):
    """The steps up to the end of an epoch. On the way it checks lockstep, and that all ranks would save one state."""
    layouts = [replace(layout, rank=rank) for rank in range(layout.world_size)]
    cursors, steps = [Cursor(data, on_data_change) for _ in layouts], []
    for cursor, own in zip(cursors, layouts, strict=True):
        cursor.load(state and load_state(state), own)
    while (epoch := cursors[0].epoch) < epochs:
        ranks = [batches_of(cursor.plan(own), data) for cursor, own in zip(cursors, layouts, strict=True)]
        assert len({len(batches) for batches in ranks}) == 1
        sizes = [len(rows) + repeats for batches in ranks for rows, repeats in batches]
        is_even = not (layout.stages or data.buckets or data.settings.pack)
        assert all(0 < size <= (layout.batch_size if is_even else size) for size in sizes)
        for first in range(0, len(ranks[0]), layout.accumulate):
            held = [batches[first : first + layout.accumulate] for batches in ranks]
            by_rank = [[row for rows, _ in batches for row in rows] for batches in held]
            for cursor in cursors:
                for _ in held[0]:
                    cursor.take()
            saved = cursors[0].state(layouts[0])
            assert cursors[-1].state(layouts[-1]) == saved
            rows = sorted(row for rows in by_rank for row in rows)
            steps.append(Step(epoch, rows, by_rank, json.loads(json.dumps(dump_state(saved)))))
        for cursor in cursors:
            cursor.set_epoch(epoch + 1)
    return steps


def rows_of(steps, epoch=None):
    return [row for step in steps if epoch in (None, step.epoch) for row in step.rows]


def trained(steps):
    return [(step.epoch, step.rows) for step in steps]


def every_row(data):
    return sorted((data.sources[lane.source].name, lane.bucket, i) for lane in data.lanes for i in range(lane.rows))


def identities(rows):
    return sorted((row.source, row.bucket, row.index) for row in rows)


shuffles = st.booleans() | st.builds(
    BlockShuffle, block_rows=st.none() | st.integers(1, 9), window_blocks=st.integers(1, 4), stripes=st.integers(1, 4)
)


@st.composite
def recipes(draw, single_pass=False, buckets=None):
    counts = st.integers(1, 30)
    if draw(st.booleans()) if buckets is None else buckets:
        counts = st.dictionaries(st.sampled_from("xyz"), st.integers(1, 20), min_size=1)
    sources = draw(st.lists(counts, min_size=1, max_size=3))
    settings = {"seed": draw(st.integers(-5, 2**40)), "shuffle": draw(shuffles), "shard_rows": draw(st.integers(1, 9))}
    if not single_pass:
        weights = st.lists(st.sampled_from([1, 2, 0.1, 0.333, 7]), min_size=len(sources), max_size=len(sources))
        settings |= {"weights": draw(st.none() | weights), "epoch_size": draw(st.none() | st.integers(1, 60))}
    return recipe(*sources, **settings)


@st.composite
def layouts(draw, size, drop_last):
    """Any way to split a global batch."""
    world_size = draw(st.sampled_from([n for n in range(1, size + 1) if size % n == 0]))
    accumulate = draw(st.sampled_from([n for n in range(1, size + 1) if size // world_size % n == 0]))
    return Layout(size // world_size // accumulate, 0, world_size, accumulate, drop_last)


global_batch_sizes = st.sampled_from([1, 2, 3, 4, 6, 8, 12])
