"""Progress bars on stderr, for a terminal or a notebook.

rich lays the bar out, but its live display is not used. Ranks, workers and threads share one terminal, so a bar is one
line, drawn by a single write: whoever is working draws over the others, and a fork or a kill leaves nothing to undo.
"""

import io
import os
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

_SILENT_SECONDS = 0.5
_SECONDS_BETWEEN_DRAWINGS = 0.1

_busy_seconds = 0.0  # over all of this process's files: a quick job stays silent, and many small files do not


def can_show_bars() -> bool:
    """False where stderr is a log."""
    if sys.stderr is None:
        return False
    is_terminal = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    return is_terminal or _is_notebook()


def _is_notebook() -> bool:
    return Console().is_jupyter


class Bar:
    """One line: the action, a bar, a few words on the state, and the time left."""

    def __init__(self, action: str) -> None:
        # Jupyter's own display would need ipywidgets, and a notebook shows a terminal's colours and returns as well.
        self._console = Console(file=io.StringIO(), force_terminal=True, force_jupyter=False)
        self._console.width -= 1  # a full line would wrap
        state = TextColumn("{task.description}", markup=False)
        columns = TextColumn(action, markup=False), BarColumn(20), state, TimeRemainingColumn()
        self._progress = Progress(*columns, console=self._console)
        self._task = self._progress.add_task("", total=1)
        self._drawn_at: float | None = None

    def show(self, share: float, state: str) -> None:
        """`share` is the part that is done, from 0 to 1."""
        now = time.monotonic()
        if self._drawn_at is not None and now - self._drawn_at < _SECONDS_BETWEEN_DRAWINGS and share < 1:
            return
        self._drawn_at = now
        self._progress.update(self._task, completed=share, description=state)
        with self._console.capture() as drawing:
            self._console.print(self._progress)
        _write(self._blank() + drawing.get().rstrip("\n"))

    def wipe(self) -> None:
        if self._drawn_at is not None:
            _write(self._blank())

    def _blank(self) -> str:
        """A notebook does not know the terminal's code for clearing a line."""
        return f"\r{' ' * self._console.width}\r"


def _write(text: str) -> None:
    # A terminal that has gone must not end the run.
    with suppress(OSError):
        if sys.stderr.isatty():
            # The stream has a lock, which a fork in another thread would leave locked in the child.
            os.write(sys.stderr.fileno(), text.encode(errors="replace"))
        elif _is_notebook():
            print(text, end="", file=sys.stderr, flush=True)


@dataclass(frozen=True)
class CacheWrite:
    """A file that is being written to the cache."""

    label: str
    size: int | None = None
    place: tuple[int, int] | None = None  # the file's number among its dataset's, and their count

    def share(self, written: int) -> float:
        of_file = min(written / self.size, 1.0) if self.size else 0.0
        number, count = self.place or (0, 1)
        return (number + of_file) / count

    def state(self, written: int) -> str:
        name = self.label.rpartition("/")[2]
        state = f"{written / 1e6:,.0f} MB {name!a}"  # `ascii` keeps control codes out of the terminal
        if self.place is None:
            return state
        number, count = self.place
        return f"shard {number + 1:,} of {count:,}, {state}"


class ProgressWriter(io.BufferedWriter):
    """A new file that shows how far it has come."""

    def __init__(self, path: Path, task: CacheWrite | None) -> None:
        self._task = task if task and can_show_bars() else None
        self._bar: Bar | None = None
        self._started = time.monotonic()
        super().__init__(io.FileIO(path, "w"))

    def write(self, data: Any, /) -> int:
        count = super().write(data)
        if self._task and _busy_seconds + time.monotonic() - self._started >= _SILENT_SECONDS:
            self._bar = self._bar or Bar("Caching")
            written = self.tell()
            self._bar.show(self._task.share(written), self._task.state(written))
        return count

    def close(self) -> None:
        global _busy_seconds
        if self._task:
            self._task = None
            _busy_seconds += time.monotonic() - self._started
            if self._bar:
                self._bar.wipe()
        super().close()
