"""Call users' functions with the optional arguments that they name, and with repeatable global generators."""

import inspect
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from lightning_latents.dataset.fields.field import ValueType
from lightning_latents.errors import LatentsError
from lightning_latents.loading.options import Function


def names_argument(function: Function, name: str) -> bool:
    """Whether the function has a parameter of this name."""
    if isinstance(function, torch.nn.Module):
        function = function.forward
    try:
        return name in inspect.signature(function).parameters
    except (TypeError, ValueError):  # some built-ins have no signature
        return False


class BatchFunctions:
    """Functions of a whole batch. A module is put in training or evaluation mode; others get `training=` if named."""

    def __init__(self, functions: Sequence[Function], training: bool, outputs: Mapping[str, ValueType]) -> None:
        self._training = training
        # `DropCondition` pads a short null as its field is padded, and `RandomCrop` finds a field's mask.
        pads = {name: output.pad for name, output in outputs.items() if output.pad}
        packs = {name: output.pack for name, output in outputs.items() if output.pack}
        offered = {"training": training, "_pads": pads, "_packs": packs}
        self._calls: list[tuple[Function, dict[str, object]]] = []
        for function in functions:
            arguments = {name: value for name, value in offered.items() if names_argument(function, name)}
            self._calls.append((function, arguments))

    def __call__(self, batch: Any, seeds: torch.Tensor | None) -> Any:
        for function, arguments in self._calls:
            if isinstance(function, torch.nn.Module):
                function.train(self._training)
            if seeds is not None and isinstance(batch, dict):
                batch.setdefault("_seed", seeds)
            batch = function(batch, **arguments)
            if batch is None:
                raise LatentsError(f"The batch transform {function!r} returned None. It must return the batch.")
        return batch


def seed_cpu_generators(key: int) -> None:
    random.seed(key)
    np.random.seed([key & 0xFFFFFFFF, key >> 32])
    torch.default_generator.manual_seed(key)


def seed_all_generators(key: int) -> None:
    seed_cpu_generators(key)
    torch.manual_seed(key)


@contextmanager
def generators_restored() -> Iterator[None]:
    """Leave the global generators of the CPU as they were before the block."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    torch_state = torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)
