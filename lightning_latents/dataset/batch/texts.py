"""Decode many rows of UTF-8 with one call."""

import numpy as np

from lightning_latents.storage.memory.spans import Spans

_LONGEST_SHORT_TEXT = 256  # bytes, on average


class Texts:
    """The rows of a text field, of which only `take` makes strings.

    Short rows are joined with zero bytes in advance, without the GIL, so that one call decodes a whole batch.
    """

    def __init__(self, spans: Spans) -> None:
        self._spans = spans
        self._starts = np.concatenate([[0], np.cumsum(spans.sizes + 1)])
        are_short = self._starts[-1] <= _LONGEST_SHORT_TEXT * len(spans)
        self._joined = spans.joined().data if are_short else None

    def take(self, start: int, stop: int) -> list[str] | None:
        """None if a row is not UTF-8."""
        try:
            if self._joined is not None:
                encoded = self._joined[self._starts[start] : self._starts[stop] - 1]
                texts = str(encoded, "utf-8").split("\0")
                if len(texts) == stop - start:  # else a row holds a zero byte
                    return texts
            return list(map(bytes.decode, self._spans[start:stop].to_bytes()))
        except UnicodeDecodeError:
            return None
