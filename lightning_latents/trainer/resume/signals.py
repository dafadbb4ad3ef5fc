"""Hold a signal until a batch starts, on all ranks at once.

Lightning acts inside its handlers: it saves on SLURM's requeue signal, and starts a collective on SIGTERM. That may be
halfway through a weight update, and at another batch on each rank.
"""

import signal
import threading
from typing import Any


class HeldSignal:
    """Takes over one signal from Lightning's handler. Lightning puts back what it found when the fit ends."""

    def __init__(self, trainer: Any, number: int | None) -> None:
        self._trainer = trainer
        self._number = number
        self._received = False
        self._handler: Any = None
        is_main_thread = threading.current_thread() is threading.main_thread()
        if number and is_main_thread and callable(signal.getsignal(number)):
            self._handler = signal.signal(number, self._note)

    def _note(self, *_: object) -> None:
        self._received = True

    def release(self) -> bool:
        """Run Lightning's handler if any rank has had the signal. A collective."""
        if not self._handler:
            return False
        if not self._trainer.strategy.reduce_boolean_decision(self._received, all=False):
            return False
        self._received = False
        self._handler(self._number, None)
        return True
