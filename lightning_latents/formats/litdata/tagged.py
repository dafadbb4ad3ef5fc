"""LitData's `json` leaves: a tag byte, then a binary value or JSON text.

LitData's own decoder trusts the counts in a value, so one damaged byte would make it allocate gigabytes.
"""

import json
import struct
from typing import Any

import numpy as np

from lightning_latents.formats.litdata.schema import DEEPEST_NESTING

NUMBER_LISTS = {2: "int64", 3: "float64", 4: "bool"}

_JSON = 0
_STRINGS = 1
_DICT = 5
_RECORDS = 6
_STRING = 7
_NULL = 11
_NUMBERS = {8: "<q", 9: "<d", 10: "?"}
_RECORD_TAGS = {0x10: _NULL, 0x11: _STRING, 0x12: 8, 0x13: 9, 0x14: 10}
_LAST_TAG = 0x20  # JSON text starts with a printable character


def decode_tagged(data: bytes) -> Any:
    if not data or data[0] > _LAST_TAG:
        return json.loads(data)
    reader = _Reader(data)
    value = reader.value(reader.tag(), depth=0)
    if reader.at != len(data):
        raise ValueError(f"its value ends at byte {reader.at:,} of {len(data):,}")
    return value


class _Reader:
    """Walks through one value, and never takes more bytes than it has."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.at = 0

    def take(self, size: int) -> bytes:
        self.at += size
        if self.at > len(self.data):
            raise ValueError(f"its value needs {self.at:,} bytes, but has {len(self.data):,}")
        return self.data[self.at - size : self.at]

    def number(self, layout: str = "<I") -> Any:
        return struct.unpack(layout, self.take(struct.calcsize(layout)))[0]

    def tag(self) -> int:
        return self.take(1)[0]

    def text(self) -> str:
        return self.take(self.number()).decode()

    def value(self, tag: int, depth: int) -> Any:
        if depth > DEEPEST_NESTING:
            raise ValueError(f"it is nested deeper than the limit of {DEEPEST_NESTING}")
        if tag == _NULL:
            return None
        if tag in _NUMBERS:
            return self.number(_NUMBERS[tag])
        if tag in NUMBER_LISTS:
            dtype = np.dtype(NUMBER_LISTS[tag])
            return np.frombuffer(self.take(self.number() * dtype.itemsize), dtype).tolist()
        if tag == _STRING:
            return self.text()
        if tag == _JSON:
            return json.loads(self.text())
        if tag == _STRINGS:
            return [self.text() for _ in range(self.number())]
        if tag == _DICT:
            return {self.text(): self.value(self.tag(), depth + 1) for _ in range(self.number())}
        if tag == _RECORDS:
            return self._records(depth)
        raise ValueError(f"it has an unknown tag at byte {self.at - 1:,}")

    def _records(self, depth: int) -> list[dict[str, Any]]:
        """A list of flat dicts, whose keys are stored once."""
        count = self.number()
        keys = [self.text() for _ in range(self.number())]
        if not keys:
            raise ValueError(f"it claims {count:,} records with no keys")
        return [{key: self._record_value(depth) for key in keys} for _ in range(count)]

    def _record_value(self, depth: int) -> Any:
        return self.value(_RECORD_TAGS.get(self.tag(), -1), depth)
