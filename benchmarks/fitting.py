"""Time the steps of `Trainer.fit`, with our DataModule and with one that loads nothing."""

import logging
import time
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer

from benchmarks import usage
from benchmarks.meter import Entry, Window
from benchmarks.plain import cached_batch
from benchmarks.processes import resolve
from benchmarks.workloads import Workload
from lightning_latents import LatentDataModule, Source

_UNTIMED_STEPS = 10

logging.disable(logging.WARNING)
warnings.filterwarnings("ignore", module="lightning")


class _Cached(LightningDataModule):
    """It is its own loader, since Lightning would take a list for several."""

    def __init__(self, batches: Iterable[Any]) -> None:
        super().__init__()
        self._batches = batches

    def train_dataloader(self) -> Iterable[Any]:
        return self

    def __iter__(self) -> Iterator[Any]:
        return iter(self._batches)


class _Model(LightningModule):
    """Stops the run after a window of so many seconds."""

    def __init__(self, step: Callable[[], None], seconds: float) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self._step = step
        self._seconds = seconds
        self.clocks: list[tuple[float, float]] = []  # wall and CPU, at each timed step
        self.last_batch: Any = None

    def training_step(self, batch: Any) -> torch.Tensor:
        self.last_batch = batch
        if self.global_step >= _UNTIMED_STEPS:
            self.clocks.append((time.perf_counter(), time.process_time()))
            self.trainer.should_stop = self.clocks[-1][0] - self.clocks[0][0] > self._seconds
        self._step()
        return self.weight * 2

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters())


def cached_module(folder: Path, workload: Workload) -> LightningDataModule:
    return _Cached(cached_batch(folder, workload, checked=False))


def our_module(folder: Path, workload: Workload) -> LightningDataModule:
    """Its pages are mapped already, as in `meter.windows`."""
    module = LatentDataModule(Source(folder, layout="stacked"), batch_size=workload.batch_size)
    for _ in module.train_dataloader():
        pass
    return module


def windows(entry: Entry, workload: Workload, step: str) -> Generator[Window | None, float, None]:
    """Each window is a run of its own."""
    module = resolve(entry.loader)(entry.folder, workload)
    window = None
    while True:
        model = _Model(resolve(step), (yield window))
        trainer = Trainer(accelerator="cpu", max_epochs=-1, barebones=True)
        trainer.fit(model, datamodule=module)
        workload.check(model.last_batch)
        (start, cpu_start), *_, (stop, cpu_stop) = model.clocks
        rows = (len(model.clocks) - 1) * workload.batch_size
        window = Window(rows, stop - start, cpu_stop - cpu_start, usage.private_bytes(usage.family()), 0)
