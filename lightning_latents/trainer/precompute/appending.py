"""Before rows are appended, look for signs that the input does not begin with the rows that are stored."""

from contextlib import suppress

import numpy as np

from lightning_latents.config import Source
from lightning_latents.dataset.batch.tensors import as_tensor, torch_dtype
from lightning_latents.errors import examples, warn
from lightning_latents.formats.detect import open_table
from lightning_latents.trainer.precompute.work import Work
from lightning_latents.writing.columns import FieldRows

# Rounding, another batch and a VAE's sampling change a latent by less than this share of its size.
_TOLERANCE = 0.05


def check_last_row(work: Work, stored: Source) -> None:
    """Encode the last stored row again. A row that was put in or taken out anywhere before it has moved that one."""
    table = open_table(stored)
    skipped = table.skipped_inputs
    last = table.rows - 1 + int(np.count_nonzero(skipped - np.arange(len(skipped)) < table.rows))
    columns = None
    with suppress(Exception):  # the old inputs may be gone, and each library has its own error for that
        (columns,) = work.encode_alone([last])
    if columns is None or isinstance(columns, str):
        return
    located = table.locate(np.array([table.rows - 1]), list(columns))
    differing = [name for name, column in columns.items() if _differs(column, located[name].spans.to_bytes()[0])]
    table.files.release()
    if 2 * len(differing) >= len(columns):
        warn(
            f"Row {last} of the input now gives another {examples(differing)} than {table.label} holds for it. If the "
            "encoding is random, all is well. If not, stop this run before it finishes: with append=True the input "
            f"must begin with the {work.start:,} old rows, in their old order, and go on with the new ones."
        )


def _differs(column: FieldRows, stored: bytes) -> bool:
    dtype = column.spec.tensor_dtype
    if len(column.data) != len(stored):
        return True
    if "float" not in dtype:  # a list of arrays has the same shapes, and that is taken for enough
        return column.spec.kind != "arrays" and column.data.tobytes() != stored
    shape = (len(stored) // column.spec.item_size,)
    new = as_tensor(column.data.copy(), torch_dtype(dtype), shape).double()
    old = as_tensor(np.frombuffer(stored, np.uint8).copy(), torch_dtype(dtype), shape).double()
    return bool((new - old).norm() > _TOLERANCE * old.norm())
