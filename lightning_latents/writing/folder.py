"""The folder of a dataset in the making. A kill between any two steps here leaves it fit for a rerun.

A shard counts as stored once it has a record in the progress folder. The manifest is put together from the records,
and its appearance is what finishes the dataset.
"""

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_latents.config.values import plain
from lightning_latents.errors import LatentsError, examples
from lightning_latents.formats.latents.manifest import (
    MANIFEST,
    PARSE_ERRORS,
    SHARD_SUFFIX,
    UNFINISHED,
    VERSION,
    Fields,
    Manifest,
    Shard,
    fields_to_json,
    parse_fields,
    parse_manifest,
    parse_shard,
)
from lightning_latents.formats.latents.table import is_own_file
from lightning_latents.storage.files.atomic import atomic_write
from lightning_latents.storage.files.base import is_hidden
from lightning_latents.writing.lock import FolderLock

_PROGRESS = ".latents-progress"


@dataclass(frozen=True)
class StoredShards:
    """What is stored so far. The shards are in order, and there may be gaps between them."""

    fields: Fields | None = None
    shards: tuple[Shard, ...] = ()

    def missing(self, rows: int) -> list[range]:
        starts = [0, *(shard.first_row + shard.rows for shard in self.shards)]
        stops = [*(shard.first_row for shard in self.shards), rows]
        return [range(start, stop) for start, stop in zip(starts, stops, strict=True) if start < stop]

    def before_first_gap(self) -> "StoredShards":
        gaps = self.missing(0)
        if not gaps:
            return self
        shards = tuple(shard for shard in self.shards if shard.first_row < gaps[0].start)
        return StoredShards(self.fields if shards else None, shards)


