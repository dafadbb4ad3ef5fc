"""`lightning-latents pack`: write the selected rows of any source, with its joins, as our format or as LitData."""

import argparse
import json
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from lightning_latents.cli.pieces import object_bytes
from lightning_latents.cli.progress import progress
from lightning_latents.cli.sources import add_source_arguments, only_source, sources_from
from lightning_latents.config import Field
from lightning_latents.config.values import plain
from lightning_latents.dataset.batch.chunk import Chunk
from lightning_latents.dataset.fields.declared import Fields, options_of, stored_names
from lightning_latents.dataset.fields.reader import SourceReader
from lightning_latents.dataset.fields.schema import settle_outputs
from lightning_latents.dataset.select.pieces import Pieces
from lightning_latents.dataset.source import OpenSource, open_source
from lightning_latents.dataset.views import View
from lightning_latents.errors import LatentsError, examples
from lightning_latents.formats.base import StoredField
from lightning_latents.writing.columns import JsonRows, RowRefused
from lightning_latents.writing.litdata import LitDataWriter
from lightning_latents.writing.shards import DEFAULT_SHARD_SIZE
from lightning_latents.writing.writer import LatentWriter


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    add = parser.add_argument
    add("output", metavar="OUTPUT", help="the folder to write")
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
    source = open_source(config)
    notes = _left_out(source) if config.fields is None else []
    _refuse_own_folder(source, args.output)
    reader = _with_storable_objects(replace(source, fields=_without_choices(source.fields, notes)), notes)
    outputs = settle_outputs([reader])

    options = {"shard_size": args.shard_size, "allow_nonfinite": args.allow_nonfinite, "overwrite": args.overwrite}
    writer: LatentWriter | LitDataWriter
    if args.to == "litdata":
        writer = LitDataWriter(args.output, note=notes.append, **options)
    else:
        writer = LatentWriter(args.output, provenance={**(source.table.provenance or {}), **provenance}, **options)
    pieces = Pieces(source.selection)
    with writer, progress("Packing", source.selection.count) as advance:
        for rows in pieces:
            batch = Chunk([reader], outputs, np.zeros_like(rows), rows, None).batch(0, len(rows), pad_longest=False)
            pieces.saw(sum(map(_size, batch.values())))
            try:
                writer.write(batch | {name: JsonRows(batch[name]) for name in outputs if _holds_objects(reader, name)})
            except RowRefused as error:
                row = source.describe(int(source.selection.rows(np.array([error.row]))[0]))
                raise LatentsError(f"Field {error.field!r} of {row} {error.problem}.") from None
            advance(len(rows))
    print(*notes, f"Wrote {source.selection.count:,} rows to {args.output}.", sep="\n")
    return 0


def _parse_provenance(text: str | None) -> Mapping[str, Any]:
    try:
        provenance = json.loads(text or "{}")
    except (ValueError, RecursionError):
        provenance = None
    if not isinstance(provenance, dict):
        raise LatentsError(f'--provenance takes a JSON object, such as \'{{"encoder": "vae"}}\', not {text!r:.80}.')
    return provenance


def _left_out(source: OpenSource) -> list[str]:
    """People delete the source afterwards, so they must hear of what is not read by default."""
    read = set(stored_names(source.fields))
    others = {name: field for name, field in source.table.fields.items() if name not in read}
    notes = []
    if pickled := [name for name, field in others.items() if field.pickled]:
        notes.append(f"Not packed: {examples(pickled, 30)}. Pickled fields need --allow-pickle.")
    if optional := [name for name, field in others.items() if not field.pickled]:
        notes.append(f"Not packed: {examples(optional, 30)}. To keep such a field, name it in --fields.")
    if "_key" in optional:
        notes.append("Without '_key', a table that is joined to the output is matched by position.")
    return notes


def _refuse_own_folder(source: OpenSource, output: str) -> None:
    target, root = Path(output).expanduser(), Path(source.table.label)
    if root.is_dir() and root.resolve() in target.resolve().parents:
        raise LatentsError(f"{output} lies inside the source's folder, which is never changed. Choose one beside it.")
    if not target.is_dir():
        return
    labels = {file.label for files in source.table.file_sets() for file in files.files} | {source.table.label}
    # A file may be a link into the folder, or lie in it as a link to elsewhere.
    folders = {os.path.dirname(label) for label in labels} | {
        os.path.dirname(os.path.realpath(label)) for label in labels if os.path.islink(label)
    }
    if any(os.path.isdir(folder) and target.samefile(folder) for folder in folders | {source.table.label}):
        raise LatentsError(f"{output} holds files of the source, which are never changed. Choose another folder.")


def _without_choices(fields: Fields, notes: list[str]) -> Fields:
    """Every variant is stored, and not one draw of them."""
    result: Fields = {name: field for name, field in fields.items() if isinstance(field, Field)}
    for name, field in fields.items():
        if isinstance(field, Field):
            continue
        stored = []
        for number, option in enumerate(options_of(field)):
            is_free = isinstance(option.name, str) and result.get(option.name, option) == option
            stored.append(str(option.name) if is_free else f"{name}.{number}")
            result[stored[-1]] = replace(option, pad=None)
        notes.append(f"{name!r} is a Choice, so all its variants are stored, in {', '.join(map(repr, stored))}.")
    return result


def _with_storable_objects(source: OpenSource, notes: list[str]) -> SourceReader:
    """Objects that JSON cannot hold, such as images, keep the bytes that they have in the source."""
    reader, table = SourceReader(source), View(source.table)
    for name in (name for name in reader.types if _holds_objects(reader, name)):
        (sample,) = reader.variants(name, reader.sample[:64])
        if odd := [value for value in cast(Any, sample) if not _is_json(value)]:
            table.fields = {**table.fields, reader.stored_names(name)[0]: StoredField("bytes")}
            notes.append(f"{name!r} holds {type(odd[0]).__name__} values, so it is stored as its bytes, undecoded.")
    return SourceReader(replace(source, table=table))


def _holds_objects(reader: SourceReader, name: str) -> bool:
    return reader.types[name].kind == "object"


def _is_json(value: object) -> bool:
    try:
        return repr(json.loads(json.dumps(plain(value)))) == repr(plain(value))
    except (TypeError, ValueError, RecursionError):
        return False


def _size(rows: torch.Tensor | list[Any]) -> int:
    if isinstance(rows, torch.Tensor):
        return rows.nbytes
    return sum(row.nbytes for row in rows) if isinstance(rows[0], torch.Tensor) else object_bytes(rows)
