"""Read ahead of the caller without workers: one thread locates chunks, and another copies their batches.

Waking a thread costs the caller more than a small batch does, since the GIL then goes to and fro. So the copier works
in bursts, and a caller that is ahead copies a batch itself instead of sleeping. A caller that does nothing but read
copies all small batches itself.
"""

import atexit
import math
import os
import sys
import threading
import time
import weakref
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from queue import SimpleQueue

import torch

from lightning_latents.dataset.batch.form import Batch
from lightning_latents.dataset.batch.tensors import Allocate
from lightning_latents.errors import LatentsError
from lightning_latents.loading.locating import Located
from lightning_latents.loading.prefetch import Prefetch

Copied = tuple[Located, int, Batch]  # a chunk, the index of one of its batches, and that batch

_LONGEST_JOIN = 5.0  # seconds, as are all times here
_FIRST_PAUSE = 0.001
_SHORTEST_STEP = 0.0005  # a caller that comes back sooner does nothing but read
_SLOW_COPY = 0.001  # such a copy has waited for the disk, or is long enough for two threads in any case
_TURNS_HELPED = 16  # after a step or a slow copy. Some loops take all batches of an accumulation at once


class Threads:
    """The two threads of one run of the pipeline. `take` gives the batches in order. It must be closed.

    A batch's turn is its place in the run, counted from 0. The batches that wait to be copied are only a range of
    turns: an object for each would bring on full garbage collections, which stop a process for a tenth of a second.

    Args:
        chunks: What the locator thread iterates. It may block.
        copied: The first batches of the first chunk, if they have been copied already.
        allocate: The memory to copy into.
        prefetch: How far the copier goes, and when.
        timeout: The longest wait for a batch, or 0 for no limit.
    """

    def __init__(
        self,
        chunks: Generator[Located, None, None],
        copied: Sequence[Copied],
        allocate: Allocate | None,
        prefetch: Prefetch,
        timeout: float,
    ) -> None:
        self._allocate = allocate
        self._prefetch = prefetch
        self._timeout = timeout

        # The caller and the copier both claim turns, under this lock.
        self._lock = threading.Lock()
        self._claimed = len(copied)
        self._chunk: Located | None = None
        self._chunk_turns = range(0)
        self._outcomes: dict[int, Copied | BaseException] = dict(enumerate(copied))

        # Only the caller writes these.
        self.taken = 0  # counting the batch that it is waiting for
        self._left_at = -math.inf
        self._helped_until = 0  # a turn
        self._wants_help = True

        self._is_stopped = False
        self._copier_bell = _Bell()
        self._caller_bell = _Bell()
        self._locator = _LocatorThread(chunks)
        self._copier = threading.Thread(target=self._run_copier, name="lightning-latents-copier", daemon=True)
        _open.add(self)
        try:
            self._copier.start()
        except BaseException:  # Ctrl-C, before the caller has anything to close
            self.close()
            raise

    def take(self) -> Copied:
        """The next batch. An error that a thread has met is raised at the turn of the batch that it spoilt."""
        if self._is_stopped:
            raise LatentsError("This iterator's threads are gone, as after a fork. Call iter() on the loader again.")
        turn = self.taken
        if time.perf_counter() - self._left_at >= _SHORTEST_STEP:
            self._helped_until = turn + _TURNS_HELPED
        # A copy in the caller's thread could not be timed out.
        may_copy = not self._timeout and _makes_plain_tensors()
        self._wants_help = self._prefetch.always_helps or turn < self._helped_until or not may_copy
        self.taken += 1

        if self._wants_help and self._room() >= self._prefetch.burst:
            self._copier_bell.ring()
        while turn not in self._outcomes:
            self._copy_or_wait(may_copy)
        outcome = self._outcomes.pop(turn)
        self._left_at = time.perf_counter()
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    def close(self) -> list[Copied]:
        """End the threads. Returns the batches that would have come next, as far as they are copied."""
        self._is_stopped = True
        self._copier_bell.ring()
        # The garbage collector closes an abandoned iterator in any thread, so this may be one of our own.
        if threading.current_thread() not in (self._copier, self._locator) and not sys.is_finalizing():
            _join(self._copier)

        copied: list[Copied] = []
        while True:
            outcome = self._outcomes.get(self.taken + len(copied))
            if not isinstance(outcome, tuple):
                break
            copied.append(outcome)
        self._outcomes.clear()
        self._chunk = None
        return copied

    def _copy_or_wait(self, may_copy: bool) -> None:
        claim = self._claim() if may_copy else None
        if claim is not None:
            started = time.perf_counter()
            self._copy(*claim)
            if time.perf_counter() - started >= _SLOW_COPY:
                self._helped_until = self.taken + _TURNS_HELPED
            return
        self._copier_bell.ring()
        if not self._caller_bell.wait(self._timeout):
            raise LatentsError(f"No batch could be read within timeout={self._timeout} seconds. Check the storage.")

    def _claim(self) -> tuple[int, Located, int] | None:
        """The next turn to copy, with its chunk and its index there. None if it is not located or not yet due."""
        with self._lock:
            turn = self._claimed
            if turn >= self._chunk_turns.stop or self._chunk is None or self._room() <= 0:
                return None
            self._claimed += 1
            return turn, self._chunk, turn - self._chunk_turns.start

    def _copy(self, turn: int, chunk: Located, index: int) -> None:
        try:
            self._outcomes[turn] = chunk, index, chunk.copy(index, self._allocate)
        except Exception as error:
            self._outcomes[turn] = error

    def _room(self) -> int:
        """How many more batches may be copied ahead."""
        return self.taken + self._prefetch.depth - self._claimed

    def _run_copier(self) -> None:
        self._copier_bell.wait(_FIRST_PAUSE)  # the caller needs the GIL back first, or else it rings
        try:
            while not self._is_stopped:
                is_due = self._room() > 0
                if is_due and self._claimed >= self._chunk_turns.stop:
                    self._take_next_chunk()
                elif is_due and self._wants_help:
                    self._copy_next()
                else:
                    self._copier_bell.wait(None)
        except BaseException as error:  # StopIteration too
            self._outcomes[self._claimed] = error
            self._caller_bell.ring()
        finally:
            self._locator.stop()

    def _copy_next(self) -> None:
        claim = self._claim()
        if claim is not None:
            self._copy(*claim)
            self._caller_bell.ring()

    def _take_next_chunk(self) -> None:
        self._chunk = None  # its memory and maps need not wait for a download
        chunk = self._locator.take()
        with self._lock:
            start = self._chunk_turns.stop
            self._chunk = chunk
            self._chunk_turns = range(start, start + len(chunk))
        if not self._wants_help:  # the caller copies this chunk itself, so no copy will ring
            self._caller_bell.ring()


