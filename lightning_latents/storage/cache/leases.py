"""Leases: how a process keeps the shards that it reads from being evicted."""

import json
import multiprocessing.util
import os
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from lightning_latents.storage.cache.owners import HEARTBEAT_SECONDS, LEASES, RECALLS, SCHEDULE, Owner
from lightning_latents.storage.files.atomic import atomic_write
from lightning_latents.storage.memory.maps import MemoryMap

RECALL_SECONDS = 6 * HEARTBEAT_SECONDS  # how long a recall stands, and so how long its answer may take


class Lease:
    """Keeps one file in the cache until `release`, or the end of a `with` block. The file need not be there yet."""

    def __init__(self, name: str, leases: "Leases") -> None:
        self.name = name
        self.on_recall: Callable[[], None] | None = None
        self._leases = leases

    def allow_recall(self, on_recall: Callable[[], None]) -> None:
        """Keep the file only while nobody needs its room. Then any thread calls `on_recall`, and the lease ends."""
        self.on_recall = on_recall

    def release(self) -> None:
        self._leases.remove(self)

    def __enter__(self) -> "Lease":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class Leases:
    """This process's leases in one folder. It is an `Owner` there for as long as it has one, or is writing.

    A folder that cannot take the sign of a lease, because it is full or read-only, is still read.
    """

    def __init__(self, work: Path) -> None:
        self.in_memory: dict[str, MemoryMap] = {}  # leased shards that found no room on the disk
        self.owner: Owner | None = None
        self._work = work
        self._process = os.getpid()
        self._by_name: dict[str, set[Lease]] = {}
        self._jobs = 0
        self._lock = threading.RLock()  # an abandoned iterator may release its leases at any point of any thread
        # So that nobody has to wait for this process's silence. Unlike `atexit`, it also runs in workers.
        multiprocessing.util.Finalize(None, self._close_owner, exitpriority=0)

    def add(self, name: str) -> Lease:
        lease = Lease(name, self)
        with self._lock:
            leases = self._by_name.setdefault(name, set())
            leases.add(lease)
            if len(leases) == 1:
                with suppress(OSError):
                    _mark(self._current_owner(), [name])
        return lease

    def remove(self, lease: Lease) -> None:
        if os.getpid() != self._process:  # a forked child must not end its parent's leases
            return
        name = lease.name
        with self._lock:
            leases = self._by_name.get(name, set())
            leases.discard(lease)
            if leases or self._by_name.pop(name, None) is None:
                return
            self.in_memory.pop(name, None)
            if self.owner:
                with suppress(OSError):
                    (self.owner.path(LEASES) / name).unlink()
            self._leave_if_done()

    def can_recall(self, name: str) -> bool:
        """Whether all of this process's leases on the file, if it has any, allow it."""
        with self._lock:
            return all(lease.on_recall for lease in list(self._by_name.get(name, ())))

    def recall(self, names: Iterable[str]) -> None:
        """End this process's leases on these files, where all allow it."""
        for name in names:
            with self._lock:
                leases = list(self._by_name.get(name, ())) if self.can_recall(name) else []
            for lease in leases:
                assert lease.on_recall is not None
                lease.on_recall()
                lease.release()

    def ask_others_to_recall(self, names: Iterable[str]) -> None:
        """They look at their next heartbeat, if this process is still an owner then."""
        with suppress(OSError), self.at_work() as owner:
            partial = owner.path(uuid.uuid4().hex, RECALLS)
            with atomic_write(owner.path(RECALLS), partial, sync=False) as stream:
                stream.write("\n".join(names).encode())

    @contextmanager
    def at_work(self) -> Iterator[Owner]:
        with self._staying():
            with self._lock:
                owner = self._current_owner()
            yield owner

    @contextmanager
    def schedule(self) -> Iterator[Callable[[Mapping[str, int]], None]]:
        """A function that tells all who evict in how many batches one loader needs each file. It is only advice."""
        token = uuid.uuid4().hex
        paths: set[Path] = set()

        def publish(distances: Mapping[str, int]) -> None:
            with suppress(OSError), self.at_work() as owner:
                path = owner.path(token, SCHEDULE)
                paths.add(path)
                with atomic_write(path, owner.path(token, "next", SCHEDULE), sync=False) as stream:
                    stream.write(json.dumps(distances).encode())

        with self._staying():
            try:
                yield publish
            finally:
                for path in paths:
                    with suppress(OSError):
                        path.unlink()

    @contextmanager
    def _staying(self) -> Iterator[None]:
        """Remain an owner during the block, even without a lease."""
        with self._lock:
            self._jobs += 1
        try:
            yield
        finally:
            with self._lock:
                self._jobs -= 1
                self._leave_if_done()

    def _current_owner(self) -> Owner:
        if self.owner is not None and self.owner.is_deleted:
            self._close_owner()
        if self.owner is None:
            self.owner = Owner(self._work, self._answer_recalls)
            with suppress(OSError):
                _mark(self.owner, list(self._by_name))
        return self.owner

    def _leave_if_done(self) -> None:
        if not self._by_name and not self._jobs:
            self._close_owner()

    def _close_owner(self) -> None:
        with self._lock:
            owner = self.owner
            self.owner = None
        if owner is not None:
            owner.close()

    def _answer_recalls(self, now: float) -> None:
        for path in self._work.glob(f"*.{RECALLS}"):
            with suppress(OSError), path.open() as stream:  # its owner may have just left
                if now - os.fstat(stream.fileno()).st_mtime < RECALL_SECONDS:
                    self.recall(stream.read().split())


def _mark(owner: Owner, names: list[str]) -> None:
    for name in names:
        owner.path(LEASES).mkdir(exist_ok=True)
        (owner.path(LEASES) / name).touch()
