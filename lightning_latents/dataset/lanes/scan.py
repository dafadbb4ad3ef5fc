"""Read one field of all of a source's selected rows, for its shapes or its single values."""

from collections.abc import Iterator

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.config import Choice, Field
from lightning_latents.dataset.batch.tensors import as_tensor, torch_dtype
from lightning_latents.dataset.fields.declared import known_shape, stored_names
from lightning_latents.dataset.fields.factory import field_reader
from lightning_latents.dataset.fields.field import Values
from lightning_latents.dataset.fields.reader import SourceReader
from lightning_latents.dataset.select.downloads import announce_scan, stored_bytes
from lightning_latents.dataset.select.pieces import Pieces
from lightning_latents.dataset.select.scan import SCAN_BYTES, Array
from lightning_latents.dataset.select.skipped import read_past_damage
from lightning_latents.dataset.views import identity, is_fetched
from lightning_latents.dtypes import ITEM_SIZES
from lightning_latents.errors import LatentsError, suggest
from lightning_latents.formats.base import Cells

_LONGEST_LIST_OF_SIZES = 6  # SDXL's: the original size, the corner of the crop and the target size


class FieldScan:
    """An output field or a stored one, as the argument `setting` names it."""

    def __init__(self, reader: SourceReader, name: str, setting: str) -> None:
        self.source = reader.source
        self.name = name
        self.named_by = f"{setting}={name!r}"  # how errors start
        if self.source.dataset is not None and name not in self.source.table.fields:
            raise LatentsError(
                f"{setting} needs {name!r} of every row before any is fetched, but source {self.source.name!r} is a "
                "dataset of your own. Store its rows with LatentWriter, or make a source of each kind of row and use "
                'bucket_by="_source".'
            )
        if name not in reader.types and name not in self.source.table.fields:
            known = dict.fromkeys([*reader.types, *self.source.table.fields])
            raise LatentsError(
                f"{setting} names {name!r}, which source {self.source.name!r} lacks. {suggest(name, known)}"
            )
        self.field = self.source.fields.get(name, Field(name))
        self._stored_names = stored_names({name: self.field})
        self._setting = setting
        self._reader = reader
        self._own_reader = None if name in reader.types else field_reader(self.source, name, Field(), reader.sample)
        self.type = reader.types[name] if self._own_reader is None else self._own_reader.type

    @property
    def key(self) -> str:
        """All that the values depend on, for the cache."""
        return f"{self.source.fingerprint} {self.field!a} {identity(self.source.table, self._stored_names)}"

    @property
    def has_one_shape(self) -> bool:
        """Whether the format or the declaration gives all rows the same shape, so that none need be read."""
        if isinstance(self.field, Choice) or self.type.dtype is None:
            return False
        shape = known_shape(self.source.table, self.field)
        return shape is not None and len(shape) > 0 and -1 not in shape

    @property
    def is_array(self) -> bool:
        """Whether the rows have an axis, to judge by the first."""
        return is_shaped(self.first_row())

    def first_row(self) -> Values:
        return self.variants(self._reader.sample[:1])[0]

    def variants(self, rows: Ints) -> list[Values]:
        """These rows, once for each option of a `Choice`."""
        if self._own_reader is not None:
            return [self._own_reader.read(rows)]
        return self._reader.variants(self.name, rows)

    def pieces(self) -> Iterator[tuple[Ints, list[Values]]]:
        """All selected rows in stored order, a few at a time, each time with their `variants`."""
        source = self.source
        is_avoidable = self._setting not in ("pack", "loss_weight") or not self.is_array
        names = self._stored_names
        announce_scan(self.named_by, source.config, source.table, names, source.selection, is_avoidable=is_avoidable)

        # Shards that may not all fit the cache pass through it a few at a time.
        passing = source.table.file_sets() if not is_avoidable and is_fetched(source.table) else []
        stored_row_bytes = stored_bytes(passing) / source.table.rows
        limit = source.config.cache_limit if passing else None
        piece_bytes = SCAN_BYTES if limit is None else min(SCAN_BYTES, int(limit) // 4)
        pieces = Pieces(source.selection, piece_bytes, first_rows=32)
        for rows in pieces:
            variants = read_past_damage(self.variants, rows, source.skipped, source.selection)
            size = sum(int(values.spans.sizes.sum()) for values in variants if isinstance(values, Cells))
            pieces.saw(max(size, int((rows[-1] + 1 - rows[0]) * stored_row_bytes), 1))
            yield rows, variants
            for files in passing:
                files.release()

    @property
    def holds_sizes(self) -> bool:
        """Whether a field that has one shape looks like a few sizes for each row, such as `[height, width]`."""
        first = self.first_row()
        if not isinstance(first, Cells) or not is_shaped(first):
            return False
        numbers = self.numbers(first)
        if not 0 < numbers.size <= _LONGEST_LIST_OF_SIZES:
            return False
        return bool(numbers.max() > 1 and numbers.min() >= 0 and (numbers % 1 == 0).all())

    def drawn_bucket(self) -> LatentsError:
        return LatentsError(
            f"{self.named_by} is a Choice of source {self.source.name!r} whose variants are single values or differ in "
            "shape, so a row's bucket would depend on the draw. Name a field that is not drawn."
        )

    def numbers(self, cells: Cells) -> Array:
        """A line of values for each row. All rows are as long as the first."""
        dtype = str(self.type.dtype)
        size = int(cells.spans.sizes[0])
        shape = (len(cells.spans), size // ITEM_SIZES[dtype])
        stored = as_tensor(cells.spans.gather(size), torch_dtype(dtype), shape)
        cast = stored.to(torch_dtype(str(self.type.cast)))
        return np.asarray(cast.double() if cast.is_floating_point() else cast)


def is_shaped(values: Values) -> bool:
    """Whether the values are arrays with at least one axis."""
    return isinstance(values, Cells) and values.shapes is not None and values.shapes.shape[1] > 0
