"""Byte ranges that are not looked up until their bytes are needed, for values that are large or lie in pieces."""

from collections.abc import Callable
from typing import Any

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.storage.memory.spans import Spans, out_of_range


class DeferredSpans(Spans):
    """Ranges that `find(starts, sizes)` turns into spans. Choosing and narrowing them reads nothing.

    So a crop of a large value costs only its own bytes, even where the whole value would have to be put together.
    """

    def __init__(self, starts: Ints, sizes: Ints, find: Callable[[Ints, Ints], Spans]) -> None:
        object.__setattr__(self, "sizes", sizes)
        self._starts = starts
        self._find = find
        self._found: Spans | None = None

    @property
    def addresses(self) -> Ints:
        return self._resolved().addresses

    @property
    def owners(self) -> tuple[Any, ...]:
        return self._resolved().owners

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, which: Ints | slice) -> Spans:
        if self._found is not None:
            return self._found[which]
        return DeferredSpans(self._starts[which], self.sizes[which], self._find)

    def narrow(self, offsets: Ints | int, sizes: Ints | int) -> Spans:
        sizes = np.broadcast_to(np.asarray(sizes, np.int64), self.sizes.shape)
        if out_of_range(offsets, sizes, self.sizes).any():
            raise IndexError("A byte range lies outside its span.")
        return DeferredSpans(self._starts + offsets, sizes, self._find)

    def _resolved(self) -> Spans:
        if self._found is None:
            self._found = self._find(self._starts, self.sizes)
        return self._found
