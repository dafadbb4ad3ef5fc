"""Arrays that record their dtype and shape in each row."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import numpy.typing as npt

from lightning_latents.arrays import Ints
from lightning_latents.dtypes import ITEM_SIZES
from lightning_latents.formats.base import Cells
from lightning_latents.order.groups import groups
from lightning_latents.storage.memory.spans import Spans

LARGEST_RANK = 64
_MOST_ELEMENTS = 2**32


class BadRow(Exception):
    """The table turns this into a `LatentsError`, since it knows the file, the row and the field."""

    def __init__(self, place: int, problem: str) -> None:
        self.place, self.problem = place, problem


@dataclass(frozen=True)
class Prefixes:
    """The part of each header that precedes the dimensions."""

    codes: Ints | None  # of the dtype, where rows record it
    ranks: Ints
    dimension_types: Ints  # places in `ArrayHeader.dimension_types`


@dataclass(frozen=True)
class _Example:
    header: bytes
    size: int
    shape: Ints


class ArrayHeader(ABC):
    """A prefix of constant size, then the dimensions, then the data."""

    prefix_size: ClassVar[int]
    dimension_types: ClassVar[tuple[str, ...]]
    dtypes: ClassVar[Mapping[int, str]] = {}
    may_be_missing: ClassVar[bool] = False  # a row can hold no bytes at all, not even a header

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        self._example: _Example | None = None  # a row that passed every check

    @classmethod
    @abstractmethod
    def parse(cls, prefixes: npt.NDArray[np.uint8]) -> Prefixes: ...

    @classmethod
    def dtype_of(cls, head: bytes) -> str:
        if len(head) < cls.prefix_size:
            raise BadRow(0, f"has {len(head)} bytes, but an array's header needs {cls.prefix_size}")
        codes = cls.parse(np.frombuffer(head, np.uint8, cls.prefix_size)[None]).codes
        assert codes is not None
        if int(codes[0]) not in cls.dtypes:
            raise BadRow(0, f"has the dtype code {int(codes[0])}, which stands for no numeric type")
        return cls.dtypes[int(codes[0])]

    @property
    def usual_length(self) -> int:
        return len(example.header) if (example := self._example) else 0

    def strip(self, spans: Spans, fronts: Spans) -> Cells:
        """Each row's data and shape. Equal sizes do not prove equal shapes, so every header is looked at.

        `fronts` are the starts of the same spans, perhaps in a copy.
        """
        if (example := self._example) and (spans.sizes == example.size).all():
            length = len(example.header)
            headers = (fronts if fronts.sizes.min() >= length else spans).gather(length)
            if headers[0].tobytes() == example.header and all_alike(headers):
                shapes = np.broadcast_to(example.shape, (len(spans), len(example.shape)))
                return Cells(spans.narrow(length, example.size - length), shapes)
        if not self.may_be_missing or spans.sizes.all():
            return self._strip_each(spans)

        present, missing = np.flatnonzero(spans.sizes), np.flatnonzero(spans.sizes == 0)
        parts: list[tuple[Ints | slice, Cells]] = [(missing, Cells(spans[missing], np.zeros((len(missing), 1), int)))]
        if len(present):
            try:
                parts.append((present, self._strip_each(spans[present])))
            except BadRow as bad:
                raise BadRow(int(present[bad.place]), bad.problem) from None
        return Cells.merge(len(spans), parts)

    def _strip_each(self, spans: Spans) -> Cells:
        sizes = spans.sizes
        _refuse(sizes < self.prefix_size, "has {:,} bytes, too few for an array's header", sizes)
        prefixes = self.parse(spans.gather(self.prefix_size))
        ranks, types = prefixes.ranks, prefixes.dimension_types
        self._check_codes(prefixes.codes, sizes)
        _refuse(ranks > LARGEST_RANK, f"claims {{:,}} dimensions, above the limit of {LARGEST_RANK}", ranks)
        lengths = self.prefix_size + ranks * np.array([np.dtype(name).itemsize for name in self.dimension_types])[types]
        _refuse(sizes < lengths, "has {:,} bytes, but its header alone needs {:,}", sizes, lengths)

        # Floats cannot overflow into a plausible size, and are exact for every size that fits in a shard.
        dimensions = np.full((int(ranks.max()), len(spans)), -1.0)
        for kind, members in groups(ranks * len(self.dimension_types) + types):
            rank, type_number = divmod(kind, len(self.dimension_types))
            if rank:
                stored = np.dtype(self.dimension_types[type_number])
                length = rank * stored.itemsize
                dimensions[:rank, members] = (
                    spans[members].narrow(self.prefix_size, length).gather(length).view(stored).T
                )
        with np.errstate(over="ignore"):
            volumes = np.maximum(dimensions, 1).prod(axis=0)
        _refuse(volumes > _MOST_ELEMENTS, "claims a shape of {:.3g} elements, more than a shard can hold", volumes)
        needed = lengths + (volumes * dimensions.all(axis=0)).astype(np.int64) * ITEM_SIZES[self.dtype]
        _refuse(sizes != needed, "has {:,} bytes, but the shape in its header needs {:,}", sizes, needed)

        shapes = dimensions.T.astype(np.int64, order="C")
        first_header = spans[:1].gather(int(lengths[0])).tobytes()
        self._example = _Example(first_header, int(sizes[0]), shapes[0, : ranks[0]].copy())
        return Cells(spans.narrow(lengths, sizes - lengths), shapes)

    def _check_codes(self, codes: Ints | None, sizes: Ints) -> None:
        if codes is None:
            return
        wrong = ~np.isin(codes, [code for code, dtype in self.dtypes.items() if dtype == self.dtype])
        if wrong.any():
            first = int(wrong.argmax())
            found = self.dtypes.get(int(codes[first]), f"the unknown dtype {int(codes[first])}")
            raise BadRow(first, f"holds {found}, but the field is {self.dtype}")


def all_alike(lines: npt.NDArray[Any]) -> bool:
    """Whether the lines of a contiguous matrix are equal. One flat comparison is far quicker than broadcasting."""
    flat, width = lines.reshape(-1), lines.shape[1]
    return bool((flat[width:] == flat[:-width]).all())


def _refuse(wrong: npt.NDArray[np.bool_], problem: str, *values: npt.NDArray[Any]) -> None:
    if wrong.any():
        first = int(wrong.argmax())
        raise BadRow(first, problem.format(*(column[first].item() for column in values)))
