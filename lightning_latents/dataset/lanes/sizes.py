"""About how large a batch will be, which decides how it is read ahead."""

import math
from collections.abc import Collection

from lightning_latents.dataset.batch.segments import SEGMENT_FIELDS
from lightning_latents.dataset.fields.field import ValueType
from lightning_latents.dtypes import ITEM_SIZES

_ID_BYTES = 16  # a token's segment and position


def item_bytes(output: ValueType) -> int:
    """How much a field adds to a row of a batch, or to a pack, where the ids of its tokens may outweigh it."""
    if output.dtype is None:
        return output.row_bytes
    elements = max(output.row_bytes // ITEM_SIZES[output.dtype], _elements_when_filled(output))
    ids = _ID_BYTES * output.pack.length if output.pack else 0
    return elements * ITEM_SIZES[output.cast or output.dtype] + ids


def field_count(outputs: Collection[ValueType]) -> int:
    """How many fields a batch has, without the masks and the metadata."""
    is_packed = any(output.pack for output in outputs)
    return len(outputs) + (len(SEGMENT_FIELDS) if is_packed else 0)


def _elements_when_filled(output: ValueType) -> int:
    """0 unless the field is packed or padded to a fixed length."""
    filling = output.pack or output.pad
    if filling is None or isinstance(filling.length, str) or not output.shape:
        return 0
    shape = [size or 1 for size in output.shape]
    shape[filling.axis] = filling.length
    return math.prod(shape)
