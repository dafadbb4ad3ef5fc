"""A corpus with three shapes, captions of uneven length and bad rows of each kind, for ranks to import."""

import os
import random
import signal
import threading
from itertools import count
from unittest import mock

import torch
from torch.utils.data import DataLoader

from lightning_latents import LatentDataset, PrecomputeLatents, SkipRow, Source
from lightning_latents.storage.remote import store
from tests.writing.encoding import Encoder, Numbers, trainer_for
from tests.writing.faults import kill_later
from tests.writing.rows import comparable

SHAPES = [(2, 4), (3, 3), (4, 2)]


def reason_for(row):
    if row % 17 == 5:
        return f"cannot read {row}.jpg"
    if row % 23 == 7:
        return "too dark"
    return "'latent' holds NaN or infinity" if row % 29 == 11 else None


class Pictures(Numbers):
    def __getitem__(self, index):
        if index % 17 == 5:
            self.loaded.append(index)
            raise SkipRow(reason_for(index))
        return super().__getitem__(index)


def captions_of(row):
    return [torch.full((1 + (row + number) % 4, 2), row + number / 4).half() for number in range(1 + row % 3)]


def encoded(ids):
    if any(row % 23 == 7 for row in ids):
        raise SkipRow("too dark")
    return {
        "id": torch.tensor(ids),
        "latent": [torch.full(SHAPES[row % 3], torch.nan if row % 29 == 11 else row / 2) for row in ids],
        "text": [torch.nested.as_nested_tensor(captions_of(row), layout=torch.jagged) for row in ids],
        "caption": [f"picture {row}" for row in ids],
    }


def buckets(rows, size=4, seed=None):
    """Batches of one shape. With no seed they differ from run to run and from rank to rank."""
    order = random.Random(seed).sample(range(rows), rows)
    shapes = [[row for row in order if row % 3 == shape] for shape in range(3)]
    return [shape[start : start + size] for shape in shapes for start in range(0, len(shape), size)]


def precompute(path, rows, *, bucketed=True, fault=None, **options):
    """One rank's run. Returns the rows that it loaded, and the batches that it encoded."""
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    if fault and fault[0] == int(os.environ["RANK"]):
        (kill_at_request if "://" in str(path) else kill_later)(path, *fault[1:])
    dataset, encoder = Pictures(rows), Encoder(encoded)
    loader = DataLoader(dataset, batch_sampler=buckets(rows)) if bucketed else DataLoader(dataset, batch_size=4)
    callback = PrecomputeLatents(path, **{"shard_size": 1500, "skip_nonfinite": True, "max_skipped": 0.5} | options)
    trainer_for(callback, devices=world_size, strategy="ddp" if world_size > 1 else "auto").predict(encoder, loader)
    return dataset.loaded, encoder.batches


def precompute_with(path, rows, options):
    return precompute(path, rows, **options)


def kill_at_request(url, step, delay):
    """SIGKILL this process `delay` seconds after it begins its `step`th request that writes."""
    steps, send = count(), store.send

    def watch(request):
        if request.writes and next(steps) == step:
            threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
        return send(request)

    mock.patch.object(store, "send", watch).start()


def plain(value):
    return list(map(comparable, value)) if isinstance(value, list) else comparable(value)


def stored(path, **options):
    dataset = LatentDataset(Source(path, **options))
    return [{name: plain(value) for name, value in row.items()} for row in dataset.__getitems__(range(len(dataset)))]


def undisturbed(rows):
    kept = [row for row in range(rows) if not reason_for(row)]
    batch = encoded(kept) | {"text": list(map(captions_of, kept))}
    return [dict(zip(batch, map(plain, row), strict=True)) for row in zip(*batch.values(), strict=True)]


def skipped_in(rows):
    return [{"input": row, "reason": reason_for(row)} for row in range(rows) if reason_for(row)]
