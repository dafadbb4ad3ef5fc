"""Choose the format and the layout of a source, and open it."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import cast

from lightning_latents.config import Choice, Field, Source
from lightning_latents.errors import LatentsError, examples, suggest, warn
from lightning_latents.formats.arrays import npy
from lightning_latents.formats.arrays.axes import doubt_ranks, refuse_lost_axis
from lightning_latents.formats.arrays.blobs import refuse_lfs_pointer
from lightning_latents.formats.arrays.layout import HOW_NAMES_COMBINE, choose_layout, doubt_stacked, refuse_records
from lightning_latents.formats.arrays.open import read_shards
from lightning_latents.formats.arrays.stacked import StackedTable
from lightning_latents.formats.base import Table
from lightning_latents.formats.indexed import indexed_format, refuse_deep_parts
from lightning_latents.formats.latents.table import has_manifest, is_own_file, open_manifest
from lightning_latents.formats.names import (
    FILE_FORMATS,
    ROW_FORMATS,
    format_of,
    is_series,
    pattern_of,
    refuse_mixed_splits,
    split_name,
)
from lightning_latents.formats.samples.archives import ArchiveTable
from lightning_latents.formats.samples.folder import FolderTable
from lightning_latents.formats.samples.index import LABEL
from lightning_latents.formats.samples.listing import Walk, make_listing, remember_listing, remembered_listing, walk
from lightning_latents.formats.samples.naming import in_natural_order
from lightning_latents.formats.saves import check_indexes, check_shard_counts
from lightning_latents.formats.strays import doubt_files, doubt_passed_over
from lightning_latents.formats.tables.text_table import is_text_table, open_text_table
from lightning_latents.formats.tokens.open import open_tokens
from lightning_latents.storage.files.base import LocalFolder
from lightning_latents.storage.files.links import refuse_broken_folder_links
from lightning_latents.storage.files.location import Location, find_location

FORMATS = ("latents", "mds", "litdata", *FILE_FORMATS, "csv", "jsonl")

_MAGICS = {npy.MAGIC: "npy", b"PAR1": "parquet", b"ARROW1": "arrow"}
_HUGGING_FACE_CACHE = re.compile(r"(?:^|/)cache-[0-9a-f]{16}(?:_[0-9]+_of_[0-9]+)?\.arrow$")
_REWRITE = "Save the rows with LatentWriter."
_WAYS_OUT = {
    **dict.fromkeys(["pkl", "pickle", "joblib"], f"Whole pickles are not read, since they can run code. {_REWRITE}"),
    **dict.fromkeys(["h5", "hdf5", "mdb", "zarr", "tfrecord"], f"That format is not read. {_REWRITE}"),
    **dict.fromkeys(["csv", "tsv", "jsonl", "ndjson"], "Give the table's file, or a glob of its files."),
}


def open_table(source: Source) -> Table:
    """The source's rows as they are stored, with a warning if the layout or the choice of files is in doubt."""
    table = _open_quietly(source)
    for doubt in filter(None, (table.layout_doubt, table.files_doubt)):
        warn(doubt)
    return table


def open_joined_table(source: Source, main: Table, by_position: bool) -> Table:
    """The other side of a join, which has no `layout` to set. It must match the rows of `main`, which settles that."""
    twin = replace(source, layout="stacked" if main.keys() is None else "samples")
    try:
        table: Table | None = _open_quietly(source)
    except LatentsError as error:
        table = _open_or_none(twin)
        if table is None:
            raise _for_join(error) from None
    if by_position and table.layout_doubt and table.layout != twin.layout:
        table = _open_or_none(twin) or table
    if table.files_doubt:
        warn(table.files_doubt)
    return table


def _open_or_none(source: Source) -> Table | None:
    try:
        return _open_quietly(source)
    except LatentsError:
        return None


def _for_join(error: LatentsError) -> LatentsError:
    if "layout=" not in str(error) and "format=" not in str(error):
        return error
    return LatentsError(
        f"{error} A Join has neither layout nor format: give it a glob, or files with the usual extension, in the "
        "layout of its source."
    )


def _open_quietly(source: Source) -> Table:
    if source.format is not None and source.format not in FORMATS:
        raise LatentsError(f"Unknown format {source.format!r}. {suggest(source.format, FORMATS)}")
    table = _open(find_location(source), source)
    if source.block_size is not None and table.format not in ("litdata", "tokens"):
        raise LatentsError(
            f"block_size={source.block_size} cuts a stream of tokens, but {table.label} holds whole rows "
            f"({table.format}). Remove block_size."
        )
    return table


