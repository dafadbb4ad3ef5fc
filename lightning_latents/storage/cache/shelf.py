"""One process's view of the folder of fetched shards: what is in it, who needs what, and what to evict.

A shard is `<name>`, and `<name>.partial` while it is written, at its full size from the start. A process holds the
names that it reads or writes. Each loader lists the shards that it needs next in `<random>.wishes`, which it holds too.
"""

import json
import math
import os
import shutil
import threading
from contextlib import suppress
from pathlib import Path

from lightning_latents.storage.cache.holds import Holds

PARTIAL, WISHES = ".partial", ".wishes"

_SPARE_BYTES = 2**30
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
# The kernel writes a file out within about half a minute.
_SECONDS_TO_REACH_THE_DISK = 600


class NoRoom(Exception):
    """All that could make room is in use, or is needed sooner."""


class NoRoomYet(NoRoom):
    """There may be room once the downloads that are under way have ended."""


class Shelf:
    """Call the methods during `holds.turn()`."""

    def __init__(self, path: Path) -> None:
        path.mkdir(parents=True, exist_ok=True)
        self.path, self.holds = path, Holds(path / "all.lock")
        self._seen: dict[str, tuple[float, int]] = {}  # each shard's time and size
        with self.holds.turn():
            self._look()
            self._distrust_last_boot()

    def make_room(self, size: int, limit: int | None, distance: float) -> None:
        """Evict what is needed last, for a shard that is needed in `distance` batches, or with -1 right now."""
        disk = shutil.disk_usage(self.path)
        spare_lacking = size + min(_SPARE_BYTES, disk.total // 50) - disk.free
        if limit is None and spare_lacking <= 0:
            return
        used, wishes = self._look()
        lacking = max(size - shutil.disk_usage(self.path).free, 0 if limit is None else used + size - limit)
        if max(lacking, spare_lacking) <= 0:
            return
        distances = self._distances(wishes)
        victims, freed = [], 0
        for name in sorted(self._seen, key=lambda name: (-distances.get(name, math.inf), self._seen[name])):
            is_enough = freed >= lacking and (freed >= spare_lacking or name in distances)
            # Ranks publish their distances at different moments. Without the factor they would evict in circles.
            if is_enough or distances.get(name, math.inf) <= 2 * distance:
                break
            if not self.holds.is_held(name):
                victims.append(name)
                freed += self._seen[name][1]
        if freed < lacking:
            downloading = used - sum(size for _, size in self._seen.values())
            raise NoRoomYet if freed + downloading >= lacking else NoRoom
        for name in victims:
            (self.path / name).unlink(missing_ok=True)
            del self._seen[name]

    def _look(self) -> tuple[int, list[str]]:
        """Clear away what ended processes left. Returns the bytes in use, and the files of wishes."""
        seen, partial_bytes, wishes = {}, 0, []
        for name in os.listdir(self.path):
            with suppress(FileNotFoundError):
                if "." not in name:
                    seen[name] = self._seen.get(name) or _time_and_size(self.path / name)
                elif not name.endswith((PARTIAL, WISHES)):
                    continue
                elif not self.holds.is_held(name):
                    (self.path / name).unlink()
                elif name.endswith(PARTIAL):
                    partial_bytes += (self.path / name).stat().st_size
                else:
                    wishes.append(name)
        self._seen = seen
        return partial_bytes + sum(size for _, size in seen.values()), wishes

    def _distances(self, wishes: list[str]) -> dict[str, float]:
        nearest: dict[str, float] = {}
        for file in wishes:
            with suppress(FileNotFoundError, ValueError):  # a full disk leaves it empty
                for name, distance in json.loads((self.path / file).read_bytes()).items():
                    nearest[name] = min(distance, nearest.get(name, math.inf))
        return nearest

    def _distrust_last_boot(self) -> None:
        """Shards are not synced, which would tie downloads to the disk's speed. So a crash can tear the last ones."""
        try:
            marker = self.path / f"{_BOOT_ID.read_text().strip()}.boot"
        except OSError:
            return
        if marker.exists():
            return
        latest = max(self._seen.values(), default=(0.0, 0))[0]
        for name, (written, _) in self._seen.items():
            if written > latest - _SECONDS_TO_REACH_THE_DISK and not self.holds.is_held(name):
                (self.path / name).unlink(missing_ok=True)
        marker.touch()


def _time_and_size(path: Path) -> tuple[float, int]:
    status = path.stat()
    return status.st_mtime, status.st_size


_shelves: dict[str, Shelf] = {}
_opening = threading.Lock()


def shelf_at(path: Path) -> Shelf:
    with _opening:
        real = os.path.realpath(path)
        if real not in _shelves or _shelves[real].holds.is_deleted:
            _shelves[real] = Shelf(path)
        return _shelves[real]


def _after_fork() -> None:
    global _opening
    _opening = threading.Lock()
    _shelves.clear()


os.register_at_fork(after_in_child=_after_fork)
