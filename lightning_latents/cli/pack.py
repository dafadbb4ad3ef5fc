"""`lightning-latents pack`: write the selected rows of any source, with its joins, as our format or as LitData."""

import argparse
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from lightning_latents.arrays import Ints
from lightning_latents.cli.output import show
from lightning_latents.cli.pieces import object_bytes
from lightning_latents.cli.progress import progress
from lightning_latents.cli.sources import add_source_arguments, only_source, sources_from
from lightning_latents.config import Field
from lightning_latents.config.secrets import is_url
from lightning_latents.config.values import plain
from lightning_latents.dataset.batch.chunk import Chunk
from lightning_latents.dataset.batch.form import BatchForm
from lightning_latents.dataset.digests import digest_texts
from lightning_latents.dataset.fields.declared import Fields, map_options, options_of, stored_names
from lightning_latents.dataset.fields.field import ValueType
from lightning_latents.dataset.fields.reader import SourceReader
from lightning_latents.dataset.fields.schema import settle_outputs
from lightning_latents.dataset.join.joined import JoinedTable
from lightning_latents.dataset.select.pieces import Pieces
from lightning_latents.dataset.select.skipped import AllRowsBut
from lightning_latents.dataset.source import OpenSource, open_source
from lightning_latents.dataset.views import View, identity, main_table
from lightning_latents.errors import BadRow, LatentsError, examples
from lightning_latents.formats.base import StoredField
from lightning_latents.formats.latents.array_lists import ArrayLists
from lightning_latents.formats.latents.table import INPUT
from lightning_latents.order.selection import Run
from lightning_latents.storage.remote.urls import split_url
from lightning_latents.writing.columns import JsonRows, ListRows
from lightning_latents.writing.litdata import LitDataWriter
from lightning_latents.writing.records import Progress
from lightning_latents.writing.shards import DEFAULT_SHARD_SIZE
from lightning_latents.writing.writer import LatentWriter

_SAMPLED_OBJECTS = 64


class _ResumingWriter(LatentWriter):
    """Goes on after the shards that a run stored from the very same source, and otherwise starts afresh."""

    def __init__(self, path: str, source: OpenSource, **options: Any) -> None:
        super().__init__(path, **options)
        files = identity(source.table, stored_names(source.fields))
        self._skipped = _skipped_inputs(source)
        self._reason = f"skipped before {source.name} was packed"
        self._source = digest_texts([files, source.selection_digest, ascii(source.fields), str(self._skipped.tolist())])
        self._inputs = AllRowsBut(source.selection.count + len(self._skipped) + 1, self._skipped)

    @property
    def rows(self) -> int:
        """The stored rows, without the skipped inputs."""
        return self._rows - int(np.searchsorted(self._skipped, self._rows))

    def _number(self, count: int) -> tuple[Sequence[int], Mapping[int, str]]:
        if not len(self._skipped):
            return super()._number(count)
        *rows, following = self._inputs.rows(np.arange(self.rows, self.rows + count + 1)).tolist()
        first, last = np.searchsorted(self._skipped, [self._rows, following])
        return rows, dict.fromkeys(self._skipped[first:last].tolist(), self._reason)

    def _begin(self) -> Progress:
        return self._folder.begin(None, Progress.before_first_gap, self._source)


def _skipped_inputs(source: OpenSource) -> Ints:
    """The inputs that the source's writer or that of a join skipped. A copy that forgot them would join out of line.

    There are none if the user has chosen or cut the rows, since those are then a new input.
    """
    left_out = np.empty(0, np.int64)
    table = source.table
    while isinstance(table, View):
        if isinstance(table, JoinedTable):
            left_out = np.union1d(left_out, table.match.skipped_rows)
        table = table.inner
    main = main_table(source.table)
    if not source.selection.count + len(left_out) == source.table.rows == main.rows:
        return left_out[:0]
    inputs = AllRowsBut(main.rows + len(main.skipped_inputs), main.skipped_inputs)
    return np.union1d(main.skipped_inputs, inputs.rows(left_out))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    add = parser.add_argument
    add("output", metavar="OUTPUT", help="the folder or URL to write")
    add("--to", choices=["latents", "litdata"], default="latents", help="the format to write (default: %(default)s)")
    add("--shard-size", default=DEFAULT_SHARD_SIZE, metavar="SIZE", help="the data in a shard (default: %(default)s)")
    add("--provenance", metavar="JSON", help='added to that of the source, such as \'{"encoder": "sd-vae-ft-ema"}\'')
    add("--allow-nonfinite", action="store_true", help="store NaN and infinity, which are refused by default")
    add("--overwrite", action="store_true", help="replace the dataset in OUTPUT")


