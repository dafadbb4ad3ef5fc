"""Rows of uneven size, whose every value follows from their `id`."""

import torch

from lightning_latents import LatentWriter

SHAPES = [(2, 1, 4), (2, 1, 4), (2, 3, 4), (2, 1, 4), (2, 5, 2), (2, 3, 4)]
LONGEST = 24


def length_of(row_id):
    return 1 + row_id * 7 % LONGEST


def shape_of(row_id):
    return SHAPES[row_id % len(SHAPES)]


def seconds_of(row_id):
    return (1 + row_id % 5) / 10


def write_clips(folder, ids, length_of=length_of):
    """It has several shards. `tokens` and `latent` are filled with the id plus one, and `other` with minus that."""
    with LatentWriter(folder, shard_size=6000) as writer:
        writer.write(
            {
                "id": torch.tensor(ids),
                "tokens": [torch.full((length_of(i),), i + 1, dtype=torch.int32) for i in ids],
                "other": [torch.full((length_of(i),), -i - 1, dtype=torch.int32) for i in ids],
                "latent": [torch.full(shape_of(i), i + 1.0) for i in ids],
                "seconds": torch.tensor([seconds_of(i) for i in ids]),
                "kind": ["16/9" if i % 4 else "square" for i in ids],
            }
        )
    return str(folder)
