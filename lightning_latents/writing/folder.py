"""The folder of a dataset in the making. A kill between any two steps here leaves it fit for a rerun.

A shard counts as stored once it has a record in the progress folder. The manifest is put together from the records,
and its appearance is what finishes the dataset. An append changes nothing that the old manifest lists.
"""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any

from lightning_latents.config.values import flag, plain
from lightning_latents.errors import LatentsError, examples
from lightning_latents.formats.latents.manifest import (
    MANIFEST,
    PARSE_ERRORS,
    UNFINISHED,
    VERSION,
    Fields,
    Manifest,
    is_own_file,
    parse_manifest,
)
from lightning_latents.storage.files.base import is_hidden
from lightning_latents.writing.records import Pile, Progress, Stretch, encode_record, parse_record
from lightning_latents.writing.targets import open_target
from lightning_latents.writing.targets.base import PROGRESS


class OutputFolder:
    """The folder that a writer fills: its lock, its plan, the records of stored shards, and at last the manifest.

    Where a method takes `rows`, that is the length of the whole input, or None if it is not known.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        provenance: Mapping[str, Any] | None,
        storage_options: Mapping[str, Any] | None,
        *,
        overwrite: bool,
        append: bool,
    ) -> None:
        self.target = open_target(path, storage_options)
        self.label = self.target.label
        self.provenance = _as_json(provenance)
        self.overwrite = flag("overwrite", overwrite)
        self.append = flag("append", append)
        if append and overwrite:
            raise LatentsError("append=True keeps the stored rows, and overwrite=True removes them. Choose one.")
        self.key = ""  # of the lock
        self._base: Manifest | None = None  # what this run appends to

    def finished_rows(self, rows: int | None) -> int | None:
        """The input's length, if the folder holds this very dataset, whole. It is an error if it holds another."""
        manifest = self._read_manifest(rows)
        if manifest is None or (self.append and manifest.inputs != rows):
            return None
        if self._is_stale(manifest):  # its writer was killed at the very end
            with suppress(LatentsError):
                self.target.lock()
                if self._is_stale(manifest):
                    self._tidy()
            self.release()
        return manifest.inputs

    def begin(self, rows: int | None, keep: Callable[[Progress], Progress] | None, source: str = "") -> Progress:
        """Take the folder. `keep` chooses from what an earlier run stored, if that had the same `source`."""
        self._check_free(rows)  # before the lock too: a folder that is refused stays untouched
        try:
            self.key = self.target.lock()
            earlier = self._check_free(rows)
            kept = self._no_progress()
            if keep and earlier and earlier.get("source", "") == source:
                progress = keep(self.progress())
                kept = progress if progress.records else kept
            self._remove_all_but(kept)
            plan = {
                "version": VERSION,
                "start": kept.start,
                "rows": rows,
                "provenance": self.provenance,
                "source": source,
            }
            self.target.put(UNFINISHED, [json.dumps(plan, indent=2).encode()])
            self.target.sync()
        except BaseException:
            self.release()
            raise
        return kept

    def join(self, key: str) -> None:
        """Write into a folder that another rank has begun."""
        if self.target.read(UNFINISHED) is None:
            raise LatentsError(f"This rank cannot see {self.label}. Choose a folder that all nodes share, or a URL.")
        self.target.join(key)

    def record(self, stored: Stretch | Pile, fields: Fields | None) -> None:
        """A record that a power cut has damaged only costs its rows, so it is not synced."""
        self.target.put(stored.record_name, [encode_record(stored, fields)], sync=False)

    def progress(self) -> Progress:
        first = self._no_progress()
        fields = first.fields
        records = []
        for stored, its_fields in self._records():
            fields = fields or its_fields
            check_same_fields(its_fields, f"{self.label}/{stored.record_name}", fields, "other shards")
            records.append(stored)
        stretches = sorted((each for each in records if isinstance(each, Stretch)), key=lambda each: each.rows.start)
        for before, after in pairwise(stretches):
            if after.rows.start < before.rows.stop:
                raise LatentsError(
                    f"Row {after.rows.start} was stored twice in {self.label}: two writers ran at once. "
                    f"{self._way_to_restart()}"
                )
        piles = tuple(each for each in records if isinstance(each, Pile))
        return replace(first, fields=fields, stretches=tuple(stretches), piles=piles)

    def finish(self, rows: int) -> Progress:
        """Returns what was added."""
        progress = self.progress()
        gaps = progress.gaps(rows)
        if gaps:
            raise LatentsError(f"{self.label} is unfinished: it lacks the rows {examples(gaps)}. Run it again.")
        base = self._base or Manifest({}, {}, (), {})
        shards = (*base.shards, *(stretch.shard for stretch in progress.stretches if stretch.shard))
        if progress.fields is None or not shards:
            raise LatentsError(f"No rows were written to {self.label}, so it stays unfinished.")
        if progress.stretches:
            manifest = Manifest(progress.fields, self.provenance, shards, {**base.skipped, **progress.skipped})
            self.target.sync()
            self.target.put(MANIFEST, [manifest.to_bytes()])
            self.target.sync()
        self._tidy()
        return progress

    def release(self) -> None:
        self.target.release()

    def _no_progress(self) -> Progress:
        return Progress(self._base.inputs, self._base.fields) if self._base else Progress()

    def _tidy(self) -> None:
        self.target.remove(list(self._progress_files()))
        self.target.remove([UNFINISHED])
        self.target.release(finished=True)

    def _read_manifest(self, rows: int | None) -> Manifest | None:
        """The finished dataset, if there is one. It must be whole, and fit this run."""
        content = self.target.read(MANIFEST)
        if content is None:
            return None
        manifest = parse_manifest(content, f"{self.label}/{MANIFEST}")
        way_out = "Choose another folder, or set overwrite=True to start afresh."
        if rows and rows > manifest.inputs and not self.append and manifest.provenance == self.provenance:
            way_out = f"If the input has only grown at its end, set append=True. If not: {way_out}"
        elif self.append:
            way_out = "To append, give the same provenance, and an input with the old rows first and then the new ones."
        self._check_same(manifest.inputs, manifest.provenance, rows or manifest.inputs, way_out)
        sizes = self.target.sizes()
        lost = [shard.file for shard in manifest.shards if sizes.get(shard.file) != shard.size]
        if lost:
            raise LatentsError(
                f"{self.label} was finished, but {examples(lost)} went missing or changed in size since. "
                "Restore them, or set overwrite=True to start afresh."
            )
        return manifest

    def _read_plan(self) -> dict[str, Any] | None:
        content = self.target.read(UNFINISHED)
        if content is None:
            return None
        plan: dict[str, Any] = {"version": None, "start": 0, "rows": None, "provenance": None}
        with suppress(*PARSE_ERRORS):
            plan |= json.loads(content)
        return plan

    def _is_stale(self, manifest: Manifest) -> bool:
        """Whether there is a plan, and it is that of the run which wrote the manifest."""
        plan = self._read_plan()
        return plan is not None and plan["start"] in range(manifest.inputs)

    def _check_free(self, rows: int | None) -> dict[str, Any] | None:
        """Refuse a folder that holds something else. Returns the plan of an earlier run that can be carried on."""
        names = sorted(name for name in self.target.sizes() if not is_hidden(name))
        self._base = self._read_manifest(rows) if self.append else None
        if self.overwrite or (self._base and self._is_stale(self._base)):
            return None
        if MANIFEST in names and not self._base:
            raise LatentsError(
                f"{self.label} holds a finished dataset. Choose another folder, or set overwrite=True to replace it."
            )
        plan = self._read_plan()
        if plan is None and names and not self._base:
            raise LatentsError(
                f"{self.label} already holds {examples(names)}. Choose an empty folder, or set overwrite=True, which "
                "removes only the shards and manifest of an earlier dataset."
            )
        if plan is not None:
            self._check_plan(plan, rows)
        return plan

    def _check_plan(self, plan: Mapping[str, Any], rows: int | None) -> None:
        """Refuse an unfinished folder that was begun for another dataset."""
        if plan["version"] not in (1, VERSION):
            raise LatentsError(
                f"{self.label}/{UNFINISHED} is damaged, or of another release (version {plan['version']!r}, not "
                f"{VERSION}). {self._way_to_restart()}"
            )
        if plan["start"] != self._no_progress().start:
            raise LatentsError(
                f"A writer was appending to {self.label} after row {plan['start']}, but {MANIFEST} has gone or "
                f"changed since. Restore it. {self._way_to_restart()}"
            )
        self._check_same(plan["rows"], plan["provenance"], rows, self._way_to_restart())

    def _check_same(self, stored_rows: object, stored_provenance: object, rows: int | None, way_out: str) -> None:
        has_grown = self.append and isinstance(stored_rows, int) and stored_rows < (rows or 0)
        if stored_provenance != self.provenance:
            difference = f"with the provenance {stored_provenance!r}, but this run has {self.provenance!r}"
        elif stored_rows != rows and not has_grown:
            then, now = ("an open number of" if count is None else repr(count) for count in (stored_rows, rows))
            difference = f"for {then} rows, but this run has {now} rows"
        else:
            return
        raise LatentsError(f"{self.label} was written {difference}. {way_out}")

    def _way_to_restart(self) -> str:
        if self._base:
            return f"To give up the unfinished rows and keep the finished ones, remove {UNFINISHED}."
        return "Choose another folder, or set overwrite=True to start afresh."

    def _progress_files(self) -> dict[str, int]:
        return {f"{PROGRESS}/{name}": size for name, size in self.target.sizes(PROGRESS).items()}

    def _records(self) -> Iterator[tuple[Stretch | Pile, Fields | None]]:
        """Those that can be read, and whose files are whole."""
        progress_files = self._progress_files()
        sizes = self.target.sizes() | progress_files
        names = sorted(name for name in progress_files if name.endswith(".json"))
        for content in self.target.read_all([(name, None) for name in names]):
            with suppress(*PARSE_ERRORS):
                stored, fields = parse_record(content or b"")
                if stored.files.items() <= sizes.items():
                    yield stored, fields

    def _remove_all_but(self, progress: Progress) -> None:
        """What vouches for a shard goes before the shard does."""
        kept = {UNFINISHED, *(name for record in progress.records for name in (record.record_name, *record.files))}
        if self._base:
            kept |= {MANIFEST, *(shard.file for shard in self._base.shards)}
        own_files = [name for name in self.target.sizes() if is_own_file(name) and name not in kept]
        self.target.remove([name for name in own_files if name == MANIFEST])
        self.target.remove([name for name in self._progress_files() if name not in kept])
        self.target.remove([name for name in own_files if name != MANIFEST])


def check_same_fields(fields: Fields | None, label: str, others: Fields | None, others_label: str) -> None:
    """A writer that has only skipped rows has no fields yet."""
    if fields is None or others is None:
        return
    for name in {**fields, **others}:
        if fields.get(name) != others.get(name):
            raise LatentsError(
                f"Field {name!r} is {fields.get(name, 'absent')} in {label}, but {others.get(name, 'absent')} in "
                f"{others_label}. Give every batch the same fields, with lists for uneven shapes and nested tensors "
                "for several values in a row, and start afresh with overwrite=True."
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
