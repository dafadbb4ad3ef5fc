"""Open a dataset in our own format, some of its shards, or a folder of such datasets. Only manifests are read."""

import posixpath
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lightning_latents.arrays import Ints
from lightning_latents.config import Source
from lightning_latents.errors import LatentsError, examples, warn
from lightning_latents.formats.base import Table
from lightning_latents.formats.latents.finder import datasets_in
from lightning_latents.formats.latents.manifest import (
    MANIFEST,
    UNFINISHED,
    Manifest,
    Shard,
    is_own_file,
    parse_manifest,
)
from lightning_latents.formats.latents.table import ManifestTable
from lightning_latents.formats.names import refuse_mixed_splits
from lightning_latents.storage.files.base import Folder, LocalFolder
from lightning_latents.storage.files.location import Location

# Room for millions of shards.
_LARGEST_MANIFEST = 2**30
_OWN_SOURCES = "Give each folder as a source of its own."


class _Part(NamedTuple):
    """The shards that are read of one dataset."""

    prefix: str  # its sub-folder and a slash, or nothing
    manifest: Manifest
    shards: Sequence[Shard]


def open_manifest(location: Location, source: Source) -> Table:
    """A folder or its manifest gives all rows. A list or glob of its shards gives theirs, in that order."""
    folder = location.folder
    chosen = [name for name in location.names or () if name != MANIFEST]
    datasets = [] if location.names or folder.find(MANIFEST) else datasets_in(folder)
    parts = _all_datasets(folder, datasets) if datasets else [_one_dataset(folder, chosen)]
    # A selection may leave out exactly the rows of a lost shard, so then a shard is missed only when it is read.
    if source.rows is None and source.exclude is None and source.skip_rows is None:
        for part in parts:
            _check_present(folder, part)
    shards = [replace(shard, file=part.prefix + shard.file) for part in parts for shard in part.shards]
    label = location.label if chosen else folder.label
    return ManifestTable(label, folder, parts[0].manifest, shards, _skipped_inputs(parts))


def _one_dataset(folder: Folder, chosen: Sequence[str]) -> _Part:
    nested = sorted({posixpath.dirname(name) for name in chosen if "/" in name and is_own_file(name)})
    if nested:
        raise LatentsError(
            f"The files chosen in {folder.label} belong to separate datasets ({examples(nested)}). {_OWN_SOURCES}"
        )
    manifest = _read_manifest(folder, "")
    listed = {shard.file: shard for shard in manifest.shards}
    known = [name for name in chosen if name in listed]
    strangers = [name for name in chosen if name not in listed]
    if strangers and known and folder.find(UNFINISHED):  # a writer is appending those
        strangers = [name for name in strangers if not is_own_file(name)]
    if strangers:
        raise LatentsError(
            f"{folder.label}/{MANIFEST} does not list {examples(strangers)}. Give the folder, or only its shards."
        )
    return _Part("", manifest, [listed[name] for name in known] or manifest.shards)


def _all_datasets(folder: Folder, names: Sequence[str]) -> list[_Part]:
    refuse_mixed_splits(folder.label, names, _OWN_SOURCES)
    finished = [name for name in names if folder.find(f"{name}/{MANIFEST}")]
    manifests = {name: _read_manifest(folder, f"{name}/") for name in finished or names}
    first_name, first = next(iter(manifests.items()))
    for name, manifest in manifests.items():
        for what, ours, theirs in [
            ("fields", _described(first), _described(manifest)),
            ("provenance", first.provenance, manifest.provenance),
        ]:
            if ours != theirs:
                raise LatentsError(
                    f"{folder.label} holds separate datasets: {first_name!r} has the {what} {ours!r:.300}, but "
                    f"{name!r} has {theirs!r:.300}. {_OWN_SOURCES}"
                )
    unfinished = [name for name in names if name not in manifests]
    if unfinished:
        warn(f"{folder.label} is read without {examples(unfinished)}, whose writer has not finished.")
    return [_Part(f"{name}/", manifest, manifest.shards) for name, manifest in manifests.items()]


def _described(manifest: Manifest) -> dict[str, str]:
    return {name: str(field) for name, field in manifest.fields.items()}


def _read_manifest(folder: Folder, prefix: str) -> Manifest:
    label = f"{folder.label}/{prefix}".rstrip("/")
    file = folder.find(prefix + MANIFEST)
    if file is None and folder.find(prefix + UNFINISHED) is not None:
        raise LatentsError(
            f"{label} is unfinished: its writer is still running, or was stopped. Wait for it, or run it again."
        )
    if file is None:
        folder.raise_refusal()
        raise LatentsError(
            f"{label} has no {MANIFEST}, which lists its shards and says how their bytes make rows. "
            "Copy the manifest too, or write the dataset again."
        )
    if file.size > _LARGEST_MANIFEST:
        raise LatentsError(f"{file.label} has {file.size:,} bytes, too many for a manifest. Restore it.")
    return parse_manifest(file.read_index(), file.label)


def _check_present(folder: Folder, part: _Part) -> None:
    """An object store is asked for one listing, and not about each shard."""
    if not folder.can_list():
        return
    listed = set() if isinstance(folder, LocalFolder) else set(folder.children(part.prefix)[1])
    for shard in part.shards:
        if shard.file not in listed:
            folder.file(part.prefix + shard.file, shard.size)


def _skipped_inputs(parts: Sequence[_Part]) -> Ints:
    """The skipped inputs, numbered through all the shards. One between two shards counts with the earlier one."""
    found = [np.empty(0, np.int64)]
    inputs_before = 0
    for _, manifest, shards in parts:
        skipped = np.array(sorted(manifest.skipped), np.int64)
        edges = [0, *(shard.first_row for shard in manifest.shards[1:]), manifest.inputs]
        places = {shard.file: place for place, shard in enumerate(manifest.shards)}
        for shard in shards:
            place = places[shard.file]
            start, stop = edges[place : place + 2]
            if stop - start > shard.rows:
                first, last = np.searchsorted(skipped, [start, stop])
                found.append(skipped[first:last] - start + inputs_before)
            inputs_before += stop - start
    return np.concatenate(found)
