"""Tell each token of a block its place in its document. A batch's other three fields follow from that."""

from collections.abc import Sequence

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.config import Field, Source
from lightning_latents.dataset.batch.segments import SEGMENT_FIELDS
from lightning_latents.dataset.fields.declared import Fields, all_options
from lightning_latents.dataset.views import View
from lightning_latents.errors import LatentsError
from lightning_latents.formats.base import Cells, StoredField, Table
from lightning_latents.formats.tokens.borders import positions_within
from lightning_latents.formats.tokens.cut import check_end_token
from lightning_latents.storage.memory.spans import Spans

_POSITIONS = "_position_ids"


class WithPositions(View):
    """A table of blocks, whose first field holds the tokens, and one more field: their positions.

    These count from 0 in each block, and again after each `end_token`. Without one, `inner` knows the borders.
    """

    def __init__(self, inner: Table, end_token: int | None) -> None:
        super().__init__(inner)
        self._end_token = end_token
        self._tokens, field = next(iter(inner.fields.items()))
        self._dtype = str(field.dtype)
        self.fields = {**inner.fields, _POSITIONS: StoredField("array", "int64", field.shape, by_default=False)}
        if end_token is not None:
            check_end_token(end_token, self._dtype, self.label)

    def locate(self, rows: Ints, names: Sequence[str]) -> dict[str, Cells]:
        located = self.inner.locate(rows, [name for name in names if name != _POSITIONS])
        if _POSITIONS in names:
            positions = positions_within(self._segment_lengths(rows, located))
            located[_POSITIONS] = Cells(Spans.of_rows(positions.reshape(len(rows), -1)))
        return located

    @property
    def locate_is_slow(self) -> bool:
        return True

    def origin(self, name: str) -> tuple[Table, str]:
        return super().origin(self._tokens if name == _POSITIONS else name)

    def identity(self, names: Sequence[str]) -> str:
        stored = [self._tokens if name == _POSITIONS else name for name in names]
        return f"{super().identity(stored)} {names!a} {self._end_token}"

    def _segment_lengths(self, rows: Ints, located: dict[str, Cells]) -> Ints:
        if self._end_token is None:
            return self.inner.segment_lengths(rows)
        spans = (located.get(self._tokens) or self.inner.locate(rows, [self._tokens])[self._tokens]).spans
        is_last = spans.gather(int(spans.sizes[0])).view(self._dtype) == self._end_token
        is_last[:, -1] = True
        return np.diff(np.flatnonzero(is_last), prepend=-1)


def has_segments(source: Source) -> bool:
    """Whether the source's batches have the `SEGMENT_FIELDS`."""
    return source.documents is not None and source.block_size is not None


def with_positions(fields: Fields, name: str) -> Fields:
    """The output fields of a source that has `WithPositions` among its tables."""
    taken = [field for field in SEGMENT_FIELDS if field in fields]
    if taken:
        raise LatentsError(f"documents adds {taken}, which source {name!r} also has. Rename it with fields=.")
    if any(field.crop for field in all_options(fields)):
        raise LatentsError(f"documents marks whole blocks, but source {name!r} has a crop. Lower block_size instead.")
    return fields | {"position_ids": Field(_POSITIONS)}
