"""Workloads that are uneven, bucketed, converted or mixed. A row's content follows from its number."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.workloads import Workload, WrongRows, random_sequence

PACK_LENGTH = 4096


@dataclass(frozen=True)
class Uneven(Workload):
    """One field whose rows differ in shape. `shapes` is that of an even workload with as many bytes, for the limit."""

    def row(self, row: int) -> np.ndarray:
        raise NotImplementedError

    @property
    def field(self) -> str:
        return next(iter(self.shapes))

    @property
    def even(self) -> Workload:
        return Workload(f"{self.name}-even", self.shapes, self.rows, self.batch_size)

    def check(self, batch: Mapping[str, Any]) -> None:
        """Rows may come in a list, stacked, or padded with zeros and with a mask."""
        masks = batch.get(f"{self.field}_mask")
        for place, row in enumerate(self.identify(batch).tolist()):
            found = np.asarray(batch[self.field][place])
            expected = self.row(row)
            length = len(expected)
            has_right_mask = masks is None or np.array_equal(masks[place], np.arange(len(found)) < length)
            if not np.array_equal(found[:length], expected) or found[length:].any() or not has_right_mask:
                raise WrongRows(f"Row {row} is wrong.")

    def _run(self, row: int, size: int) -> np.ndarray:
        return random_sequence(self.rows + 2**17, 0)[row : row + size]


class Texts(Uneven):
    def row(self, row: int) -> np.ndarray:
        length = 5 + row * 7919 % 116
        return self._run(row, length * 768).view(np.float16).reshape(length, 768)


class Tokens(Uneven):
    def row(self, row: int) -> np.ndarray:
        """The first token tells the row, for loaders that drop the label."""
        tokens = self._run(row, 20 + row * 7919 % 981).astype(np.int32)
        tokens[0] = row + 1
        return tokens


class Packs(Tokens):
    def identify(self, batch: Mapping[str, Any]) -> np.ndarray:
        if "label" in batch:
            return super().identify(batch)
        firsts = batch[self.field][batch["position_ids"] == 0]
        return firsts[firsts > 0] - 1

    def check(self, batch: Mapping[str, Any]) -> None:
        is_real = np.asarray(batch["segment_ids"] if "segment_ids" in batch else batch["attention_mask"]) > 0
        rows = list(map(self.row, self.identify(batch).tolist()))
        positions = [np.arange(len(row)) for row in rows]
        for name, expected in ((self.field, rows), ("position_ids", positions)):
            if not np.array_equal(np.asarray(batch[name])[is_real], np.concatenate(expected)):
                raise WrongRows(f"{name!r} is wrong in a batch of packs.")


class Shapes(Uneven):
    def row(self, row: int) -> np.ndarray:
        """Ten aspect ratios of nearly one area."""
        height = 24 + 2 * (row % 10)
        width = round(1024 / height)
        return self._run(row, 4 * height * width).view(np.float16).reshape(4, height, width)


class Widened(Workload):
    """Batches hold the float16 fields as float32."""

    def check(self, batch: Mapping[str, Any]) -> None:
        fields = {name: np.asarray(batch[name]) for name in self.shapes}
        if any(values.dtype != np.float32 for values in fields.values()):
            raise WrongRows("A field was not converted.")
        super().check({**batch, **{name: values.astype(np.float16) for name, values in fields.items()}})


TEXTS = Texts("texts", {"text": (62, 768)}, 8_000, 64)
UNEVEN_TOKENS = Tokens("uneven-tokens", {"input_ids": (1020,)}, 200_000, 64)
PACKS = Packs("uneven-tokens", UNEVEN_TOKENS.shapes, 200_000, 64, tails=64)
BUCKETS = Shapes("buckets", {"latent": (4, 32, 32)}, 120_000, 64, tails=10)
WIDENED = Widened("dit", {"latent": (4, 32, 32)}, 120_000, 256)
FIELDS = Workload("fields", {f"field{number:02}": (32,) for number in range(50)}, 200_000, 256)
MIXED = Workload("mixed", {"latent": (4, 32, 32)}, 120_000, 64)