def run(args: argparse.Namespace) -> int:
    provenance = _parse_provenance(args.provenance)
    if provenance and args.to == "litdata":
        raise LatentsError("LitData has no place for a provenance. Leave out --provenance, or --to litdata.")
    config = only_source(sources_from(args), "a folder holds one, and records no weights")
    source = open_source(config).without_skipped()
    notes = _left_out(source, args.to) if config.fields is None else []
    _refuse_own_folder(source, args.output)
    reader = _with_storable_objects(
        replace(source, fields=_without_choices(_without_crops(source.fields, notes), notes)), notes
    )
    outputs = settle_outputs([reader])

    try:
        with _writer(args, reader.source, {**(source.table.provenance or {}), **provenance}, notes) as writer:
            _copy_rows(reader, outputs, writer)
    except LatentsError as error:
        # The writer's advice names its own arguments.
        message = str(error).replace("overwrite=True", "--overwrite")
        message = message.replace("allow_nonfinite=True", "--allow-nonfinite")
        raise LatentsError(*message.split("\n")) from error
    show([*notes, f"Wrote {source.selection.count:,} rows to {args.output}."])
    return 0


def _writer(
    args: argparse.Namespace, source: OpenSource, provenance: Mapping[str, Any], notes: list[str]
) -> LatentWriter | LitDataWriter:
    options = {"shard_size": args.shard_size, "allow_nonfinite": args.allow_nonfinite, "overwrite": args.overwrite}
    if args.to == "litdata":
        return LitDataWriter(args.output, note=notes.append, **options)
    if is_url(args.output):
        options["storage_options"] = source.config.storage_options
    return _ResumingWriter(args.output, source, provenance=provenance, **options)


def _copy_rows(reader: SourceReader, outputs: Mapping[str, ValueType], writer: LatentWriter | LitDataWriter) -> None:
    source = reader.source
    kinds = {name: _rows_class(reader, name) for name in outputs if reader.types[name].kind == "object"}
    left = Run(source.selection, writer.rows, source.selection.count)
    pieces = Pieces(left)
    with progress("Packing", left.count) as advance:
        for rows in pieces:
            form = BatchForm.single(len(rows), pad_longest=False)
            batch = Chunk([reader], outputs, np.zeros_like(rows), rows, None, form).batch(0)
            pieces.saw(sum(map(_size, batch.values())))
            try:
                writer.write(batch | {name: kind(batch[name]) for name, kind in kinds.items()})
            except BadRow as bad:
                # The user knows a row by its number in the source, and not in the output.
                (row,) = source.selection.rows(np.array([bad.row])).tolist()
                raise LatentsError(f"Field {bad.field!r} of {source.describe(row)} {bad.problem}.") from None
            advance(len(rows))


def _parse_provenance(text: str | None) -> Mapping[str, Any]:
    try:
        provenance = json.loads(text or "{}")
    except (ValueError, RecursionError):
        provenance = None
    if not isinstance(provenance, dict):
        raise LatentsError(f'--provenance takes a JSON object, such as \'{{"encoder": "vae"}}\', not {text!r:.80}.')
    return provenance


def _left_out(source: OpenSource, to: str) -> list[str]:
    """Notes on the fields that are not read by default. People delete the source afterwards, so they must know."""
    read = set(stored_names(source.fields))
    if to == "latents" and len(_skipped_inputs(source)):
        read.add(INPUT)  # the output's manifest gives it
    others = {name: field for name, field in source.table.fields.items() if name not in read}
    pickled = [name for name, field in others.items() if field.pickled]
    optional = [name for name, field in others.items() if not field.pickled]
    notes = []
    if pickled:
        notes.append(f"Not packed: {examples(pickled, 30)}. Pickled fields need --allow-pickle.")
    if optional:
        notes.append(f"Not packed: {examples(optional, 30)}. To keep such a field, name it in --fields.")
    if "_key" in optional:
        notes.append("Without '_key', a table that is joined to the output is matched by position.")
    return notes


