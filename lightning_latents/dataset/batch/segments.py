"""The fields that tell a model where each sequence of a packed batch begins."""

from typing import Any

import numpy as np
import torch

from lightning_latents.arrays import Ints

SEGMENT_FIELDS = ("segment_ids", "position_ids", "cu_seqlens", "max_seqlen")


def segment_fields(packs: Ints, lengths: Ints, pack_count: int, pack_length: int) -> dict[str, Any]:
    """The `SEGMENT_FIELDS` of segments that lie end to end in their `packs`, which ascend.

    What is left of a pack is filling: a sequence of its own, with the id 0. Segments of 2, 1 and 4 in two packs of 4
    have the ids [[1, 1, 2, 0], [3, 3, 3, 3]] and the positions [[0, 1, 0, 0], [0, 1, 2, 3]].
    """
    fillings = pack_length - np.bincount(packs, lengths, pack_count).astype(np.int64)
    pack_ends = np.searchsorted(packs, np.arange(pack_count), side="right")
    sizes = np.insert(lengths.astype(np.int64), pack_ends, fillings)
    ids = np.insert(np.arange(1, len(lengths) + 1), pack_ends, 0)
    ends = np.cumsum(sizes)
    positions = np.arange(pack_count * pack_length) - np.repeat(ends - sizes, sizes)
    bounds = np.append(0, ends[sizes > 0])
    return {
        "segment_ids": torch.from_numpy(np.repeat(ids, sizes).reshape(pack_count, pack_length)),
        "position_ids": torch.from_numpy(positions.reshape(pack_count, pack_length)),
        "cu_seqlens": torch.from_numpy(bounds.astype(np.int32)),
        "max_seqlen": int(sizes.max(initial=0)),
    }


def with_segments(batch: dict[str, Any]) -> dict[str, Any]:
    """Add the other `SEGMENT_FIELDS` to a batch of blocks. A transform may have cut or dropped their positions."""
    positions = batch.get("position_ids")
    if not isinstance(positions, torch.Tensor) or positions.dim() != 2:
        return batch
    count, length = positions.shape
    is_first = positions.numpy() == 0
    is_first[:, :1] = True
    starts = np.flatnonzero(is_first)
    lengths = np.diff(starts, append=count * length)
    derived = segment_fields(starts // length, lengths, count, length)
    return batch | {name: value for name, value in derived.items() if name not in batch}
