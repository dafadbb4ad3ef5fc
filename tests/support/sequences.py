"""Sources of uneven rows, in which every token tells its row and its place."""

import numpy as np
import torch

from lightning_latents import LatentWriter, Pack

PACK = Pack(["tokens", "labels"], 48, value={"labels": -100})


def random_lengths(rows, seed=0, longest=40):
    lengths = np.random.default_rng(seed).lognormal(2, 0.8, rows)
    return lengths.clip(1, longest).astype(int).tolist()


def tokens_of(row, length):
    return 1000 * row + torch.arange(1, length + 1)


def labels_of(row, length):
    """The tokens, but for a prompt of one to three."""
    return tokens_of(row, length).masked_fill(torch.arange(length) <= row % 3, -100)


def sequences(folder, lengths, first=0, shard_size="64MB", **others):
    """A folder with the fields `id` (from `first` on), `tokens`, `labels` and `length`."""
    rows = list(enumerate(lengths, first))
    fields = {
        "id": torch.arange(first, first + len(rows)),
        "tokens": [tokens_of(*row) for row in rows],
        "labels": [labels_of(*row) for row in rows],
        "length": torch.tensor(lengths),
    }
    with LatentWriter(folder, shard_size=shard_size) as writer:
        writer.write(fields | others)
    return str(folder)


def packs_of(batch):
    """The ids of the rows in each pack, once the batch has been checked against one that is built row by row."""
    segments = batch["segment_ids"]
    packs = [[number - 1 for number in line.unique().tolist() if number] for line in segments]
    assert [row for pack in packs for row in pack] == list(range(len(batch["id"])))

    expected = {"tokens": [], "labels": [], "segment_ids": [], "position_ids": []}
    sizes = []
    for pack in packs:
        for place in pack:
            row, length = int(batch["id"][place]), int(batch["length"][place])
            expected["tokens"] += tokens_of(row, length).tolist()
            expected["labels"] += labels_of(row, length).tolist()
            expected["segment_ids"] += [place + 1] * length
            expected["position_ids"] += range(length)
            sizes.append(length)
        rest = PACK.length - int(batch["length"][pack].sum())
        expected["tokens"] += [0] * rest
        expected["labels"] += [-100] * rest
        expected["segment_ids"] += [0] * rest
        expected["position_ids"] += range(rest)
        sizes += [rest] if rest else []
    for name, values in expected.items():
        assert batch[name].shape == (len(packs), PACK.length)
        assert batch[name].flatten().tolist() == values
    assert batch["cu_seqlens"].dtype == torch.int32
    assert batch["cu_seqlens"].tolist() == [0, *np.cumsum(sizes)]
    assert batch["max_seqlen"] == max(sizes)
    return [tuple(batch["id"][pack].tolist()) for pack in packs]


def rows_in(packs):
    return sorted(row for pack in packs for row in pack)
