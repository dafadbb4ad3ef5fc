"""Hold signals until a batch starts, on all ranks at once.

Lightning acts inside its handlers: it saves on SLURM's requeue signal, and starts a collective on SIGTERM. That may be
halfway through a weight update, and at another batch on each rank.
"""

import signal
import threading
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from lightning_latents.loading.distributed.ranks import has_group


class HeldSignals:
    """Takes over signals from Lightning's handlers. Lightning puts back what it found when the fit ends."""

    def __init__(self, trainer: Any, numbers: Iterable[int | None]) -> None:
        self._strategy = trainer.strategy
        self._received: set[int] = set()
        self._handlers: dict[int, Any] = {}
        if threading.current_thread() is not threading.main_thread():
            return
        for number in dict.fromkeys(numbers):
            if number and callable(signal.getsignal(number)):
                self._handlers[number] = signal.signal(number, self._note)

    def release(self, *numbers: int | None) -> list[int]:
        """Run Lightning's handler of each of these signals that any rank has had, and return those.

        It is one collective, or none if none of them is held.
        """
        held = [number for number in self._handlers if number in numbers]
        if not held:
            return []
        counts = self._sum_over_ranks([number in self._received for number in held])
        due = [number for number, count in zip(held, counts, strict=True) if count]
        for number in due:
            self._received.discard(number)
            self._handlers[number](number, None)
        return due

    def _note(self, number: int, _frame: object) -> None:
        self._received.add(number)

    def _sum_over_ranks(self, flags: list[bool]) -> list[int]:
        counts = torch.tensor(flags, dtype=torch.int32, device=self._strategy.root_device)
        if has_group():
            dist.all_reduce(counts)  # the strategy's `reduce` would add a barrier
        else:
            counts = self._strategy.reduce(counts, reduce_op="sum")
        return counts.tolist()
