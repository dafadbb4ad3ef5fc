"""A lane's endless sequence: one shuffled pass after another."""

from collections.abc import Iterator

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.config import BlockShuffle
from lightning_latents.order.groups import groups
from lightning_latents.order.hashing import Keys, Stream, below, hash_arrays, hash_int, hash_text
from lightning_latents.order.recipe import Lane, Settings
from lightning_latents.order.saving.state import LaneState
from lightning_latents.order.shuffles.blocks import BlockPass
from lightning_latents.order.shuffles.permutation import permute


class LaneOrder:
    """Maps the items of one lane to indices among its rows. Item 7 of a lane of 5 rows is place 2 of pass 1."""

    def __init__(self, lane: Lane, state: LaneState, settings: Settings) -> None:
        self._lane = lane
        self._state = state
        self._settings = settings
        self._bucket_key = hash_text(lane.bucket)
        self._last_block_pass: tuple[int, BlockPass] | None = None

    def indices(self, items: Ints) -> Ints:
        """The index among the lane's rows of each item."""
        indices = np.empty_like(items)
        for members, seed, shuffle in self._by_shuffle(items):
            passes = items[members] // self._lane.rows
            places = items[members] - passes * self._lane.rows
            if isinstance(shuffle, BlockShuffle):
                for number, in_pass in groups(passes):
                    places[in_pass] = self._block_pass(seed, shuffle, number).indices(places[in_pass])
            elif shuffle and len(passes):
                places = permute(places, self._lane.rows, self._pass_keys(seed, passes))
            indices[members] = places
        return indices

    def substitute(self, item: int, key: int) -> int:
        """A hashed index from the item's lane and, under the block shuffle, from its window."""
        keys = hash_arrays(Stream.SUBSTITUTE, key, np.array([item]))
        open_pass = self._state.open_pass
        order = open_pass if open_pass and item < open_pass.end else self._settings
        if not isinstance(order.shuffle, BlockShuffle):
            return int(below(keys, self._lane.rows)[0])
        number, place = divmod(item, self._lane.rows)
        block_pass = self._block_pass(order.seed, order.shuffle, number)
        return int(block_pass.neighbours(np.array([place]), keys)[0])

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
        block_pass = BlockPass(shuffle, self._lane.shard_ends, source_key, lane_key)
        self._last_block_pass = number, block_pass
        return block_pass
