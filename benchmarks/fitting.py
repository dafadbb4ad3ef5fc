"""Time the steps of `Trainer.fit`, with our DataModule and with one that loads nothing."""

import logging
import time
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer

from benchmarks import usage
from benchmarks.meter import Entry, Window
from benchmarks.plain import cached_batch
from benchmarks.processes import resolve
from benchmarks.workloads import Workload
from lightning_latents import LatentDataModule, Source

_UNTIMED_STEPS = 10  # for the batches that were read while no clock ran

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
    """Times a window of so many seconds for each of its `requests`, and waits between them. None ends the run."""

    def __init__(self, step: Callable[[], None], workload: Workload) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.requests: SimpleQueue[float | None] = SimpleQueue()
        self.windows: SimpleQueue[Window | None] = SimpleQueue()
        self._step = step
        self._workload = workload
        self._last_batch: Any = None
        self._timing = self._time_windows()

    def training_step(self, batch: Any) -> torch.Tensor:
        self._last_batch = batch
        self.trainer.should_stop = next(self._timing, True)
        self._step()
        return self.weight * 2

    def _time_windows(self) -> Iterator[bool]:
        """Each `yield` lets one step pass."""
        for seconds in iter(self.requests.get, None):
            yield from [False] * _UNTIMED_STEPS
            rows = 0
            cpu_start = time.process_time()
            start = time.perf_counter()
            while time.perf_counter() - start < seconds:
                yield False
                rows += self._workload.batch_size
            elapsed = time.perf_counter() - start
            cpu_seconds = time.process_time() - cpu_start
            self._workload.check(self._last_batch)
            self.windows.put(Window(rows, elapsed, cpu_seconds, usage.private_bytes(usage.family()), 0))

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
    """All windows are of one run, which has a thread of its own so that this one can answer."""
    module = resolve(entry.loader)(entry.folder, workload)
    model = _Model(resolve(step), workload)
    trainer = Trainer(accelerator="cpu", max_epochs=-1, barebones=True)
    with ThreadPoolExecutor(1) as pool:
        fitting = pool.submit(trainer.fit, model, datamodule=module)
        fitting.add_done_callback(lambda _: model.windows.put(None))
        window = None
        try:
            while True:
                model.requests.put((yield window))
                window = model.windows.get()
                if window is None:
                    raise fitting.exception() or RuntimeError("The run has ended by itself.")
        finally:
            model.requests.put(None)
