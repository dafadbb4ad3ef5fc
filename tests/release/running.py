"""Run a config through the public API, and describe its batches as plain data.

A config is a mapping of `LatentDataModule`'s arguments, with `global_batch_size`. Its paths start with `$DATA` or
`$FIXTURES`. This module runs on the release and on the working tree alike, so it uses nothing that is private or newer.
"""

import hashlib
import json
import os
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from unittest import mock

import torch

import lightning_latents
from lightning_latents import LatentDataset, LatentLoader, SkipRow, transforms

FIXTURES = Path(__file__).parents[1] / "fixtures"
EPOCHS = 2


def draw_or_skip(row, rng):
    draw = rng.random()
    if draw < 0.1:
        raise SkipRow("drawn to be skipped")
    return row | {"draw": torch.tensor(draw)}


def keyed_draws(batch):
    return batch | {"draw": transforms.keyed_randint(batch["_seed"], stream="draw", high=1000)}


@dataclass(frozen=True)
class Run:
    """A config, and the folders that its paths stand for."""

    config: dict
    data: Path
    fixtures: Path = FIXTURES

    def batches(self, state=None, world_size=1, accumulate=1):
        """The training batches from `state` to the end of the last epoch: those of rank 0, then of rank 1 and so on."""
        batches = []
        for rank in range(world_size):
            with _as_rank(rank, world_size):
                loader = self._training_loader(state, accumulate)
                batches.extend(_until_the_end(loader))
                loader.close()
        return batches

    def state_after(self, steps, state=None, world_size=1, accumulate=1):
        """What the last rank saves that many steps after `state`, as it comes back from JSON."""
        with _as_rank(world_size - 1, world_size):
            loader = self._training_loader(state, accumulate)
            list(islice(_until_the_end(loader), steps * accumulate))
            saved = loader.state_dict()
            loader.close()
        return json.loads(json.dumps(saved))

    def evaluation(self, world_size=1):
        """The batches of the rows that `val_fraction` holds out, or else of all rows in stored order."""
        batches = []
        for rank in range(world_size):
            with _as_rank(rank, world_size):
                if "val_fraction" in self.config:
                    loader = lightning_latents.LatentDataModule(**self._arguments()).val_dataloader()
                else:
                    loader = self._loader(mode="eval", transform=None)
                batches.extend(loader)
                loader.close()
        return batches

    def _training_loader(self, state, accumulate):
        if "val_fraction" in self.config:
            assert accumulate == 1, "Only a Trainer can tell a DataModule to accumulate."
            owner = lightning_latents.LatentDataModule(**self._arguments())
            loader = owner.train_dataloader()
        else:
            loader = self._loader(accumulate=accumulate)
            owner = loader
        if state is not None:
            owner.load_state_dict(json.loads(json.dumps(state)))
        return loader

    def _loader(self, **overrides):
        arguments = self._arguments() | overrides
        del arguments["train"]
        return LatentLoader(self._dataset, **arguments)

    @cached_property
    def _dataset(self):
        return LatentDataset(self._arguments()["train"])

    def _arguments(self):
        text = json.dumps(self.config)
        for name, folder in {"$DATA": self.data, "$FIXTURES": self.fixtures}.items():
            text = text.replace(name, json.dumps(str(folder))[1:-1])
        arguments = json.loads(text)
        if "transform" in arguments:
            arguments["transform"] = _callable(arguments["transform"])
        arguments["batch_transforms"] = [_callable(entry) for entry in arguments.get("batch_transforms", [])]
        return arguments | {"metadata": True}


def _callable(entry):
    """A function of this module by its name, or one of `lightning_latents.transforms` as `[name, arguments]`."""
    if isinstance(entry, str):
        return {"draw_or_skip": draw_or_skip, "keyed_draws": keyed_draws}[entry]
    name, arguments = entry
    return getattr(transforms, name)(**arguments)


def _as_rank(rank, world_size):
    return mock.patch.dict(os.environ, RANK=str(rank), WORLD_SIZE=str(world_size))


def _until_the_end(loader):
    while loader.epoch < EPOCHS:
        yield from loader


def summary(batches):
    """Each batch's rows as `source:row`, and for each field its first type and a digest of all that it held."""
    rows = []
    values = {}
    for batch in batches:
        pairs = zip(batch["_source"].tolist(), batch["_row"].tolist(), strict=True)
        rows.append(" ".join(f"{source}:{row}" for source, row in pairs))
        for name, value in batch.items():
            values.setdefault(name, []).append(value)
    fields = {name: f"{_type(held[0])} {digest(held)}" for name, held in values.items()}
    return {"rows": " | ".join(rows), "fields": fields}


def digest(value):
    return hashlib.sha256(json.dumps(_exact(value), sort_keys=True).encode()).hexdigest()[:12]


def _type(value):
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    if isinstance(value, list) and value:
        return f"list of {_type(value[0])}"
    return type(value).__name__


def _exact(value):
    """A form for JSON that tells dtypes, shapes and all bits apart, but for those of a NaN."""
    if isinstance(value, torch.Tensor):
        return {"type": _type(value), "values": value.tolist()}
    if isinstance(value, dict):
        return {name: _exact(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_exact(item) for item in value]
    assert isinstance(value, str | bytes | int | float | None), f"A {type(value)} has no exact form."
    return repr(value)
