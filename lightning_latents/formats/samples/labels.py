"""The `dataset.json` that StyleGAN and EDM write beside their rows: `{"labels": [[file name, label], ...]}`."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from lightning_latents.errors import LatentsError, examples
from lightning_latents.formats.arrays.blobs import Blob, check_fits_memory, not_valid
from lightning_latents.formats.names import split_name
from lightning_latents.formats.samples.naming import as_key


def read_labels(blob: Blob, root: str, keys: Sequence[str]) -> npt.NDArray[Any] | None:
    """The label of each key, as int64 or float32. `root` is the file's folder. None if the file has another purpose."""
    check_fits_memory(blob.label, blob.size)
    try:
        content = json.loads(blob.read(0, blob.size))
        pairs = content.get("labels") if isinstance(content, dict) else None
        if not isinstance(pairs, list) or not pairs or not isinstance(pairs[0], list):
            return None
        by_key = {root + _key_of(name): label for name, label in pairs}
        if len(by_key) != len(pairs):
            raise ValueError("it names a file twice")
        missing = [key for key in keys if key not in by_key]
        if missing:
            raise LatentsError(
                f"{blob.label} has no label for {len(missing):,} of the {len(keys):,} rows, such as "
                f"{examples(missing)}. Add them, or remove those files."
            )
        ordered = [by_key[key] for key in keys]
        if len({len(label) if isinstance(label, list) else None for label in ordered}) > 1:
            raise LatentsError(
                f"{blob.label} gives labels of different lengths. "
                "Write it again with one length, or remove it and give the labels as a table in join=."
            )
        labels = np.array(ordered)
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise not_valid(blob, "dataset.json", error) from error
    if labels.dtype.kind not in "if":
        raise LatentsError(
            f"{blob.label} gives labels that are not all numbers. "
            "Write it again with the number of each class, or remove it and give the labels as a table in join=."
        )
    return labels.astype("<i8" if labels.dtype.kind == "i" else "<f4")


def _key_of(name: str) -> str:
    return as_key(split_name(name.replace("\\", "/"))[0])
