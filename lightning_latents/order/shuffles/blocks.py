"""Passes of the block shuffle.

The blocks are shuffled and laid end to end. That line is cut into equal stripes, and consecutive places of the pass
take turns among the stripes. Within a stripe, the rows of each window of blocks are shuffled together.

A slot is a block's turn on the line, and a point is a row's place on it. Both kinds of lines give the point at which a
slot starts, the slot of a point or of an index in the lane, and the lane's index of the first row in a slot.

Each class holds several passes, of any lanes. In each method, `which` says which pass each element belongs to.
"""

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.config import BlockShuffle
from lightning_latents.order.groups import distinct, each, ramps
from lightning_latents.order.hashing import Keys, Stream, below, hash_arrays
from lightning_latents.order.shuffles.permutation import Permutations


class GivenLines:
    """Lines whose blocks are given, such as shards. Their sizes differ, so this keeps numbers for each.

    `sizes` has the blocks of one pass after those of another, and `blocks` says how many each pass has.
    """

    def __init__(self, sizes: Ints, blocks: Ints, source_keys: Keys) -> None:
        self.blocks = blocks
        self._first_slots = np.cumsum(blocks) - blocks
        self._order = self._shuffled(hash_arrays(Stream.BLOCKS, source_keys))
        self._stored_starts = _starts(sizes)
        self._starts = _starts(sizes[self._order])
        self._origins = self._starts[self._first_slots]
        self.rows = self._starts[self._first_slots + blocks] - self._origins

    def start(self, which: Ints, slots: Ints) -> Ints:
        starts: Ints = self._starts[each(self._first_slots, which) + slots] - each(self._origins, which)
        return starts

    def slot(self, which: Ints, points: Ints) -> Ints:
        slots: Ints = np.searchsorted(self._starts, each(self._origins, which) + points, side="right")
        slots -= each(self._first_slots, which) + 1
        return slots

    def first_index(self, which: Ints, slots: Ints) -> Ints:
        blocks = self._order[each(self._first_slots, which) + slots]
        indices: Ints = self._stored_starts[blocks] - each(self._origins, which)
        return indices

    def slot_of_index(self, which: Ints, indices: Ints) -> Ints:
        blocks = np.searchsorted(self._stored_starts, self._origins[which] + indices, side="right") - 1
        slots: Ints = np.argsort(self._order)[blocks] - self._first_slots[which]
        return slots

    def _shuffled(self, keys: Keys) -> Ints:
        """The block in each slot. A source's buckets lie side by side, and share the work of their one order."""
        is_new = np.append(True, (keys[1:] != keys[:-1]) | (self.blocks[1:] != self.blocks[:-1]))
        counts = self.blocks[is_new]
        orders = Permutations(counts, keys[is_new]).forward(*ramps(counts))
        own_order = (np.cumsum(counts) - counts)[np.cumsum(is_new) - 1]
        places = np.arange(self.blocks.sum()) + np.repeat(own_order - self._first_slots, self.blocks)
        order: Ints = orders[places] + np.repeat(self._first_slots, self.blocks)
        return order


