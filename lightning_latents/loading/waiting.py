"""Tell the user once if the training loop waits for its data."""

import time
from collections.abc import Iterator
from typing import Any

from lightning_latents.loading.log import logger

_REAL_SHARE = 0.1
# A short time would be judged by its start-up, and a long epoch too late.
_FEWEST_SECONDS = 10.0
_MOST_SECONDS = 600.0


class WaitWatch:
    """Times the loop's calls for batches. They are judged when an epoch ends, and every few minutes in a long one."""

    def __init__(self) -> None:
        self._has_spoken = False
        self._last: float | None = None  # when this epoch's last batch was handed out
        self._has_begun = False
        self._seconds = 0.0
        self._waited = 0.0

    def take(self, batches: Iterator[Any], is_last: bool) -> Any:
        """The next batch. What the loop does between epochs, such as validation, is not counted."""
        start = time.perf_counter()
        batch = next(batches)
        now = time.perf_counter()
        if self._has_begun:  # the run's first batch waits for files to open and workers to start
            self._waited += now - start
            self._seconds += now - (start if self._last is None else self._last)
        self._has_begun = True
        self._last = None if is_last else now
        if self._seconds >= (_FEWEST_SECONDS if is_last else _MOST_SECONDS):
            self._judge()
        return batch

    def _judge(self) -> None:
        if self._waited >= _REAL_SHARE * self._seconds and not self._has_spoken:
            self._has_spoken = True
            logger.warning(
                "Training has waited for data for %.0f of the last %.0f seconds. `lightning-latents bench CONFIG` "
                "shows where the time goes, and what may help.",
                self._waited,
                self._seconds,
            )
        self._seconds = 0.0
        self._waited = 0.0