def _open(location: Location, source: Source) -> Table:
    table: Table
    if source.block_size is None and (remembered := remembered_listing(location, source)):
        table = FolderTable(location.folder.label, remembered[0], source)
        table.layout_doubt, table.files_doubt = remembered[1]
        return table
    format = source.format or _format_with_index(location)
    if format == "latents":
        return open_manifest(location, source)
    if format == "mds":
        from lightning_latents.formats.mds import open_mds

        return open_mds(location, source)
    if format == "litdata":
        from lightning_latents.formats.litdata import open_litdata

        return open_litdata(location, source)
    if format in ("csv", "jsonl") or (format is None and is_text_table(location)):
        if not is_text_table(location):
            raise LatentsError(f"{location.label} is not a .csv, .tsv or .jsonl file. Give the files of the table.")
        return open_text_table(location)

    found = walk(location) if location.names is None else Walk(list(location.names))
    if not location.folder.is_remote:
        refuse_broken_folder_links(location.folder.label, found.names)
    if format is None and (own := tuple(filter(is_own_file, found.names))):
        return open_manifest(replace(location, names=own), source)  # It refuses the parent of datasets.
    if format is None and location.names is None:
        refuse_deep_parts(location.folder, found.names)
    format, names = _choose_files(location, found.names, format)
    if format == "arrow" and location.names is None:
        # `Dataset.map` and `shuffle` leave their results beside the shards, and the rows would come twice.
        names = [name for name in names if not _HUGGING_FACE_CACHE.search(name)] or names
    if source.format is None and format == "tokens" and indexed_format(replace(location, names=(names[0],))):
        raise LatentsError(
            f"{location.label} holds LitData chunks, such as {names[0]!r}. Give the folder of their index."
        )
    if isinstance(source.path, tuple):
        return _open_files(format, location, names, found, source)

    names = in_natural_order(names)
    table = _open_files(format, location, names, found, source)
    table.files_doubt = doubt_files(location, names, found.names, table)
    if source.format is None and table.files_doubt is None:
        others = [name for name in found.names if format_of(name) not in (None, format)]
        table.files_doubt = doubt_passed_over(location, names, others)
    if isinstance(table, FolderTable):
        remember_listing(location, source, found, table.listing, (table.layout_doubt, table.files_doubt))
    return table


def _format_with_index(location: Location) -> str | None:
    return "latents" if has_manifest(location) else indexed_format(location)


def _open_files(format: str, location: Location, names: Sequence[str], found: Walk, source: Source) -> Table:
    if len(set(names)) < len(names):
        repeated = [name for name, count in Counter(names).items() if count > 1]
        raise LatentsError(f"`path` lists {examples(repeated)} more than once. List each file once.")
    layout = source.layout
    if format == "tar" or (format == "zip" and len(names) > 1):
        layout = layout or "samples"
    elif format not in (*ROW_FORMATS, "zip") or source.block_size is not None:
        layout = layout or "stacked"
    wanted = list(_stored_names(source))
    doubt = None
    if layout is None:
        layout, doubt = choose_layout(format, location, names, source.allow_pickle, wanted)
    if format not in (*ROW_FORMATS, "zip") and layout != ("samples" if format == "tar" else "stacked"):
        raise LatentsError(
            f"{location.label} has the format {format!r}, which has no layout {layout!r}. Remove layout."
        )

    if layout == "samples" and format in ROW_FORMATS and (format == "npy" or len(names) > 1):
        rows = _open_file_per_row(format, location, names, found, source)
        # A label for each file proves that files are rows.
        rows.layout_doubt = None if LABEL in rows.listing.columns else doubt
        return rows
    if location.names is None:
        refuse_mixed_splits(location.label, names, "A glob that matches them all reads them as one.")
        check_indexes(location, names, found.names)
    if not isinstance(source.path, tuple):
        check_shard_counts(location, names)
    table: Table
    if layout == "samples":
        table = ArchiveTable(format, location, names, source)
        table.layout = None if format == "tar" else layout
        return table
    if format in ("parquet", "arrow"):
        from lightning_latents.formats.tables.columnar import ColumnarTable

        return ColumnarTable(format, location, names, wanted)
    if format == "tokens" or source.block_size is not None:
        declared = [field.dtype for name, field in _declared(source) if name == "tokens" and field.dtype]
        return open_tokens(format, location, names, source, declared)
    try:
        return _open_stacked(format, location, names, source)
    except LatentsError as error:
        # Series of bare arrays that do not fit together may be neither fields nor a row each.
        if 'layout="samples"' in str(error) and len(set(map(pattern_of, names))) > 1:
            raise LatentsError(f"{error} {HOW_NAMES_COMBINE}") from None
        raise


