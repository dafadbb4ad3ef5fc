"""The fields that tell a model where each sequence of a packed batch begins."""

from typing import Any

import numpy as np
import torch

from lightning_latents.arrays import Ints
from lightning_latents.dataset.batch.form import Batch
from lightning_latents.dataset.batch.lines import Frames
from lightning_latents.dataset.batch.tensors import Allocate

SEGMENT_FIELDS = ("segment_ids", "position_ids", "cu_seqlens", "max_seqlen")


class Segments:
    """The `SEGMENT_FIELDS` of rows that lie end to end in their frames.

    What is left of a pack is filling: a sequence of its own, with the id 0. Segments of 2, 1 and 4 in two packs of 4
    have the ids [[1, 1, 2, 0], [3, 3, 3, 3]] and the positions [[0, 1, 0, 0], [0, 1, 2, 3]].
    """

    def __init__(self, frames: Frames) -> None:
        first_rows = frames.first_rows[frames.bounds]  # of each batch
        ids = np.arange(1, len(frames.kept) + 1) - np.repeat(first_rows[:-1], np.diff(first_rows))
        ids = np.insert(ids, frames.first_rows[1:], 0)
        sizes = np.insert(frames.kept, frames.first_rows[1:], frames.free)
        filled = np.flatnonzero(sizes)
        self._ids = ids[filled]
        self._sizes = sizes[filled]
        self._bounds = np.searchsorted(filled, first_rows + frames.bounds).tolist()
        self._counts = np.diff(frames.bounds).tolist()
        self._lengths = frames.lengths.tolist()
        self._ends = np.append(0, np.cumsum(self._sizes))
        self._places = np.arange((np.diff(frames.bounds) * frames.lengths).max())  # in a batch

    def take(self, index: int, allocate: Allocate | None) -> Batch:
        start, stop = self._bounds[index : index + 2]
        shape = self._counts[index], self._lengths[index]
        sizes = self._sizes[start:stop]
        borders = self._ends[start : stop + 1] - self._ends[start]
        positions = borders[:-1].repeat(sizes)
        np.subtract(self._places[: len(positions)], positions, out=positions)
        return {
            "segment_ids": torch.from_numpy(self._ids[start:stop].repeat(sizes).reshape(shape)),
            "position_ids": torch.from_numpy(positions.reshape(shape)),
            "cu_seqlens": torch.from_numpy(borders.astype(np.int32)),
            "max_seqlen": max(sizes.tolist(), default=0),
        }


def segment_fields(packs: Ints, lengths: Ints, pack_count: int, pack_length: int) -> Batch:
    """Those of one batch. `packs` ascend."""
    frames = Frames(packs, lengths.astype(np.int64), np.array([0, pack_count]), np.array([pack_length]))
    return Segments(frames).take(0, None)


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
