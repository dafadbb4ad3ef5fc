"""Run the user's CPU code on a batch that has been copied. With workers this happens in the worker."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from lightning_latents.dataset.batch.form import Batch
from lightning_latents.dataset.batch.padding import is_elastic
from lightning_latents.dataset.batch.segments import with_segments
from lightning_latents.dataset.fields.schema import METADATA_FIELDS
from lightning_latents.dataset.own import collate_items
from lightning_latents.errors import LatentsError, SkipRow
from lightning_latents.loading.locating import Located, Locator
from lightning_latents.loading.options import Options
from lightning_latents.loading.user_code.callables import BatchFunctions, seed_cpu_generators
from lightning_latents.loading.user_code.collate import collate
from lightning_latents.loading.user_code.items import WholeBatch
from lightning_latents.loading.user_code.packs import PackedRows
from lightning_latents.loading.user_code.rows import Row, RowTransform, Skip
from lightning_latents.order.hashing import hash_int
from lightning_latents.transforms import RandomCrop

Metadata = dict[str, torch.Tensor]  # the `METADATA_FIELDS` of a batch


@dataclass(slots=True)
class Finished:
    """A batch that is ready for the device. This is what a worker sends to its parent."""

    batch: Any
    key: int  # for `reseed`
    seeds: torch.Tensor | None  # for `device_transforms`
    skipped: Sequence[Skip]
    valid: torch.Tensor | None = None  # with `pad_eval`, in case the user's code has dropped it from the batch
    loss_weight: float | None = None


class Finisher:
    """Fetches a dataset's items, runs `transform`, `collate_fn` and `batch_transforms`, and adds the metadata."""

    def __init__(self, locator: Locator, options: Options) -> None:
        self._lanes = locator.lanes
        self._options = options
        self._row_transform = RowTransform(locator, options)
        self._batch_transforms = BatchFunctions(options.batch_transforms, locator.training, locator.lanes.outputs)
        self._wants_seeds = bool(options.batch_transforms or options.device_transforms)
        self._collate_fn = options.collate_fn or (collate_items if self._lanes.datasets else None)
        self._has_transform = options.row_transform(locator.training) is not None
        self.works_on_rows = self._has_transform or self._collate_fn is not None
        self.runs_user_code = self.works_on_rows or bool(options.batch_transforms)

        outputs = self._lanes.outputs
        self._pads = {name: out.pad for name, out in outputs.items() if out.pad and is_elastic(out.pad)}
        self._added_fields = options.added_fields(locator.training)
        adds_fields = bool(self._added_fields) or self._wants_seeds
        self._has_documents = any(output.marks_documents for output in outputs.values())
        self._has_work = self.works_on_rows or adds_fields or self._has_documents or bool(options.loss_weight)
        self._pads_batches = options.pads(locator.training)
        if self._pads_batches and options.as_tuple is not None and "_valid" not in options.as_tuple:
            raise LatentsError("pad_eval marks the rows that fill a batch in `_valid`. Add '_valid' to as_tuple.")
        if options.loss_weight and options.as_tuple is not None and "_loss_weight" not in options.as_tuple:
            raise LatentsError("loss_weight gives its number in `_loss_weight`. Add '_loss_weight' to as_tuple.")
        _refuse_late_crops(options)
        taken = sorted(set(METADATA_FIELDS) & set(outputs))
        if adds_fields and taken:
            raise LatentsError(f"The loader adds {taken}, which the data also has. Rename it with fields=.")

    def __call__(self, located: Located, index: int, batch: Batch) -> Finished:
        key = located.keys[index]
        if not self._has_work:
            return Finished(batch, key, None, ())

        if self.works_on_rows:
            rows, skipped = self._row_transform(located, index, batch)
            metadata = _metadata_of_rows(rows)
        else:
            rows, skipped = [], []
            metadata = _metadata_as_planned(located, index)
        seeds = metadata["_seed"] if self._wants_seeds else None
        if self._options.reseed:
            seed_cpu_generators(hash_int(key))

        try:
            loss_weight = self._loss_weight(located, index, rows)
            if rows and self._options.pack:
                batch = self._collate_packs(located, index, rows, metadata)
            elif rows:
                batch = self._collate([row.value for row in rows], metadata)
            elif self._added_fields:
                batch = batch | {name: metadata[name] for name in self._added_fields}
            if self._has_documents and isinstance(batch, dict):
                batch = with_segments(batch)
            batch = self._batch_transforms(batch, seeds)
            valid = metadata["_valid"] if self._pads_batches else None
            return Finished(batch, key, seeds, skipped, valid, loss_weight)
        except LatentsError:
            raise
        except Exception as error:
            hint = " Only a per-row transform may raise SkipRow." if isinstance(error, SkipRow) else ""
            raise LatentsError(
                f"Collating or transforming the batch that starts with {self._describe(metadata, 0)} failed: "
                f"{type(error).__name__}: {error}{hint}"
            ) from error

    def _loss_weight(self, located: Located, index: int, rows: list[Row]) -> float | None:
        """It counts the rows as they have turned out. That keeps the gradient the same on any layout."""
        counter = self._lanes.loss_counts
        if counter is None or located.counts is None or located.unit_weights is None:
            return None
        if not rows:
            return int(located.counts[located.places(index)].sum()) * located.unit_weights[index]

        count = 0
        for row in rows:
            if row.valid:
                found = counter.of_result(row.value) if self._has_transform else None
                count += self._count_as_read(located, row) if found is None else found
        return count * located.unit_weights[index]

    def _count_as_read(self, located: Located, row: Row) -> int:
        assert located.counts is not None
        if row.index == located.draws.indices[row.place]:
            return int(located.counts[row.place])
        counts = located.plan.recipe.lanes[located.draws.lanes[row.place]].counts  # for a substitute
        return 1 if counts is None else int(counts.take(np.array([row.index]))[0])

    def _collate_packs(self, located: Located, index: int, rows: list[Row], metadata: Metadata) -> Any:
        pack = self._options.pack
        assert pack is not None
        assert located.draws.packs is not None
        count = int(located.draws.packs[located.places(index)][-1]) + 1
        packs = located.draws.packs[[row.place for row in rows]]
        packed = PackedRows(pack, [row.value for row in rows], packs, count, partial(self._describe, metadata))
        if self._collate_fn:
            return self._collate_fn(packed.by_pack())
        return packed.batch(partial(self._collate, metadata=metadata))

    def _collate(self, values: list[Any], metadata: Metadata) -> Any:
        if self._collate_fn:
            return self._collate_fn(values[0].value if isinstance(values[0], WholeBatch) else values)
        return collate(values, self._row_transform.list_paths, self._pads, partial(self._describe, metadata))

    def _describe(self, metadata: Metadata, place: int) -> str:
        return self._lanes.describe(int(metadata["_source"][place]), int(metadata["_row"][place]))


def _refuse_late_crops(options: Options) -> None:
    for function in (*options.batch_transforms, *options.device_transforms):
        if isinstance(function, RandomCrop) and options.loss_weight in function.fields:
            raise LatentsError(
                f"loss_weight counts {options.loss_weight!r} before RandomCrop shortens it, so the weight would be "
                "wrong. Crop it with Field(crop=), or use loss_weight='rows'."
            )


def _metadata_of_rows(rows: list[Row]) -> Metadata:
    return {name: torch.tensor([row.metadata[name] for row in rows]) for name in METADATA_FIELDS}


def _metadata_as_planned(located: Located, index: int) -> Metadata:
    places = located.places(index)
    columns = zip(METADATA_FIELDS, (located.sources, located.rows, located.seeds, located.draws.valid), strict=True)
    return {name: torch.from_numpy(column[places].copy()) for name, column in columns}
