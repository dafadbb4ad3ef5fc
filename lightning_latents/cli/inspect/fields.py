"""What a sample of rows shows about each stored field."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt

from lightning_latents.arrays import Ints
from lightning_latents.dataset.batch.tensors import shape_of
from lightning_latents.dataset.fields.reader import in_runs
from lightning_latents.dtypes import ITEM_SIZES
from lightning_latents.errors import LatentsError
from lightning_latents.formats.base import Cells, StoredField, Table

_KEPT_VALUES = 8
_EXAMPLE_NUMBERS = 3
_EXAMPLE_WIDTH = 40


@dataclass
class SampledField:
    """One stored field in the sampled rows."""

    name: str
    stored: StoredField
    sizes: list[int] = field(default_factory=list)  # the bytes of each sampled row
    missing: list[bool] = field(default_factory=list)  # whether each sampled row is null or absent
    shapes: set[tuple[int, ...]] = field(default_factory=set)  # of arrays
    values: list[bytes] = field(default_factory=list)  # the first few that are not empty
    problem: str | None = None  # why the field could not be read
    # Of an array that `wrapped.py` has found: the stored field that it comes from, and the `Field` that reads it.
    column: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def shape(self) -> list[int | None] | None:
        """A row's shape, with None for each axis along which rows differ. None if they differ in their rank."""
        ranks = set(map(len, self.shapes))
        if len(ranks) != 1:
            return None
        return [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*self.shapes, strict=True)]

    def add(self, cells: Cells) -> None:
        """Take note of more rows."""
        is_missing = np.zeros(len(cells.spans), bool) if cells.missing is None else cells.missing
        self.sizes += cells.spans.sizes.tolist()
        self.missing += is_missing.tolist()
        present = cells[np.flatnonzero(~is_missing)]
        filled = np.flatnonzero(present.spans.sizes)
        self.values += present.spans[filled[: _KEPT_VALUES - len(self.values)]].to_bytes()

        if self.stored.kind != "array":
            return
        if self.stored.shape is not None:
            self.shapes.add(self.stored.shape)
        elif present.shapes is not None:
            self.shapes.update(map(shape_of, present.shapes))
        else:
            lengths = present.spans.sizes // ITEM_SIZES[str(self.stored.dtype)]
            self.shapes.update((length,) for length in lengths.tolist())

    def numbers(self, dtype: str) -> npt.NDArray[np.float64]:
        """The first value as float64, flat. Empty if it does not divide into `dtype`, or NumPy has no such type."""
        data = self.values[0] if self.values else b""
        if len(data) % ITEM_SIZES[dtype] or dtype.startswith(("float8", "complex")):
            return np.empty(0)
        if dtype == "bfloat16":  # the upper half of a float32
            data = (np.frombuffer(data, "<u2").astype("<u4") << 16).tobytes()
            dtype = "float32"
        with np.errstate(invalid="ignore"):
            return np.frombuffer(data, dtype).astype(np.float64)

    def example(self) -> str | None:
        """The start of the first value. A pickle is never decoded for it."""
        if not self.values or self.stored.pickled:
            return None
        text = self._first_value_as_text()
        if text is not None and len(text) > _EXAMPLE_WIDTH:
            return text[: _EXAMPLE_WIDTH - 3] + "..."
        return text

    def _first_value_as_text(self) -> str | None:
        if self.stored.kind == "array":
            return self._first_numbers_as_text()
        if self.stored.kind == "text":
            return repr(self.values[0][: 4 * _EXAMPLE_WIDTH].decode(errors="replace"))
        if self.stored.decode is None:
            return None
        try:
            return " ".join(repr(self.stored.decode(self.values[0])).split())
        except Exception:  # a user's value, which a decoder may refuse in any way
            return None

    def _first_numbers_as_text(self) -> str | None:
        dtype = str(self.stored.dtype)
        numbers = self.numbers(dtype)
        digits = 4 if "float" in dtype else 15
        words = [f"{number:.{digits}g}" for number in numbers[:_EXAMPLE_NUMBERS]]
        if len(numbers) > _EXAMPLE_NUMBERS:
            words.append("...")
        return " ".join(words) or None


def sample_field(table: Table, name: str, rows: Ints) -> SampledField:
    sampled = SampledField(name, table.fields[name])
    try:
        for run in in_runs(rows):
            sampled.add(table.locate(run, [name])[name])
    except LatentsError as error:
        sampled.problem = str(error)
    return sampled
