"""A tool's progress, on stderr: a bar in a terminal, and a line now and then in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, ProgressColumn, TextColumn, TimeRemainingColumn

_SECONDS_BETWEEN_LINES = 30.0


@contextmanager
def progress(action: str, rows: int) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with the number of rows done since its last call."""
    console = Console(stderr=True)
    if not console.is_interactive:
        yield _Lines(action, rows).advance
        return
    columns: list[ProgressColumn | str] = [
        TextColumn(action, markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        "rows",
        TimeRemainingColumn(),
    ]
    with Progress(*columns, console=console, redirect_stdout=False) as bar:
        task = bar.add_task(action, total=rows)
        yield lambda count: bar.advance(task, count)


class _Lines:
    """Progress for a log: a line at intervals, and one at the end."""

    def __init__(self, action: str, rows: int) -> None:
        self._action = action
        self._rows = rows
        self._done = 0
        self._printed_at = time.monotonic()

    def advance(self, count: int) -> None:
        self._done += count
        if self._done == self._rows or time.monotonic() - self._printed_at >= _SECONDS_BETWEEN_LINES:
            self._printed_at = time.monotonic()
            print(f"{self._action}: {self._done:,} of {self._rows:,} rows", file=sys.stderr, flush=True)