class EvenLines:
    """Lines of blocks of one size. The last, which may be short, goes to a hashed slot, so all stays arithmetic."""

    def __init__(self, rows: Ints, block_rows: int, source_keys: Keys) -> None:
        keys = hash_arrays(Stream.BLOCKS, source_keys)
        self.rows = rows
        self._sizes = np.minimum(rows, min(block_rows, int(rows.max())))
        self.blocks = -(-rows // self._sizes)
        self._shortfalls = self.blocks * self._sizes - rows
        self._short_slots = below(hash_arrays(keys, self.blocks), self.blocks)
        self._full_blocks = Permutations(self.blocks - 1, keys)

    def start(self, which: Ints, slots: Ints) -> Ints:
        is_past_short = slots > each(self._short_slots, which)
        starts: Ints = slots * each(self._sizes, which) - each(self._shortfalls, which) * is_past_short
        return starts

    def slot(self, which: Ints, points: Ints) -> Ints:
        is_past_short = points >= each((self._short_slots + 1) * self._sizes - self._shortfalls, which)
        slots: Ints = (points + each(self._shortfalls, which) * is_past_short) // each(self._sizes, which)
        return slots

    def first_index(self, which: Ints, slots: Ints) -> Ints:
        short_slots = each(self._short_slots, which)
        turns_among_full = slots - (slots > short_slots)
        blocks = self.blocks[which] - 1
        is_full = slots != short_slots
        blocks[is_full] = self._full_blocks.forward(which[is_full], turns_among_full[is_full])
        indices: Ints = blocks * each(self._sizes, which)
        return indices

    def slot_of_index(self, which: Ints, indices: Ints) -> Ints:
        blocks = indices // self._sizes[which]
        slots = self._short_slots[which]
        is_full = blocks < self.blocks[which] - 1
        turns_among_full = self._full_blocks.backward(which[is_full], blocks[is_full])
        slots[is_full] = turns_among_full + (turns_among_full >= slots[is_full])
        return slots


class BlockPasses:
    """Maps the places `0..rows` of each pass to its lane's indices.

    The lines' keys leave the bucket out, so a source's buckets move through its shards together.
    """

    def __init__(self, shuffle: BlockShuffle, lines: GivenLines | EvenLines, lane_keys: Keys) -> None:
        self._shuffle = shuffle
        self._lines = lines
        self._keys = lane_keys
        self._origins = np.cumsum(lines.rows) - lines.rows

    def indices(self, which: Ints, places: Ints) -> Ints:
        points, starts, ends = self._windows(which, places)
        permutations, windows = self._permutations(which, starts, ends)
        return self._index(which, starts + permutations.forward(windows, points - starts))

    def places(self, which: Ints, indices: Ints) -> Ints:
        """The reverse of `indices`."""
        lines = self._lines
        slots = lines.slot_of_index(which, indices)
        points = lines.start(which, slots) + indices - lines.first_index(which, slots)
        _, starts, ends = self._windows(which, self._place(which, points))
        permutations, windows = self._permutations(which, starts, ends)
        return self._place(which, starts + permutations.backward(windows, points - starts))

    def neighbours(self, which: Ints, places: Ints, keys: Keys) -> Ints:
        """For each place, a hashed index from the same window."""
        _, starts, ends = self._windows(which, places)
        return self._index(which, starts + below(keys, ends - starts))

    def _windows(self, which: Ints, places: Ints) -> tuple[Ints, Ints, Ints]:
        """Each place's point on the line of blocks, and the start and end of its window there."""
        lines = self._lines
        width = self._shuffle.window_blocks
        turn = places // self._shuffle.stripes
        stripe = places - turn * self._shuffle.stripes
        length, longer = self._stripe_lengths(which)
        stripe_start = stripe * length + np.minimum(stripe, longer)
        stripe_end = stripe_start + length + (stripe < longer)
        points = stripe_start + turn

        stripe_slot = lines.slot(which, stripe_start)
        window_slot = stripe_slot + (lines.slot(which, points) - stripe_slot) // width * width
        starts = np.maximum(lines.start(which, window_slot), stripe_start)
        next_window_slot = np.minimum(window_slot + width, each(lines.blocks, which))
        ends = np.minimum(lines.start(which, next_window_slot), stripe_end)
        return points, starts, ends

    def _permutations(self, which: Ints, starts: Ints, ends: Ints) -> tuple[Permutations, Ints]:
        """The permutations of these windows, and which of them is each element's."""
        found, windows = distinct(each(self._origins, which) + starts)
        examples = np.empty_like(found)
        examples[windows] = np.arange(len(windows))
        keys = hash_arrays(Stream.WINDOW, self._keys[which[examples]], starts[examples])
        return Permutations(ends[examples] - starts[examples], keys), windows

    def _stripe_lengths(self, which: Ints) -> tuple[Ints, Ints]:
        """The length of a stripe, and how many of the first have one row more."""
        lengths, longer = np.divmod(self._lines.rows, self._shuffle.stripes)
        return each(lengths, which), each(longer, which)

    def _place(self, which: Ints, points: Ints) -> Ints:
        """The place to which `_windows` gives each of these points."""
        length, longer = self._stripe_lengths(which)
        is_in_longer = points < longer * (length + 1)
        stripe = np.where(is_in_longer, points // (length + 1), (points - longer) // np.maximum(length, 1))
        turn = points - stripe * length - np.minimum(stripe, longer)
        return np.asarray(turn * self._shuffle.stripes + stripe, np.int64)

    def _index(self, which: Ints, points: Ints) -> Ints:
        slots = self._lines.slot(which, points)
        return self._lines.first_index(which, slots) + points - self._lines.start(which, slots)


def _starts(sizes: Ints) -> Ints:
    """Where each starts, and at the end their sum."""
    starts = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, dtype=np.int64, out=starts[1:])
    return starts