def _open_stacked(format: str, location: Location, names: Sequence[str], source: Source) -> Table:
    wanted = list(_stored_names(source))
    shards = read_shards(format, location, names, source.allow_pickle)
    if source.layout is None:
        refuse_records(shards[0])
    refuse_lost_axis(shards, wanted)
    table = StackedTable(format, location.label, shards, wanted)
    table.layout = "stacked"
    if source.layout is None:
        table.layout_doubt = doubt_ranks(shards, wanted) or doubt_stacked(location, names, shards, wanted)
    return table


def _open_file_per_row(
    format: str, location: Location, names: Sequence[str], found: Walk, source: Source
) -> FolderTable:
    if not isinstance(location.folder, LocalFolder):
        raise LatentsError(
            f"{location.label} has a file per row, which is read from a local folder only, without copy_to_cache: "
            "each row would cost a request. Copy it to a disk, or turn it into shards with `lightning-latents pack`."
        )
    extensions = sorted({split_name(name)[1] for name in names})
    if format_of(names[0]) != format:
        raise LatentsError(f"A file per row is known by its extension, and {names[0]!r} lacks .{format}. Rename them.")
    return FolderTable(location.folder.label, make_listing(location, source, found, format, extensions), source)


def _choose_files(location: Location, names: Sequence[str], format: str | None) -> tuple[str, list[str]]:
    """The format of the data and its files. A folder may hold statistics, notes and labels besides."""
    by_format: dict[str | None, list[str]] = {}
    for name in names:
        by_format.setdefault(format_of(name), []).append(name)
    others = by_format.pop(None, [])
    if format is not None:
        if format in by_format or location.names:
            return format, by_format.get(format) or list(names)
        raise LatentsError(
            f"{location.label} holds no {format} file, but {examples(sorted(names)) or 'nothing'}. "
            "Correct the path or the format, or name the files with a glob."
        )
    if not by_format:
        return _sniff(location, others), others

    candidates = {key: files for key, files in by_format.items() if is_series(files)} or by_format
    main = max(sorted(candidates, key=str), key=lambda key: len(candidates[key]))
    if len(candidates) > 1:
        stems = {name.partition(".")[0] for name in candidates[main]}
        if not all(key in ROW_FORMATS for key in candidates) or not all(
            name.partition(".")[0] in stems and len(stems) > 1 for files in candidates.values() for name in files
        ):
            counts = ", ".join(f"{len(files):,} {key} (such as {min(files)!r})" for key, files in candidates.items())
            raise LatentsError(
                f"{location.label} holds files of several formats: {counts}. Choose with format= or a glob."
            )
    return str(main), candidates[main]


def _sniff(location: Location, names: Sequence[str]) -> str:
    """The format of chosen files that have no known extension."""
    if location.names:
        refuse_lfs_pointer(file := location.folder.file(names[0]))
        head = file.read(0, 8)
        if format := next((format for magic, format in _MAGICS.items() if head.startswith(magic)), None):
            return format
    ways_out = filter(None, (_WAYS_OUT.get(split_name(name)[1]) for name in names))
    way_out = next(ways_out, "Correct the path, or set format=.")
    raise LatentsError(
        f"{location.label} holds no data in a known format, but {examples(sorted(names)) or 'nothing'}. {way_out} "
        f"The formats are {', '.join(FORMATS)}."
    )


def _declared(source: Source) -> Iterator[tuple[str, Field]]:
    """Each stored name that `fields` mentions."""
    for output, field in cast(dict[str, Field | Choice], source.fields or {}).items():
        for option in [field] if isinstance(field, Field) else cast(Sequence[Field], field.options):
            for name in option.name if isinstance(option.name, tuple) else [option.name]:
                yield output if name is None else str(name), option


def _stored_names(source: Source) -> Iterator[str]:
    return (name for name, _ in _declared(source))
