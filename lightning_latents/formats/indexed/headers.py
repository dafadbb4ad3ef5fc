"""Arrays that record their dtype and shape in each row."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import numpy.typing as npt

from lightning_latents.arrays import Ints
from lightning_latents.dtypes import ITEM_SIZES
from lightning_latents.errors import BadRow
from lightning_latents.formats.base import Cells
from lightning_latents.order.groups import groups
from lightning_latents.storage.memory.spans import Spans

LARGEST_RANK = 64
_MOST_ELEMENTS = 2**32


@dataclass(frozen=True)
class Prefixes:
    """The part of each header that precedes the dimensions."""

    codes: Ints | None  # of the dtype, where rows record it
    ranks: Ints
    dimension_types: Ints  # places in `ArrayHeader.dimension_types`


@dataclass(frozen=True)
class _Example:
    """A row that passed every check. Rows with the same header and size need no others."""

    header: bytes
    size: int
    shape: Ints


class ArrayHeader(ABC):
    """Reads the header before each array of one column: a prefix of constant size, and then the dimensions."""

    prefix_size: ClassVar[int]
    dimension_types: ClassVar[tuple[str, ...]]
    dtypes: ClassVar[Mapping[int, str]] = {}
    may_be_missing: ClassVar[bool] = False  # a row can hold no bytes at all, not even a header

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        self._example: _Example | None = None

    @classmethod
    @abstractmethod
    def parse(cls, prefixes: npt.NDArray[np.uint8]) -> Prefixes: ...

    @classmethod
    def dtype_of(cls, head: bytes) -> str:
        if len(head) < cls.prefix_size:
            raise BadRow(0, f"has {len(head)} bytes, but an array's header needs {cls.prefix_size}")
        codes = cls.parse(np.frombuffer(head, np.uint8, cls.prefix_size)[None]).codes
        assert codes is not None
        code = int(codes[0])
        if code not in cls.dtypes:
            raise BadRow(0, f"has the dtype code {code}, which stands for no numeric type")
        return cls.dtypes[code]

    @property
    def usual_length(self) -> int:
        return len(self._example.header) if self._example else 0

    def strip(self, spans: Spans, fronts: Spans) -> Cells:
        """Each row's data and shape. Equal sizes do not prove equal shapes, so every header is looked at.

        `fronts` are the starts of the same spans, perhaps in a copy.
        """
        example = self._example
        if example and (spans.sizes == example.size).all():
            length = len(example.header)
            nearest = fronts if fronts.sizes.min() >= length else spans
            headers = nearest.gather(length)
            if headers[0].tobytes() == example.header and all_alike(headers):
                shapes = np.broadcast_to(example.shape, (len(spans), len(example.shape)))
                return Cells(spans.narrow(length, example.size - length), shapes)
        if not self.may_be_missing or spans.sizes.all():
            return self._strip_each(spans)

        present = np.flatnonzero(spans.sizes)
        missing = np.flatnonzero(spans.sizes == 0)
        empty = Cells(spans[missing], np.zeros((len(missing), 1), int))
        parts: list[tuple[Ints | slice, Cells]] = [(missing, empty)]
        if len(present):
            try:
                parts.append((present, self._strip_each(spans[present])))
            except BadRow as bad:
                raise BadRow(int(present[bad.row]), bad.problem) from None
        return Cells.merge(len(spans), parts)

    def _strip_each(self, spans: Spans) -> Cells:
        sizes = spans.sizes
        _refuse(sizes < self.prefix_size, "has {:,} bytes, too few for an array's header", sizes)
        prefixes = self.parse(spans.gather(self.prefix_size))
        ranks = prefixes.ranks
        self._check_codes(prefixes.codes, sizes)
        _refuse(ranks > LARGEST_RANK, f"claims {{:,}} dimensions, above the limit of {LARGEST_RANK}", ranks)
        dimension_sizes = np.array([np.dtype(name).itemsize for name in self.dimension_types])
        lengths = self.prefix_size + ranks * dimension_sizes[prefixes.dimension_types]
        _refuse(sizes < lengths, "has {:,} bytes, but its header alone needs {:,}", sizes, lengths)

        dimensions = self._dimensions(spans, prefixes)
        with np.errstate(over="ignore"):
            volumes = np.maximum(dimensions, 1).prod(axis=0)
        _refuse(volumes > _MOST_ELEMENTS, "claims a shape of {:.3g} elements, more than a shard can hold", volumes)
        elements = (volumes * dimensions.all(axis=0)).astype(np.int64)
        needed = lengths + elements * ITEM_SIZES[self.dtype]
        _refuse(sizes != needed, "has {:,} bytes, but the shape in its header needs {:,}", sizes, needed)

        shapes = dimensions.T.astype(np.int64, order="C")
        first_header = spans[:1].gather(int(lengths[0])).tobytes()
        self._example = _Example(first_header, int(sizes[0]), shapes[0, : ranks[0]].copy())
        return Cells(spans.narrow(lengths, sizes - lengths), shapes)

    def _dimensions(self, spans: Spans, prefixes: Prefixes) -> npt.NDArray[np.float64]:
        """The shapes, as `[axis, row]`, with -1 beyond a row's rank.

        Floats cannot overflow into a plausible size, and are exact for every size that fits in a shard.
        """
        dimensions = np.full((int(prefixes.ranks.max()), len(spans)), -1.0)
        type_count = len(self.dimension_types)
        for kind, members in groups(prefixes.ranks * type_count + prefixes.dimension_types):
            rank, type_number = divmod(kind, type_count)
            if rank:
                dtype = np.dtype(self.dimension_types[type_number])
                length = rank * dtype.itemsize
                stored = spans[members].narrow(self.prefix_size, length).gather(length)
                dimensions[:rank, members] = stored.view(dtype).T
        return dimensions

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
    flat = lines.reshape(-1)
    width = lines.shape[1]
    return bool((flat[width:] == flat[:-width]).all())


def _refuse(wrong: npt.NDArray[np.bool_], problem: str, *values: npt.NDArray[Any]) -> None:
    """Raise for the first wrong row, with its `values` filled into `problem`."""
    if wrong.any():
        first = int(wrong.argmax())
        raise BadRow(first, problem.format(*(column[first].item() for column in values)))
