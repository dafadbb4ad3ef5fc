"""One pass of the block shuffle.

The blocks are shuffled and laid end to end. That line is cut into equal stripes, and consecutive places of the pass
take turns among the stripes. Within a stripe, the rows of each window of blocks are shuffled together.

A slot is a block's turn on the line, and a point is a row's place on it. Both kinds of line give the point at which a
slot starts, the slot of a point or of an index in the lane, and the lane's index of the first row in a slot.
"""

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.config import BlockShuffle
from lightning_latents.order.groups import groups
from lightning_latents.order.hashing import Keys, Stream, below, hash_int
from lightning_latents.order.shuffles.permutation import permute, unpermute


class _ShardLine:
    """A line whose blocks are the shards. Their sizes differ, so this keeps a number for each."""

    def __init__(self, shard_ends: Ints, key: int) -> None:
        order = permute(np.arange(len(shard_ends)), len(shard_ends), key)
        sizes = np.diff(shard_ends, prepend=0)[order]
        self.blocks = len(shard_ends)
        self._shard_ends = shard_ends
        self._order = order
        self._first_index = shard_ends[order] - sizes
        self._starts = np.concatenate([[0], np.cumsum(sizes)])

    def start(self, slots: Ints) -> Ints:
        return self._starts[slots]

    def slot(self, points: Ints) -> Ints:
        return np.searchsorted(self._starts, points, side="right") - 1

    def first_index(self, slots: Ints) -> Ints:
        return self._first_index[slots]

    def slot_of_index(self, indices: Ints) -> Ints:
        return np.argsort(self._order)[np.searchsorted(self._shard_ends, indices, side="right")]


class _EvenLine:
    """A line of blocks of one size. The last, which may be short, goes to a hashed slot, so all stays arithmetic."""

    def __init__(self, rows: int, block_rows: int, key: int) -> None:
        self._size = min(block_rows, rows)
        self._key = key
        self.blocks = -(-rows // self._size)
        self._shortfall = self.blocks * self._size - rows
        self._short_slot = hash_int(key, self.blocks) % self.blocks

    def start(self, slots: Ints) -> Ints:
        return slots * self._size - self._shortfall * (slots > self._short_slot)

    def slot(self, points: Ints) -> Ints:
        past_short = points >= (self._short_slot + 1) * self._size - self._shortfall
        return (points + self._shortfall * past_short) // self._size

    def first_index(self, slots: Ints) -> Ints:
        blocks = np.full_like(slots, self.blocks - 1)
        is_full = slots != self._short_slot
        turns_among_full = slots[is_full] - (slots[is_full] > self._short_slot)
        blocks[is_full] = permute(turns_among_full, self.blocks - 1, self._key)
        return blocks * self._size

    def slot_of_index(self, indices: Ints) -> Ints:
        blocks = indices // self._size
        slots = np.full_like(blocks, self._short_slot)
        is_full = blocks < self.blocks - 1
        turns_among_full = unpermute(blocks[is_full], self.blocks - 1, self._key)
        slots[is_full] = turns_among_full + (turns_among_full >= self._short_slot)
        return slots


class BlockPass:
    """Maps the places `0..rows` of one pass to a lane's indices.

    `source_key` orders the blocks. It leaves the bucket out, so a source's buckets move through its shards together.
    """

    def __init__(self, shuffle: BlockShuffle, shard_ends: Ints, source_key: int, lane_key: int) -> None:
        self._rows = int(shard_ends[-1])
        self._shuffle = shuffle
        self._key = lane_key
        order_key = hash_int(Stream.BLOCKS, source_key)
        self._line: _ShardLine | _EvenLine
        if shuffle.block_rows is None:
            self._line = _ShardLine(shard_ends, order_key)
        else:
            self._line = _EvenLine(self._rows, shuffle.block_rows, order_key)

    def indices(self, places: Ints) -> Ints:
        points, starts, ends = self._windows(places)
        for start, members in groups(starts):
            end = int(ends[members][0])
            key = hash_int(Stream.WINDOW, self._key, start)
            points[members] = start + permute(points[members] - start, end - start, key)
        return self._index(points)

    def places(self, indices: Ints) -> Ints:
        """The reverse of `indices`."""
        slots = self._line.slot_of_index(indices)
        points = self._line.start(slots) + indices - self._line.first_index(slots)
        _, starts, ends = self._windows(self._place(points))
        for start, members in groups(starts):
            end = int(ends[members][0])
            key = hash_int(Stream.WINDOW, self._key, start)
            points[members] = start + unpermute(points[members] - start, end - start, key)
        return self._place(points)

    def neighbours(self, places: Ints, keys: Keys) -> Ints:
        """For each place, a hashed index from the same window."""
        _, starts, ends = self._windows(places)
        return self._index(starts + below(keys, ends - starts))

    def _windows(self, places: Ints) -> tuple[Ints, Ints, Ints]:
        """Each place's point on the line of blocks, and the start and end of its window there."""
        line = self._line
        width = self._shuffle.window_blocks
        turn, stripe = np.divmod(places, self._shuffle.stripes)
        # The first `longer` stripes have one row more.
        length, longer = divmod(self._rows, self._shuffle.stripes)
        stripe_start = stripe * length + np.minimum(stripe, longer)
        stripe_end = stripe_start + length + (stripe < longer)
        points = stripe_start + turn

        stripe_slot = line.slot(stripe_start)
        window_slot = stripe_slot + (line.slot(points) - stripe_slot) // width * width
        starts = np.maximum(line.start(window_slot), stripe_start)
        next_window_slot = np.minimum(window_slot + width, line.blocks)
        ends = np.minimum(line.start(next_window_slot), stripe_end)
        return points, starts, ends

    def _place(self, points: Ints) -> Ints:
        """The place to which `_windows` gives each of these points."""
        stripes = np.arange(self._shuffle.stripes)
        length, longer = divmod(self._rows, len(stripes))
        stripe_starts = stripes * length + np.minimum(stripes, longer)
        stripe = np.searchsorted(stripe_starts, points, side="right") - 1
        return (points - stripe_starts[stripe]) * len(stripes) + stripe

    def _index(self, points: Ints) -> Ints:
        slots = self._line.slot(points)
        return self._line.first_index(slots) + points - self._line.start(slots)
