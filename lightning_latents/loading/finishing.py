"""Run the user's CPU code on a batch that has been read. With workers this happens in the worker."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lightning_latents.dataset.fields.schema import METADATA_FIELDS
from lightning_latents.errors import LatentsError, SkipRow
from lightning_latents.loading.callables import BatchFunctions, seed_cpu_generators
from lightning_latents.loading.collate import collate
from lightning_latents.loading.options import Options
from lightning_latents.loading.reading import BatchReader, RawBatch
from lightning_latents.loading.row_transform import RowTransform
from lightning_latents.order.hashing import hash_int
from lightning_latents.order.plan import Plan


@dataclass(slots=True)
class Finished:
    batch: Any
    key: int
    seeds: torch.Tensor | None  # for device transforms
    skipped: Sequence[str]


class Finisher:
    def __init__(self, reader: BatchReader, options: Options) -> None:
        self._lanes, self._collate_fn = reader.lanes, options.collate_fn
        self._metadata, self._reseed = options.metadata, options.reseed
        self._wants_seeds = bool(options.batch_transforms or options.device_transforms)
        self._batch_transforms = BatchFunctions(options.batch_transforms, reader.training, self._lanes.outputs)
        transform = options.transform if reader.training else options.eval_transform
        self._rows = RowTransform(reader, transform, options.metadata, options.reseed)
        self.works_on_rows = transform is not None or options.collate_fn is not None
        self.runs_user_code = self.works_on_rows or bool(options.batch_transforms)
        self._pads = {
            name: out.pad for name, out in self._lanes.outputs.items() if out.pad and out.pad.length == "longest"
        }
        if (self._metadata or self._wants_seeds) and (taken := set(METADATA_FIELDS) & set(self._lanes.outputs)):
            raise LatentsError(f"The loader adds {sorted(taken)}, which the data also has. Rename it with fields=.")

    def __call__(self, plan: Plan, raw: RawBatch) -> Finished:
        if not (self.works_on_rows or self._metadata or self._wants_seeds):
            return Finished(raw.values, raw.key, None, ())
        rows, skipped = self._rows(plan, raw) if self.works_on_rows else ([], [])
        if rows:
            identities = {name: torch.tensor([row.metadata[name] for row in rows]) for name in METADATA_FIELDS}
        else:
            located = raw.located
            columns = (located.sources, located.rows, located.seeds, located.draws.valid)
            identities = {
                name: torch.from_numpy(column[raw.places].copy())
                for name, column in zip(METADATA_FIELDS, columns, strict=True)
            }

        def describe(place: int) -> str:
            return self._lanes.describe(int(identities["_source"][place]), int(identities["_row"][place]))

        if self._reseed:
            seed_cpu_generators(hash_int(raw.key))
        seeds = identities["_seed"] if self._wants_seeds else None
        try:
            if self._collate_fn:
                batch = self._collate_fn([row.value for row in rows])
            elif rows:
                batch = collate([row.value for row in rows], self._rows.lists, self._pads, describe)
            else:
                batch = raw.values | identities if self._metadata else raw.values
            batch = self._batch_transforms(batch, seeds)
        except LatentsError:
            raise
        except Exception as error:
            hint = " Only a per-row transform may raise SkipRow." if isinstance(error, SkipRow) else ""
            raise LatentsError(
                f"Collating or transforming the batch that starts with {describe(0)} failed: "
                f"{type(error).__name__}: {error}{hint}"
            ) from error
        return Finished(batch, raw.key, seeds, skipped)
