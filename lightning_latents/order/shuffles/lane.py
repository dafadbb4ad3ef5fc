"""Each lane's endless sequence: one shuffled pass after another."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from lightning_latents.arrays import Ints
from lightning_latents.config import BlockShuffle
from lightning_latents.lazy import cached_property
from lightning_latents.order.groups import distinct, each, groups
from lightning_latents.order.hashing import Keys, Stream, below, hash_arrays, hash_int, hash_text
from lightning_latents.order.recipe import Recipe
from lightning_latents.order.saving.state import State
from lightning_latents.order.shuffles.blocks import BlockPasses, EvenLines, GivenLines
from lightning_latents.order.shuffles.permutation import Permutations

_BLOCKS_AT_ONCE = 2**16


@dataclass(frozen=True)
class _Passes:
    """Some items, by the passes that they are in. All of those have the same seed and shuffle."""

    seed: int
    shuffle: BlockShuffle | bool
    lanes: Ints  # of each pass
    numbers: Ints  # likewise
    which: Ints  # each item's pass
    places: Ints  # and its place there


class LaneOrders:
    """Maps the items of lanes to indices among their rows or packs. Item 7 of a lane of 5 is place 2 of pass 1.

    Any number of lanes are worked out together. Only packs and weights for rows are looked up lane by lane.
    """

    def __init__(self, recipe: Recipe, state: State) -> None:
        self._lanes = recipe.lanes
        self._seed = state.settings.seed
        self._sizes = np.array([lane.items for lane in recipe.lanes])
        self._source_keys = np.array([lane.source for lane in state.lanes])
        bucket_keys = {bucket: hash_text(bucket) for bucket in {lane.bucket for lane in recipe.lanes}}
        self._bucket_keys = np.array([bucket_keys[lane.bucket] for lane in recipe.lanes], np.uint64)
        self._is_weighted = np.array([lane.shares is not None for lane in recipe.lanes])
        self._is_packed = any(lane.packing for lane in recipe.lanes)

        # A style is a seed and a shuffle. A pass that began before those changed keeps its own.
        styles = {(state.settings.seed, state.settings.shuffle): 0}
        self._open_ends = np.zeros_like(self._sizes)
        self._open_styles = np.zeros_like(self._sizes)
        for number, lane in enumerate(state.lanes):
            if lane.open_pass:
                self._open_ends[number] = lane.open_pass.end
                style = lane.open_pass.seed, lane.open_pass.shuffle
                self._open_styles[number] = styles.setdefault(style, len(styles))
        self._styles = list(styles)
        self._last_block_passes: dict[object, BlockPasses] = {}

    def key(self, lane: int) -> int:
        return hash_int(self._seed, self._source_keys[lane], self._bucket_keys[lane])

    def indices(self, lanes: Ints, items: Ints) -> Ints:
        """The index of each item's row or pack."""
        indices = np.empty_like(items)
        for members, passes in self._by_style(lanes, items):
            slots = passes.places
            if isinstance(passes.shuffle, BlockShuffle):
                for some, block_passes, which in self._block_passes(passes, passes.shuffle):
                    slots[some] = block_passes.indices(which, slots[some])
            elif passes.shuffle:
                slots = self._permutations(passes).forward(passes.which, slots)
            indices[members] = self._weighted(passes, slots)
        return indices

    def items_of(self, lane: int, indices: Ints, start: int, stop: int) -> Ints:
        """The items of a lane, from `start` up to `stop`, that hold any of these rows. They are in rising order."""
        size = int(self._sizes[lane])
        found = [indices[:0]]
        for number in range(start // size, -(-stop // size)):
            found.append(number * size + self._places_of(lane, indices, number))
        items = np.unique(np.concatenate(found))
        return items[(start <= items) & (items < stop)]

    def pack_keys(self, lanes: Ints, items: Ints) -> Keys:
        """What decides the companions in each of these packs. Without a shuffle, they are the same in every pass."""
        keys = np.zeros(len(items), np.uint64)
        for members, passes in self._by_style(lanes, items):
            if passes.shuffle:
                keys[members] = self._pass_keys(Stream.PACKS, passes)[passes.which]
        return keys

    def substitutes(self, lane: int, items: Ints, keys: Keys) -> Ints:
        """For each item, the index of a hashed row from its lane and, under the block shuffle, from its window."""
        indices = below(keys, int(self._sizes[lane]))
        for members, passes in self._by_style(np.full_like(items, lane), items):
            slots = indices[members]
            if isinstance(passes.shuffle, BlockShuffle):
                for some, block_passes, which in self._block_passes(passes, passes.shuffle):
                    slots[some] = block_passes.neighbours(which, passes.places[some], keys[members][some])
            indices[members] = self._weighted(passes, slots)
        packing = self._lanes[lane].packing
        if packing is None:
            return indices
        owners, rows = packing.contents(indices, keys)
        return rows[np.searchsorted(owners, np.arange(len(items)))].astype(np.int64)

    def _by_style(self, lanes: Ints, items: Ints) -> Iterator[tuple[Ints | slice, _Passes]]:
        styles = np.where(items < each(self._open_ends, lanes), each(self._open_styles, lanes), 0)
        for style, members in groups(styles):
            sizes = each(self._sizes, lanes[members])
            numbers = items[members] // sizes
            first = numbers.min()
            labels, which = distinct((numbers - first) * len(self._sizes) + lanes[members])
            later, own_lanes = np.divmod(labels, len(self._sizes))
            places = items[members] - numbers * sizes
            yield members, _Passes(*self._styles[style], own_lanes, first + later, which, places)

    def _weighted(self, passes: _Passes, slots: Ints) -> Ints:
        """The rows at these slots. Without weights for rows, each row has its own."""
        is_weighted = self._is_weighted[passes.lanes]
        if not is_weighted.any():
            return slots
        weighted = np.flatnonzero(is_weighted[passes.which])
        for place, members in groups(passes.which[weighted]):
            lane = int(passes.lanes[place])
            shares = self._lanes[lane].shares
            assert shares is not None
            own = weighted[members]
            slots[own] = shares.indices(slots[own], self._shares_key(lane, passes.seed), int(passes.numbers[place]))
        return slots

    def _places_of(self, lane: int, indices: Ints, number: int) -> Ints:
        """The places in one pass that hold these rows."""
        lanes = np.array([lane])
        first_items = number * self._sizes[lanes]
        ((_, one_pass),) = self._by_style(lanes, first_items)
        own = self._lanes[lane]
        if own.packing:
            indices = own.packing.packs_of(indices, self.pack_keys(lanes, first_items))
        elif own.shares:
            indices = own.shares.slots_of(indices, self._shares_key(lane, one_pass.seed), number)
        if not one_pass.shuffle or not len(indices):
            return indices
        if isinstance(one_pass.shuffle, BlockShuffle):
            ((_, block_passes, _),) = self._block_passes(one_pass, one_pass.shuffle)
            return block_passes.places(np.zeros_like(indices), indices)
        return self._permutations(one_pass).backward(np.zeros_like(indices), indices)

    def _shares_key(self, lane: int, seed: int) -> int:
        return hash_int(Stream.SHARES, seed, self._source_keys[lane], self._bucket_keys[lane])

    def _pass_keys(self, stream: Stream, passes: _Passes) -> Keys:
        lanes = passes.lanes
        return hash_arrays(stream, passes.seed, self._source_keys[lanes], self._bucket_keys[lanes], passes.numbers)

    def _permutations(self, passes: _Passes) -> Permutations:
        return Permutations(self._sizes[passes.lanes], self._pass_keys(Stream.PASS, passes))

    def _block_passes(self, passes: _Passes, shuffle: BlockShuffle) -> Iterator[tuple[Ints | slice, BlockPasses, Ints]]:
        """Groups of the items, each with some passes and which of those each item is in.

        Shards times buckets may be many millions, so lines of given blocks are laid out a few at a time. They are kept
        for the next call only while they are about as many as the shards.
        """
        source_keys = hash_arrays(Stream.PASS, passes.seed, self._source_keys[passes.lanes], passes.numbers)
        lane_keys = hash_arrays(source_keys, self._bucket_keys[passes.lanes])
        if shuffle.block_rows is not None and not self._is_packed:  # The regions of packs were cut from the blocks.
            even = EvenLines(self._sizes[passes.lanes], shuffle.block_rows, source_keys)
            yield slice(None), BlockPasses(shuffle, even, lane_keys), passes.which
            return

        blocks = self._block_counts[passes.lanes]
        rounds = np.cumsum(blocks) // _BLOCKS_AT_ONCE
        keeps = blocks.sum() <= self._most_kept_blocks
        kept: dict[object, BlockPasses] = {}
        for number, members in groups(rounds[passes.which]):
            some = slice(*np.searchsorted(rounds, [number, number + 1]))
            name = shuffle, lane_keys[some].tobytes(), passes.lanes[some].tobytes()
            block_passes = self._last_block_passes.get(name)
            if block_passes is None:
                sizes = np.concatenate(self._block_sizes[passes.lanes[some]])
                block_passes = BlockPasses(shuffle, GivenLines(sizes, blocks[some], source_keys[some]), lane_keys[some])
            if keeps:
                kept[name] = block_passes
            yield members, block_passes, passes.which[members] - some.start
        self._last_block_passes = kept

    @cached_property
    def _block_sizes(self) -> npt.NDArray[Any]:
        """An array for each lane."""
        return np.fromiter((lane.block_items for lane in self._lanes), object, len(self._lanes))

    @cached_property
    def _block_counts(self) -> Ints:
        return np.array([len(sizes) for sizes in self._block_sizes])

    @cached_property
    def _most_kept_blocks(self) -> int:
        """Enough for two passes of each source."""
        by_source = dict(zip(self._source_keys.tolist(), self._block_counts.tolist(), strict=True))
        return 2 * sum(by_source.values()) + 4 * _BLOCKS_AT_ONCE
