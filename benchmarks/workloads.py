"""What is read. A row's content follows from its number, which is also its label, so any batch can be checked."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, TypeVar

import numpy as np

_FINITE_FLOAT16 = 0x7C00  # the bit patterns below it
_WORDS = ["a", "photo", "of", "the", "small", "red", "café", "on", "snowy", "mountain", "at", "night", "watercolour"]

AnyWorkload = TypeVar("AnyWorkload", bound="Workload")


class WrongRows(Exception):
    pass


@dataclass(frozen=True)
class Workload:
    name: str
    shapes: Mapping[str, tuple[int, ...]]
    rows: int
    batch_size: int
    # How many part batches an epoch may leave out. Some peers drop one in each of their two workers.
    tails: int = field(default=2, kw_only=True)

    @property
    def row_bytes(self) -> int:
        return 8 + sum(2 * math.prod(shape) for shape in self.shapes.values())

    def shrunk(self: AnyWorkload, factor: int) -> AnyWorkload:
        return replace(self, rows=self.rows // factor)

    def content(self, rows: np.ndarray, captions: bool = False) -> dict[str, Any]:
        """Row `r` of a field is the run of a fixed random sequence that starts at `r`."""
        batch: dict[str, Any] = {"label": rows}
        for salt, (name, shape) in enumerate(self.shapes.items()):
            size = math.prod(shape)
            runs = np.lib.stride_tricks.sliding_window_view(random_sequence(self.rows + size, salt), size)
            batch[name] = runs[rows].view(np.float16).reshape(len(rows), *shape)
        if captions:
            batch["caption"] = [_caption(row) for row in rows.tolist()]
        return batch

    def identify(self, batch: Mapping[str, Any]) -> np.ndarray:
        return np.array(np.asarray(batch["label"]))

    def check(self, batch: Mapping[str, Any]) -> None:
        rows = self.identify(batch)
        if len(rows) != self.batch_size:
            raise WrongRows(f"A batch has {len(rows)} rows, not {self.batch_size}.")
        for name, expected in self.content(rows, "caption" in batch).items():
            found = batch[name]
            if name != "caption":
                found, expected = (np.asarray(each).tobytes() for each in (found, expected))
            if found != expected:
                raise WrongRows(f"{name!r} is wrong in the batch with the labels {rows[:4]}...")


@dataclass(frozen=True)
class Unlabelled(Workload):
    """Rows of a single field, whose first four bytes hold the row's number."""

    dtype: str

    def content(self, rows: np.ndarray, captions: bool = False) -> dict[str, Any]:
        (name,) = self.shapes
        values = super().content(rows)[name].view(self.dtype)
        values.reshape(len(rows), -1)[:, :2] = rows.astype("<u4").view(self.dtype).reshape(-1, 2)
        return {name: values}

    def identify(self, batch: Mapping[str, Any]) -> np.ndarray:
        (values,) = batch.values()
        return np.asarray(values).reshape(values.shape[0], -1)[:, :2].copy().view("<u4")[:, 0]


DIT = Workload("dit", {"latent": (4, 32, 32)}, 120_000, 256)
SD = Workload("sd", {"latent": (4, 32, 32), "text": (77, 768)}, 8_000, 64)
EMB = Workload("emb", {"embedding": (768,)}, 400_000, 1024)
TOKENS = Unlabelled("tokens", {"tokens": (1025,)}, 100_000, 12, "uint16")
FILES = Unlabelled("files", {"latent": (4, 32, 32)}, 20_000, 256, "float16")


@cache
def random_sequence(length: int, salt: int) -> np.ndarray:
    """Written out, since the peers run under another NumPy."""
    mixed = (np.arange(length, dtype=np.uint64) + np.uint64(salt << 32)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9)
    return ((mixed >> np.uint64(32)) % np.uint64(_FINITE_FLOAT16)).astype(np.uint16)


def _caption(row: int) -> str:
    """About 70 characters. Most captions have one that is not ASCII."""
    return " ".join([*(_WORDS[(row + 5 * place) % len(_WORDS)] for place in range(6 + row % 13)), str(row)])