def _refuse_own_folder(source: OpenSource, output: str) -> None:
    target = Path(os.path.expanduser(output))
    root = Path(source.table.label)
    if is_url(output):
        files = [file.label for files in source.table.file_sets() for file in files.files]
        folder = "{}/{}".format(*split_url(output)).rstrip("/")
        if folder.startswith(f"{source.table.label}/") or folder in map(os.path.dirname, files):
            raise LatentsError(f"{output} lies in the source's folder, which is never changed. Choose one beside it.")
        return
    if root.is_dir() and root.resolve() in target.resolve().parents:
        raise LatentsError(f"{output} lies inside the source's folder, which is never changed. Choose one beside it.")
    if target.is_dir() and any(map(target.samefile, _folders_of(source))):
        raise LatentsError(f"{output} holds files of the source, which are never changed. Choose another folder.")


def _folders_of(source: OpenSource) -> list[str]:
    """The local folders that hold the source's files. For a link, both its own folder and that of its target."""
    paths = {source.table.label}
    for files in source.table.file_sets():
        paths.update(file.label for file in files.files)
    paths |= {os.path.realpath(path) for path in paths if os.path.islink(path)}
    folders = {source.table.label, *map(os.path.dirname, paths)}
    return list(filter(os.path.isdir, folders))


def _without_crops(fields: Fields, notes: list[str]) -> Fields:
    """The fields whole, since a stored part would never change. Padding was meant for the part."""
    cropped = {name: field for name, field in fields.items() if options_of(field)[0].crop}
    notes.extend(f"{name!r} has a crop, but is stored whole." for name in cropped)
    uncrop = partial(replace, crop=None, pad=None)
    return fields | {name: map_options(field, uncrop) for name, field in cropped.items()}


def _without_choices(fields: Fields, notes: list[str]) -> Fields:
    """The fields with each `Choice` replaced by all its variants, since a stored draw would never change."""
    result: Fields = {name: field for name, field in fields.items() if isinstance(field, Field)}
    for name, field in fields.items():
        if isinstance(field, Field):
            continue
        variant_names = []
        for number, option in enumerate(options_of(field)):
            has_free_name = isinstance(option.name, str) and result.get(option.name, option) == option
            variant_name = str(option.name) if has_free_name else f"{name}.{number}"
            result[variant_name] = replace(option, pad=None)
            variant_names.append(variant_name)
        listed = ", ".join(map(repr, variant_names))
        notes.append(f"{name!r} is a Choice, so all its variants are stored, in {listed}.")
    return result


def _with_storable_objects(source: OpenSource, notes: list[str]) -> SourceReader:
    """A reader for which objects that JSON cannot hold, such as images, keep the bytes that they have in the source."""
    reader = SourceReader(source)
    table = View(source.table)
    for name in reader.types:
        if reader.types[name].kind != "object" or _rows_class(reader, name) is ListRows:
            continue
        (sample,) = reader.variants(name, reader.sample[:_SAMPLED_OBJECTS])
        unfit = [value for value in cast(Any, sample) if not _is_json(value)]
        if unfit:
            table.fields = {**table.fields, reader.stored_names(name)[0]: StoredField("bytes")}
            notes.append(f"{name!r} holds {type(unfit[0]).__name__} values, so it is stored as its bytes, undecoded.")
    return SourceReader(replace(source, table=table))


def _rows_class(reader: SourceReader, name: str) -> type[list[Any]]:
    """How a field of objects is given to the writer."""
    stored = reader.source.table.fields[reader.stored_names(name)[0]]
    return ListRows if isinstance(stored.decode, ArrayLists) else JsonRows


def _is_json(value: object) -> bool:
    """Whether a value comes back from JSON as it went in."""
    try:
        return repr(json.loads(json.dumps(plain(value)))) == repr(plain(value))
    except (TypeError, ValueError, RecursionError):
        return False


def _size(rows: torch.Tensor | list[Any]) -> int:
    if isinstance(rows, torch.Tensor):
        return rows.nbytes
    if isinstance(rows[0], torch.Tensor):
        return sum(row.nbytes for row in rows)
    return object_bytes(rows)