class _LocatorThread(threading.Thread):
    """Locates one chunk ahead of the copier, which starts and stops it."""

    def __init__(self, chunks: Generator[Located, None, None]) -> None:
        super().__init__(name="lightning-latents-locator", daemon=True)
        self._chunks = chunks
        self._go_on: SimpleQueue[bool] = SimpleQueue()
        self._located: SimpleQueue[Located | None] = SimpleQueue()  # None stands for the error
        self._errors: list[BaseException] = []

    def run(self) -> None:
        with closing(self._chunks):
            try:
                self._located.put(next(self._chunks))
                while self._go_on.get():
                    self._located.put(next(self._chunks))
            except BaseException as error:
                self._errors.append(error)
                self._located.put(None)

    def take(self) -> Located:
        if self.ident is None:
            self.start()
        chunk = self._located.get()
        if chunk is None:
            raise self._errors.pop()
        self._go_on.put(True)
        return chunk

    def stop(self) -> None:
        self._go_on.put(False)
        _join(self)
        self._errors.clear()


class _Bell:
    """An auto-resetting event. `threading.Event` is written in Python, and takes ten times as long."""

    def __init__(self) -> None:
        self._silent = threading.Lock()
        self._silent.acquire()

    def ring(self) -> None:
        if self._silent.locked():
            with suppress(RuntimeError):  # another thread rang first
                self._silent.release()

    def wait(self, seconds: float | None) -> bool:
        return self._silent.acquire(timeout=seconds or -1)


def _join(thread: threading.Thread) -> None:
    """A thread that hangs on its storage is left behind."""
    if thread.is_alive():
        thread.join(_LONGEST_JOIN)


def _makes_plain_tensors() -> bool:
    """Inference mode and a default device hold for one thread. A batch must not depend on which thread copied it."""
    return not torch.is_inference_mode_enabled() and not torch.overrides.has_torch_function((None,))


_open: weakref.WeakSet[Threads] = weakref.WeakSet()


def _close_at_exit() -> None:
    """A thread that comes out of a call to torch while Python shuts down aborts the process."""
    for threads in list(_open):
        threads.close()


def _disown_after_fork() -> None:
    """A forked child has the objects but not their threads, and would wait for ever."""
    for threads in list(_open):
        threads._is_stopped = True
    _open.clear()


atexit.register(_close_at_exit)
os.register_at_fork(after_in_child=_disown_after_fork)
