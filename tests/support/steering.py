"""Random runs on real files, and random edits to their course."""

import json
import random
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from lightning_latents import BlockShuffle, Buckets, LatentDataModule, LatentLoader, Pack, Schedule, Source

GLOBAL_BATCH = 12
CLUSTERS = [(1, 2), (2, 1), (3, 2), (2, 3)]  # ranks and accumulation
IDS_PER_SOURCE = 80
KINDS = ["plain", "stripes", "buckets", "packs"]
SPLITS = [{}, *({"val_fraction": 0.15, "split_by": by} for by in (None, "id", "_row"))]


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
    if kind == "packs":
        config["pack"] = Pack("tokens", 9)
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


def loaders_of(config, cluster):
    """Each rank's training loader. A DataModule would hold out the same rows, but only accumulates under a Trainer."""
    arguments = dict(config)
    split = {name: arguments.pop(name) for name in ("train", "val_fraction", "split_by") if name in arguments}
    dataset = LatentDataModule(**split, batch_size=1).train_dataloader().dataset
    world_size, accumulate = cluster
    arguments |= {"world_size": world_size, "accumulate": accumulate}
    return [LatentLoader(dataset, rank=rank, **arguments) for rank in range(world_size)]


def write_config(path, config, cluster=(1, 1), **flags):
    """As LightningCLI would take it. `flags` are the Trainer's."""
    trainer = {"devices": cluster[0], "accumulate_grad_batches": cluster[1]} | flags
    data = json.loads(json.dumps(config, default=asdict))
    Path(path).write_text(yaml.safe_dump({"trainer": trainer, "data": data}))
    return str(path)
