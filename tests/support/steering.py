"""Random runs on real files, and random edits to their course."""

import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lightning_latents import BlockShuffle, Buckets, Schedule, Source

GLOBAL_BATCH = 12
CLUSTERS = [(1, 2), (2, 1), (3, 2), (2, 3)]  # ranks and accumulation
IDS_PER_SOURCE = 80
KINDS = ["plain", "stripes", "buckets"]


def write_sources(folder):
    """Three folders of three shards. A row has an `id` of its own, a `side` of 1 or 2, and 1 to 8 `tokens`."""
    paths = []
    for number, (name, rows) in enumerate({"a": 66, "b": 78, "c": 72}.items()):
        (folder / name).mkdir(parents=True)
        for shard, ids in enumerate(np.split(np.arange(rows) + number * IDS_PER_SOURCE, 3)):
            tokens = [[int(row)] * length_of(row) for row in ids]
            table = pa.table({"id": ids, "side": ids % 2 + 1, "tokens": tokens})
            pq.write_table(table, folder / name / f"{shard}.parquet")
        paths.append(str(folder / name))
    return paths


def length_of(row):
    return int(row) * 5 % 8 + 1


def source_of(row):
    return "abc"[row // IDS_PER_SOURCE]


def random_config(rng: random.Random, paths, kind, epoch_size=None):
    """The arguments of a DataModule, with a mapping for each source."""
    is_weighted = epoch_size is not None or rng.random() < 0.7
    train = [{"path": path, "weight": rng.choice([1, 2, 0.3]) if is_weighted else None} for path in paths[:2]]
    config = {
        "train": train,
        "global_batch_size": GLOBAL_BATCH,
        "seed": rng.randrange(100),
        "drop_last": rng.random() < 0.5,
        "epoch_size": epoch_size,
        "metadata": True,
    }
    if kind == "stripes":
        config["shuffle"] = BlockShuffle(5, window_blocks=2, stripes=rng.randint(2, 3))
    if kind == "buckets":
        config["bucket_by"] = Buckets("side", sizes={1: 6})
    return config


def edited(rng: random.Random, config, first_step, span=20):
    """The same with stages and skips in the `span` steps from `first_step` on."""

    def steps():
        return sorted(rng.sample(range(first_step, first_step + span), rng.randint(1, 2)))

    train = []
    for number, source in enumerate(config["train"]):
        weight = source["weight"]
        if weight is not None:
            later = {step + 1: rng.choice([0.5, 4] + [0] * number) for step in steps()}
            values = {0: weight, first_step: weight} | later
            weight = rng.choice([values, Schedule(values), Schedule(values, between="cosine")])
        train.append(source | {"weight": weight})
    sizes = {0: GLOBAL_BATCH} | {step: rng.choice([6, 18]) for step in steps()}
    skips = {step: rng.choice([1, 2, span]) for step in rng.choice([steps(), [first_step]])}
    return config | {"train": train, "global_batch_size": sizes, "skip_steps": skips}


def mixture(paths, *weights):
    return [Source(path, weight=weight) for path, weight in zip(paths, weights, strict=False)]