class OutputFolder:
    """The folder that a writer fills: its lock, its plan, the records of stored shards, and at last the manifest."""

    def __init__(self, path: str | os.PathLike[str], provenance: Mapping[str, Any] | None) -> None:
        self.path = local_folder(path)
        self.provenance = _as_json(provenance)
        self._progress = self.path / _PROGRESS
        self._lock: FolderLock | None = None

    def finished_rows(self, rows: int | None) -> int | None:
        """The row count, if the folder holds this very dataset, whole. It is an error if it holds another."""
        with reporting(self.path):
            path = self.path / MANIFEST
            if not path.exists():
                return None
            manifest = parse_manifest(path.read_bytes(), str(path))
            stored = sum(shard.rows for shard in manifest.shards)
            self._check_same(stored, manifest.provenance, rows or stored)
            lost = [shard.file for shard in manifest.shards if not self._is_whole(shard)]
            if lost:
                raise LatentsError(
                    f"{self.path} was finished, but {examples(lost)} went missing or changed in size since. "
                    "Restore them, or set overwrite=True to start afresh."
                )
        if (self.path / UNFINISHED).exists():  # its writer was killed at the very end
            with suppress(OSError, LatentsError):
                self._lock = FolderLock(self.path, join=False)
                self._tidy()
            self.release()
        return stored

    def begin(self, *, rows: int | None, overwrite: bool, resume: bool) -> StoredShards:
        """Take the folder. With no `rows` it is written from start to end, so shards beyond a gap are of no use."""
        with reporting(self.path):
            self._check_free(rows, overwrite)  # before the lock too: a folder that is refused stays untouched
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = FolderLock(self.path, join=False)
            try:
                self._check_free(rows, overwrite)
                is_resumed = resume and not overwrite and (self.path / UNFINISHED).exists()
                progress = self.progress() if is_resumed else StoredShards()
                if rows is None:
                    progress = progress.before_first_gap()
                self._remove_all_but({shard.file for shard in progress.shards})
                plan = {"version": VERSION, "rows": rows, "provenance": self.provenance}
                self._put(self.path / UNFINISHED, [json.dumps(plan, indent=2).encode()])
                self._sync()
            except BaseException:
                self.release()
                raise
        return progress

    def join(self) -> None:
        """Write into a folder that another rank has begun."""
        if not (self.path / UNFINISHED).exists():
            raise LatentsError(f"This rank cannot see {self.path}. Choose a folder that all nodes share.")
        with reporting(self.path):
            self._lock = FolderLock(self.path, join=True)

    def put_shard(self, name: str, pieces: Iterable[Any]) -> None:
        with reporting(self.path):
            self._put(self.path / name, pieces)

    def record(self, shard: Shard, fields: Fields) -> None:
        """A record that a power cut has damaged only costs its shard, so it is not synced."""
        record = {"fields": fields_to_json(fields), "shard": vars(shard)}
        with reporting(self.path):
            self._put(self._progress / f"{shard.file}.json", [json.dumps(record).encode()], sync=False)

    def progress(self) -> StoredShards:
        first: Fields | None = None
        shards: list[Shard] = []
        with reporting(self.path):
            for fields, shard in sorted(self._records(), key=lambda record: record[1].first_row):
                first = first or fields
                check_same_fields(fields, f"{self.path / shard.file}", first, "earlier shards")
                if shards and shard.first_row < shards[-1].first_row + shards[-1].rows:
                    raise LatentsError(
                        f"{shard.file} and {shards[-1].file} in {self.path} both hold row {shard.first_row}: two "
                        "writers ran at once. Set overwrite=True to start afresh."
                    )
                shards.append(shard)
        return StoredShards(first, tuple(shards))

    def finish(self, rows: int) -> None:
        progress = self.progress()
        missing = progress.missing(rows)
        if missing:
            raise LatentsError(f"{self.path} is unfinished: it lacks the rows {examples(missing)}. Run it again.")
        if progress.fields is None:
            raise LatentsError(f"No rows were written to {self.path}, so it stays unfinished.")
        manifest = Manifest(progress.fields, self.provenance, progress.shards)
        with reporting(self.path):
            self._sync()
            self._put(self.path / MANIFEST, [manifest.to_bytes()])
            self._sync()
            self._tidy()

    def release(self) -> None:
        if self._lock:
            self._lock.release()
        self._lock = None

    def _tidy(self) -> None:
        shutil.rmtree(self._progress, ignore_errors=True)
        (self.path / UNFINISHED).unlink()
        if self._lock:
            self._lock.release(remove=True)

    def _check_free(self, rows: int | None, overwrite: bool) -> None:
        if overwrite or not self.path.exists():
            return
        names = sorted(name for name in os.listdir(self.path) if not is_hidden(name))
        if MANIFEST in names:
            raise LatentsError(
                f"{self.path} holds a finished dataset. Choose another folder, or set overwrite=True to replace it."
            )
        if UNFINISHED in names:
            self._check_plan(rows)
        elif names:
            raise LatentsError(
                f"{self.path} already holds {examples(names)}. Choose an empty folder, or set overwrite=True, which "
                "removes only the shards and manifest of an earlier dataset."
            )

    def _check_plan(self, rows: int | None) -> None:
        """Refuse an unfinished folder that was begun for another dataset."""
        path = self.path / UNFINISHED
        try:
            plan = json.loads(path.read_bytes())
            version, begun_rows, provenance = plan["version"], plan["rows"], plan["provenance"]
        except PARSE_ERRORS:
            version = begun_rows = provenance = None
        if version != VERSION:
            raise LatentsError(
                f"{path} is damaged, or of another release (version {version!r}, not {VERSION}). "
                "Set overwrite=True to start afresh."
            )
        self._check_same(begun_rows, provenance, rows)

    def _check_same(self, stored_rows: object, stored_provenance: object, rows: int | None) -> None:
        if stored_provenance != self.provenance:
            difference = f"with the provenance {stored_provenance!r}, but this run has {self.provenance!r}"
        elif stored_rows != rows:
            then, now = ("an open number of" if count is None else repr(count) for count in (stored_rows, rows))
            difference = f"for {then} rows, but this run has {now} rows"
        else:
            return
        raise LatentsError(
            f"{self.path} was written {difference}. Choose another folder, or set overwrite=True to start afresh."
        )

    def _records(self) -> Iterator[tuple[Fields, Shard]]:
        for path in self._progress.glob(f"*{SHARD_SUFFIX}.json"):
            with suppress(*PARSE_ERRORS):
                record = json.loads(path.read_bytes())
                fields = parse_fields(record["fields"])
                shard = parse_shard(record["shard"], fields)
                if self._is_whole(shard):
                    yield fields, shard

    def _is_whole(self, shard: Shard) -> bool:
        path = self.path / shard.file
        return path.is_file() and path.stat().st_size == shard.size

    def _remove_all_but(self, shards: set[str]) -> None:
        """What vouches for a shard goes before the shard does."""
        (self.path / MANIFEST).unlink(missing_ok=True)
        self._progress.mkdir(exist_ok=True)
        for name in os.listdir(self._progress):
            if name.removesuffix(".json") not in shards:
                (self._progress / name).unlink()
        for name in os.listdir(self.path):
            if is_own_file(name) and name != UNFINISHED and name not in shards:
                (self.path / name).unlink()

    def _put(self, path: Path, pieces: Iterable[Any], *, sync: bool = True) -> None:
        with atomic_write(path, self._progress / f"{path.name}.partial", sync=sync) as stream:
            stream.writelines(pieces)

    def _sync(self) -> None:
        """Make the renames durable, where the file system can sync a folder."""
        descriptor = os.open(self.path, os.O_RDONLY)
        with suppress(OSError):
            os.fsync(descriptor)
        os.close(descriptor)


def local_folder(path: str | os.PathLike[str]) -> Path:
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else ""
    if not text or "\0" in text:
        raise LatentsError(f"Expected the path of a folder to write, not {path!r}.")
    if "://" in text:
        raise LatentsError("The writer needs a local or mounted folder, not a URL. Upload the finished folder.")
    return Path(text).expanduser().absolute()


@contextmanager
def reporting(folder: Path) -> Iterator[None]:
    """Turn a failure of the file system into an error that names the folder."""
    try:
        yield
    except OSError as error:
        raise LatentsError(
            f"Cannot write to {folder}: {error.strerror}. Make room or correct the path, and run it again."
        ) from error


def check_same_fields(fields: Fields, label: str, others: Fields, others_label: str) -> None:
    for name in {**fields, **others}:
        if fields.get(name) != others.get(name):
            raise LatentsError(
                f"Field {name!r} is {fields.get(name, 'absent')} in {label}, but {others.get(name, 'absent')} in "
                f"{others_label}. Give every batch the same fields, with lists for uneven shapes, and start afresh "
                "with overwrite=True."
            )


def _as_json(provenance: Mapping[str, Any] | None) -> dict[str, Any]:
    """The provenance as it will be read back, so that a rerun compares like with like."""
    if not isinstance(provenance, Mapping | None):
        raise LatentsError(f"provenance must be a mapping, not a {type(provenance).__name__}.")
    try:
        stored: dict[str, Any] = json.loads(json.dumps(plain(provenance or {}), allow_nan=False))
    except (TypeError, ValueError) as error:
        raise LatentsError(f"provenance must hold only strings, numbers, lists and mappings: {error}.") from error
    return stored
