"""Do jobs a few ahead of the caller, in a background thread.

Waking a thread costs the caller more than a small batch does, since the GIL then goes to and fro. So a thread that is
ahead comes back by the clock, and a caller that is ahead does a job itself instead of sleeping.
"""

import atexit
import os
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from typing import Any, Generic, TypeVar

from lightning_latents.errors import LatentsError

T = TypeVar("T")

_LONGEST_JOIN, _LONGEST_EXIT = 5.0, 0.01
_SHORTEST_NAP = 0.001
_MOST_NAPS = 4  # in a row. Then the caller is busy with something else, and has to ring.
_WORTH_SHARING = 0.0001  # seconds of a job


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


class _Reader(threading.Thread):
    def __init__(self, target: Callable[[], None]) -> None:
        super().__init__(target=target, name="lightning-latents-reader", daemon=True)
        self.starter = threading.current_thread()

    def wait_for_end(self) -> None:
        """Before Python 3.13, `join` returns while the thread still has its glibc arena. The next epoch's thread would
        then fill another arena with freed batches."""
        if self.is_alive():
            self.join(_LONGEST_JOIN)
        deadline = time.perf_counter() + _LONGEST_EXIT
        while os.path.exists(f"/proc/self/task/{self.native_id}") and time.perf_counter() < deadline:
            os.sched_yield()


class _Task(Generic[T]):
    __slots__ = ("job", "outcome")

    def __init__(self, job: Callable[[], T] | None, outcome: BaseException | None = None) -> None:
        self.job = job
        self.outcome: tuple[T] | BaseException | None = outcome

    def run(self, caught: type[BaseException]) -> None:
        job, self.job = self.job, None
        if job:
            try:
                self.outcome = (job(),)
            except caught as error:
                self.outcome = error


class Prefetcher(Generic[T]):
    """The results of the jobs, in order, at most `depth` ahead. It must be closed.

    Only the thread asks `groups` for more, so that may block. Iterating a group must not. While `shares()`, a
    waiting caller does jobs too.
    """

    def __init__(
        self,
        groups: Generator[Iterable[Callable[[], T]], None, None],
        depth: int,
        *,
        timeout: float = 0,
        shares: Callable[[], bool] | None = None,
    ) -> None:
        self._groups, self._timeout, self._shares = groups, timeout, shares
        self._waiting: _Task[T] | None = None
        self._jobs: Iterator[Callable[[], T]] = iter(())  # the rest of its group
        self._started: deque[_Task[T]] = deque()
        self._permits = depth
        self._lock = threading.Lock()
        self._for_thread, self._for_caller = _Bell(), _Bell()
        self._asked_at, self._interval, self._job_seconds = time.perf_counter(), 0.0, _WORTH_SHARING
        self._is_asleep = self._is_stopped = False
        self._thread = _Reader(self._serve)
        _open.add(self)
        try:
            self._thread.start()
        except BaseException:  # Ctrl-C, before the caller has anything to close
            self.close()
            raise

    def __iter__(self) -> "Prefetcher[T]":
        return self

    def __next__(self) -> T:
        if self._is_stopped:
            raise LatentsError("This iterator's threads are gone, as after a fork. Call iter() on the loader again.")
        now, started = time.perf_counter(), self._started
        self._interval, self._asked_at = now - self._asked_at, now
        with self._lock:
            self._permits += 1
        while not started or started[0].outcome is None:
            self._help_or_wait()
        outcome = started.popleft().outcome
        if self._is_asleep or (not started and self._job_seconds >= _WORTH_SHARING):
            self._for_thread.ring()
        if isinstance(outcome, tuple):
            return outcome[0]
        assert outcome is not None
        try:
            raise outcome
        finally:
            del outcome  # or its traceback would keep this frame's callers, and their maps, until a collection

    def close(self) -> list[T]:
        """End the thread. Returns the next results, as far as they are ready."""
        self._is_stopped = True
        self._for_thread.ring()
        # The garbage collector may get here from any thread: even the reader itself, or one that it waits for.
        current = threading.current_thread()
        is_own = self._thread in (current, getattr(current, "starter", None))
        if not is_own and not sys.is_finalizing():
            self._thread.wait_for_end()
        ready = []
        for task in list(self._started):
            if not isinstance(task.outcome, tuple):
                break
            ready.append(task.outcome[0])
        self._started.clear()
        self._waiting, self._jobs = None, iter(())
        return ready

    def _help_or_wait(self) -> None:
        task = self._claim() if self._shares and self._shares() else None
        if task is None or self._job_seconds >= _WORTH_SHARING:
            self._for_thread.ring()
        if task is not None:
            start = time.perf_counter()
            task.run(Exception)
            self._job_seconds = time.perf_counter() - start
        elif not self._for_caller.wait(self._timeout):
            raise LatentsError(f"No batch could be read within timeout={self._timeout} seconds. Check the storage.")

    def _claim(self) -> _Task[T] | None:
        with self._lock:
            if not (self._permits and (task := self._waiting)):
                return None
            self._permits -= 1
            self._started.append(task)
            self._waiting = self._next_task()
            return task

    def _next_task(self) -> _Task[T] | None:
        if job := next(self._jobs, None):
            return _Task(job)
        self._jobs = iter(())  # a spent iterator may still hold its group's maps
        return None

    def _serve(self) -> None:
        naps, has_more = 0, True
        self._for_thread.wait(_SHORTEST_NAP)  # the caller needs the GIL back first, or else it rings
        try:
            while not self._is_stopped and (has_more or self._waiting):
                if not self._permits:
                    naps += 1
                    self._rest(naps)
                    continue
                naps = 0
                if has_more and not self._waiting:
                    has_more = self._refill()
                elif task := self._claim():
                    task.run(BaseException)
                    del task
                    self._for_caller.ring()
        finally:
            self._groups.close()

    def _rest(self, naps: int) -> None:
        if naps <= _MOST_NAPS:
            self._for_thread.wait(max(self._interval / 2, _SHORTEST_NAP))
            return
        self._is_asleep = True
        if not self._permits:
            self._for_thread.wait(None)
        self._is_asleep = False

    def _refill(self) -> bool:
        try:
            self._jobs = iter(next(self._groups))
            self._waiting = self._next_task()
        except BaseException as error:  # StopIteration too: the caller meets it in its turn
            self._waiting = _Task(None, error)
            return False
        return True


_open: weakref.WeakSet[Prefetcher[Any]] = weakref.WeakSet()


def _close_all() -> None:
    """A thread that comes out of a call to torch while Python shuts down aborts the process."""
    for prefetcher in list(_open):
        if not isinstance(prefetcher._thread.starter, _Reader):  # that one closes its own
            prefetcher.close()


def _disown_all() -> None:
    for prefetcher in list(_open):
        prefetcher._is_stopped = True
    _open.clear()


atexit.register(_close_all)
os.register_at_fork(after_in_child=_disown_all)
