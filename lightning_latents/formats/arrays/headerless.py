"""Files of rows with no header, as `ndarray.tofile` and `np.memmap` write them. The user declares what they hold."""

import math

from lightning_latents.config import Field
from lightning_latents.dtypes import ITEM_SIZES
from lightning_latents.errors import LatentsError, examples
from lightning_latents.formats.arrays.blobs import refuse_lfs_pointer
from lightning_latents.formats.arrays.parsers import magics
from lightning_latents.formats.arrays.stacking.series import arrange
from lightning_latents.formats.arrays.stacking.stacked import StackedTable
from lightning_latents.formats.arrays.stored import StoredArray
from lightning_latents.formats.base import Table
from lightning_latents.formats.chosen import ChosenFiles
from lightning_latents.storage.files.base import File

_EXAMPLE = 'fields={"x": Field(dtype="float32", shape=(768,))}'


def open_headerless(files: ChosenFiles) -> Table:
    """The files' names tell fields from shards, as those of `.npy` files do. A lone series takes any name."""
    location = files.location
    declared = dict(files.declared())
    if not declared:
        raise LatentsError(f"{location.label} does not record the dtype or shape of a row. Declare both: {_EXAMPLE}.")
    shards = arrange(location, files.as_shards())
    if len(shards[0]) == len(declared) == 1:
        shards = [dict(zip(declared, shard.values(), strict=True)) for shard in shards]
    unknown = [name for name in declared if name not in shards[0]]
    if unknown:
        raise LatentsError(
            f"The files of {location.label} hold {examples(shards[0])} by their names, and not {unknown[0]!r}. "
            "Use those names in fields=, or choose the files of one field with a glob."
        )
    location.folder.read_heads([shard[name] for shard in shards for name in declared])
    arrays = [
        {name: _rows_of(location.folder.file(shard[name]), field) for name, field in declared.items()}
        for shard in shards
    ]
    return StackedTable("raw", location.label, arrays, declared)


def _rows_of(file: File, field: Field) -> StoredArray:
    shape = field.shape
    if field.dtype is None or not isinstance(shape, tuple) or min(shape, default=1) < 1:
        raise LatentsError(
            f"{file.label} does not record the dtype or shape of a row, and {field.dtype} and {shape} are declared. "
            f"Declare both in full, with () for a single number: {_EXAMPLE}."
        )
    refuse_lfs_pointer(file)
    format = magics.format_by_content(file)
    if format is not None:
        way_out = "Decompress it" if format in magics.COMPRESSIONS else f'Set format="{format}"'
        raise LatentsError(f"{file.label} starts as {format} files do, and that would be read as values. {way_out}.")
    row_bytes = math.prod(shape) * ITEM_SIZES[field.dtype]
    rows, left_over = divmod(file.size, row_bytes)
    if left_over:
        raise LatentsError(
            f"{file.label} has {file.size:,} bytes, so it ends within row {rows:,}: shape {shape} of {field.dtype} "
            f"takes {row_bytes:,}. Correct dtype= and shape=, or restore the file."
        )
    return StoredArray(file, 0, field.dtype, (rows, *shape))
