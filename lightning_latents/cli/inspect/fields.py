"""What a sample of rows shows about each stored field."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.dataset.batch.tensors import shape_of
from lightning_latents.dataset.fields.reader import in_runs
from lightning_latents.dtypes import ITEM_SIZES
from lightning_latents.errors import LatentsError
from lightning_latents.formats.base import StoredField, Table

_KEPT_VALUES = 8
_EXAMPLE_WIDTH = 40


@dataclass
class Sampled:
    name: str
    stored: StoredField
    sizes: list[int] = field(default_factory=list)  # the bytes of each sampled row
    shapes: set[tuple[int, ...]] = field(default_factory=set)  # of arrays
    values: list[bytes] = field(default_factory=list)  # the first few that are not empty
    problem: str | None = None

    @property
    def shape(self) -> list[int | None] | None:
        """With None where rows differ."""
        if len(set(map(len, self.shapes))) != 1:
            return None
        return [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*self.shapes, strict=True)]

    def numbers(self, dtype: str) -> np.ndarray[Any, Any]:
        """The first value as float64, flat. Empty if it does not divide into `dtype`, or NumPy has no such type."""
        data = self.values[0] if self.values else b""
        if len(data) % ITEM_SIZES[dtype] or dtype.startswith(("float8", "complex")):
            return np.empty(0)
        if dtype == "bfloat16":
            data, dtype = (np.frombuffer(data, "<u2").astype("<u4") << 16).tobytes(), "float32"
        with np.errstate(invalid="ignore"):
            numbers: np.ndarray[Any, Any] = np.frombuffer(data, dtype).astype(np.float64)
        return numbers

    def example(self) -> str | None:
        """Safe for a terminal. A pickle is never decoded for it."""
        if not self.values or self.stored.pickled:
            return None
        text = None
        if self.stored.kind == "array" and len(numbers := self.numbers(str(self.stored.dtype))):
            digits = 4 if "float" in str(self.stored.dtype) else 15
            text = " ".join(f"{number:.{digits}g}" for number in numbers[:3]) + " ..." * (len(numbers) > 3)
        elif self.stored.kind == "text":
            text = repr(self.values[0][: 4 * _EXAMPLE_WIDTH].decode(errors="replace"))
        elif self.stored.decode is not None:
            with suppress(Exception):  # a user's value, which a decoder may refuse in any way
                text = " ".join(repr(self.stored.decode(self.values[0])).split())
        return text if text is None or len(text) <= _EXAMPLE_WIDTH else text[: _EXAMPLE_WIDTH - 3] + "..."


def sample_field(table: Table, name: str, rows: Ints) -> Sampled:
    sampled = Sampled(name, stored := table.fields[name])
    try:
        for run in in_runs(rows):
            cells = table.locate(run, [name])[name]
            sampled.sizes += cells.spans.sizes.tolist()
            filled = np.flatnonzero(cells.spans.sizes)
            sampled.values += cells.spans[filled[: _KEPT_VALUES - len(sampled.values)]].to_bytes()
            if stored.kind != "array":
                continue
            if stored.shape is not None:
                sampled.shapes.add(stored.shape)
            elif cells.shapes is not None:
                sampled.shapes.update(map(shape_of, cells.shapes))
            else:
                sampled.shapes.update((size,) for size in (cells.spans.sizes // ITEM_SIZES[str(stored.dtype)]).tolist())
    except LatentsError as error:
        sampled.problem = str(error)
    return sampled
