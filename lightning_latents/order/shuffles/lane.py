"""A lane's endless sequence: one shuffled pass after another."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.config import BlockShuffle
from lightning_latents.order.groups import groups
from lightning_latents.order.hashing import Keys, Stream, below, hash_arrays, hash_int, hash_text
from lightning_latents.order.recipe import Lane, Settings
from lightning_latents.order.saving.state import LaneState
from lightning_latents.order.shuffles.blocks import BlockPass
from lightning_latents.order.shuffles.permutation import permute, unpermute


class LaneOrder:
    """Maps the items of one lane to indices among its rows or packs. Item 7 of a lane of 5 is place 2 of pass 1."""

    def __init__(self, lane: Lane, state: LaneState, settings: Settings) -> None:
        self._lane = lane
        self._size = lane.items
        self._state = state
        self._settings = settings
        self._bucket_key = hash_text(lane.bucket)
        self._last_block_pass: tuple[int, BlockPass] | None = None

    @property
    def key(self) -> int:
        return hash_int(self._settings.seed, self._state.source, self._bucket_key)

    def indices(self, items: Ints) -> Ints:
        """The index of each item's row or pack."""
        indices = np.empty_like(items)
        for members, seed, shuffle in self._by_shuffle(items):
            passes = items[members] // self._size
            places = items[members] - passes * self._size
            if isinstance(shuffle, BlockShuffle):
                for number, in_pass in groups(passes):
                    places[in_pass] = self._block_pass(seed, shuffle, number).indices(places[in_pass])
            elif shuffle and len(passes):
                places = permute(places, self._size, self._pass_keys(seed, passes))
            indices[members] = self._weighted(places, passes, seed)
        return indices

    def items_of(self, indices: Ints, start: int, stop: int) -> Ints:
        """The items from `start` up to `stop` that hold any of these rows, in rising order."""
        found = [indices[:0]]
        for number in range(start // self._size, -(-stop // self._size)):
            found.append(number * self._size + self._places_of(indices, number))
        items = np.unique(np.concatenate(found))
        return items[(start <= items) & (items < stop)]

    def pack_keys(self, items: Ints) -> Keys:
        """What decides the companions in each of these packs. Without a shuffle, they are the same in every pass."""
        keys = np.zeros(len(items), np.uint64)
        for members, seed, shuffle in self._by_shuffle(items):
            if shuffle:
                passes = items[members] // self._size
                keys[members] = hash_arrays(Stream.PACKS, seed, self._state.source, self._bucket_key, passes)
        return keys

    def substitutes(self, items: Ints, keys: Keys) -> Ints:
        """For each item, the index of a hashed row from its lane and, under the block shuffle, from its window."""
        indices = below(keys, self._size)
        for members, seed, shuffle in self._by_shuffle(items):
            passes, places = np.divmod(items[members], self._size)
            found = indices[members]
            if isinstance(shuffle, BlockShuffle):
                for number, in_pass in groups(passes):
                    block_pass = self._block_pass(seed, shuffle, number)
                    found[in_pass] = block_pass.neighbours(places[in_pass], keys[members][in_pass])
            indices[members] = self._weighted(found, passes, seed)
        if self._lane.packing is None:
            return indices
        owners, rows = self._lane.packing.contents(indices, keys)
        return rows[np.searchsorted(owners, np.arange(len(items)))].astype(np.int64)

    def _weighted(self, slots: Ints, passes: Ints, seed: int) -> Ints:
        """The rows at these slots of these passes. Without weights for rows, each row has its own."""
        shares = self._lane.shares
        if shares is None:
            return slots
        key = self._shares_key(seed)
        for number, in_pass in groups(passes):
            slots[in_pass] = shares.indices(slots[in_pass], key, number)
        return slots

    def _places_of(self, indices: Ints, number: int) -> Ints:
        """The places in one pass that hold these rows."""
        open_pass = self._state.open_pass
        first_item = number * self._size
        order = open_pass if open_pass and first_item < open_pass.end else self._settings
        if self._lane.packing:
            indices = self._lane.packing.packs_of(indices, self.pack_keys(np.array([first_item])))
        elif self._lane.shares:
            indices = self._lane.shares.slots_of(indices, self._shares_key(order.seed), number)
        if isinstance(order.shuffle, BlockShuffle):
            return self._block_pass(order.seed, order.shuffle, number).places(indices)
        if order.shuffle:
            return unpermute(indices, self._size, int(self._pass_keys(order.seed, np.array([number]))))
        return indices

    def _shares_key(self, seed: int) -> int:
        return hash_int(Stream.SHARES, seed, self._state.source, self._bucket_key)

    def _by_shuffle(self, items: Ints) -> Iterator[tuple[Ints | slice, int, BlockShuffle | bool]]:
        """Groups of items, each with its seed and shuffle. A pass that began before those changed keeps its own."""
        open_pass = self._state.open_pass
        if open_pass is None:
            yield slice(None), self._settings.seed, self._settings.shuffle
        else:
            yield np.flatnonzero(items < open_pass.end), open_pass.seed, open_pass.shuffle
            yield np.flatnonzero(items >= open_pass.end), self._settings.seed, self._settings.shuffle

    def _pass_keys(self, seed: int, passes: Ints) -> int | Keys:
        """The key of each pass's permutation. Most often all are one pass, and one key is much faster."""
        parts = (Stream.PASS, seed, self._state.source, self._bucket_key)
        if passes.min() == passes.max():
            return hash_int(*parts, passes[0])
        return hash_arrays(*parts, passes)

    def _block_pass(self, seed: int, shuffle: BlockShuffle, number: int) -> BlockPass:
        last = self._last_block_pass
        if last is not None and last[0] == number:
            return last[1]
        source_key = hash_int(Stream.PASS, seed, self._state.source, number)
        lane_key = hash_int(source_key, self._bucket_key)
        lane = self._lane
        block_ends = lane.shard_ends
        if lane.packing:  # its regions were cut from the blocks
            shuffle = replace(shuffle, block_rows=None)
            block_ends = lane.packing.region_ends
        elif lane.shares:
            block_ends = lane.shares.slots_before(lane.shard_ends)
        block_pass = BlockPass(shuffle, block_ends, source_key, lane_key)
        self._last_block_pass = number, block_pass
        return block_pass
