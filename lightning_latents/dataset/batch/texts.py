"""Decode many rows of UTF-8 with one call."""

import numpy as np

from lightning_latents.storage.memory.spans import Spans

_LONGEST_SHORT_TEXT = 256  # bytes, on average


class Texts:
    """Short rows are joined with zero bytes now, without the GIL. Only `take` makes strings."""

    def __init__(self, spans: Spans) -> None:
        self._spans, self._starts = spans, np.concatenate([[0], np.cumsum(spans.sizes + 1)])
        self._joined = spans.joined().data if self._starts[-1] <= _LONGEST_SHORT_TEXT * len(spans) else None

    def take(self, start: int, stop: int) -> list[str] | None:
        """None if a row is not UTF-8."""
        try:
            if self._joined is not None:
                texts = str(self._joined[self._starts[start] : self._starts[stop] - 1], "utf-8").split("\0")
                if len(texts) == stop - start:  # else a row holds a zero byte
                    return texts
            return list(map(bytes.decode, self._spans[start:stop].to_bytes()))
        except UnicodeDecodeError:
            return None
