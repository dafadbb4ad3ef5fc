"""Choose the files that hold the data. A folder may hold statistics, notes and labels besides."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from lightning_latents.config import Field, Source
from lightning_latents.config.fields import declared_names
from lightning_latents.errors import LatentsError, examples
from lightning_latents.formats.arrays.blobs import refuse_lfs_pointer
from lightning_latents.formats.arrays.parsers import magics
from lightning_latents.formats.names import (
    OWN_SOURCES,
    format_of,
    is_series,
    patterns_of,
    refuse_mixed_splits,
    split_name,
)
from lightning_latents.formats.registry import ARRAY_FORMATS, FILE_FORMATS, FORMATS, PATH_EXTENSIONS
from lightning_latents.formats.samples.folders.listing import Walk
from lightning_latents.formats.samples.naming import in_natural_order
from lightning_latents.formats.saves import check_indexes, check_shard_counts, without_hugging_face_caches
from lightning_latents.lazy import cached_property
from lightning_latents.storage.files.location import Location

_REWRITE = "Save the rows with LatentWriter."
_WRAP = "Give a map-style dataset that reads it in place of the path, or save its rows with LatentWriter."
_ADVICE_BY_EXTENSION = {
    **dict.fromkeys(["pkl", "pickle", "joblib"], f"Whole pickles are not read, since they can run code. {_REWRITE}"),
    **dict.fromkeys(["mdb", "zarr", "tfrecord"], f"That format is not read. {_WRAP}"),
    **dict.fromkeys(PATH_EXTENSIONS, "Give the table's file, or a glob of its files."),
}
_MAGIC_BYTES = 64


@dataclass(frozen=True)
class ChosenFiles:
    """The files of one format that a source's path leads to. The opener of a `FileFormat` is given these."""

    format: str
    location: Location
    names: Sequence[str]  # in the order of their rows
    found: Walk  # everything that the path leads to, in any format
    source: Source

    @property
    def are_listed(self) -> bool:
        """Whether the path is a list of files, which is taken at its word."""
        return isinstance(self.source.path, tuple)

    @cached_property
    def stems(self) -> list[str]:
        """The names without their extensions."""
        return [split_name(name)[0] for name in self.names]

    @cached_property
    def patterns(self) -> list[str]:
        """The stems with "#" for each number. Most folders have only a few different ones."""
        return patterns_of(self.stems)

    def as_shards(self) -> Sequence[str]:
        """The names, after checking that they are the shards of one split and of one whole save."""
        if self.location.names is None:
            # Series of bare arrays would become fields of each other's rows.
            may_be_bare = self.format in ARRAY_FORMATS
            way_out = OWN_SOURCES if may_be_bare else "A glob that matches them all reads them as one."
            refuse_mixed_splits(self.location.label, self.names, way_out)
            check_indexes(self.location, self.names, self.found.names)
        if not self.are_listed:
            check_shard_counts(self.location, self.names)
        return self.names

    def wanted(self) -> list[str]:
        """The stored fields that `Source.fields` names."""
        return [name for name, _ in self.declared()]

    def declared(self) -> Iterator[tuple[str, Field]]:
        """Each stored field that `Source.fields` names, with what it says about it."""
        return declared_names(self.source.fields)


def choose_files(location: Location, found: Walk, source: Source) -> ChosenFiles:
    """The files of `source.format` among those that were found or, if it is not given, those of the main format."""
    by_format: dict[str, list[str]] = {}
    for name in found.names:
        format = format_of(name)
        if format is not None:
            by_format.setdefault(format, []).append(name)

    if source.format is not None:
        format = source.format
    elif by_format:
        others = {format: names for format, names in by_format.items() if not FILE_FORMATS[format].gives_way}
        format = _main_format(location, others or by_format)
    else:
        format = _format_by_magic(location, found.names)
    spare = _spare_files(format, found.names)
    takes_all = source.format is not None and location.names is not None
    if spare and not takes_all:
        by_format.setdefault(format, spare)
    if format not in by_format and not location.names:
        raise LatentsError(
            f"{location.label} holds no {format} file, but {examples(sorted(found.names)) or 'nothing'}. "
            "Correct the path or the format. Files with another extension are read if the path is a glob of them."
        )

    names = by_format.get(format, found.names)
    if location.names is None:
        names = without_hugging_face_caches(names)
    if isinstance(source.path, tuple):
        _refuse_repeats(names)
    else:
        names = in_natural_order(names)
    return ChosenFiles(format, location, names, found, source)


def _spare_files(format: str, names: Sequence[str]) -> list[str]:
    """The files with the first of the format's spare extensions that any has."""
    for extension in FILE_FORMATS[format].spare_extensions:
        spare = [name for name in names if split_name(name)[1] == extension]
        if spare:
            return spare
    return []


def _main_format(location: Location, by_format: Mapping[str, Sequence[str]]) -> str:
    """The only format that has a series of files, unless the others are more fields of the same rows."""
    candidates = {format: names for format, names in by_format.items() if is_series(names)} or by_format
    main = max(sorted(candidates), key=lambda format: len(candidates[format]))
    if len(candidates) > 1 and not _share_rows(candidates, main):
        counts = [f"{len(names):,} {format} (such as {min(names)!r})" for format, names in candidates.items()]
        raise LatentsError(
            f"{location.label} holds files of several formats: {', '.join(counts)}. Choose with format= or a glob."
        )
    return main


def _share_rows(by_format: Mapping[str, Sequence[str]], main: str) -> bool:
    """Whether each file belongs to a row of the main format, as `7.pt` does to `7.npy`."""
    keys = {name.partition(".")[0] for name in by_format[main]}
    all_keys = {name.partition(".")[0] for names in by_format.values() for name in names}
    return len(keys) > 1 and keys == all_keys and all(format in ARRAY_FORMATS for format in by_format)


def _format_by_magic(location: Location, names: Sequence[str]) -> str:
    """The format of files that have no known extension. Only files that the path names are looked into."""
    if _spare_files("tokens", names):
        return "tokens"
    if location.names:
        file = location.folder.file(names[0])
        refuse_lfs_pointer(file)
        head = file.read(0, _MAGIC_BYTES)
        for format, entry in FILE_FORMATS.items():
            if entry.magic and head.startswith(entry.magic):
                return format

    extensions = (split_name(name)[1] for name in names)
    by_extension = next(filter(None, map(_ADVICE_BY_EXTENSION.get, extensions)), None)
    advice = _advise_by_content(location, names) or by_extension or "Correct the path, or set format=."
    raise LatentsError(
        f"{location.label} holds no data in a known format, but {examples(sorted(names)) or 'nothing'}. {advice} "
        f"The formats are {', '.join(FORMATS)}."
    )


def _advise_by_content(location: Location, names: Sequence[str]) -> str | None:
    """What to do about the first file, if its first bytes tell."""
    if not names:
        return None
    name = min(names)
    try:
        format = magics.format_by_content(location.folder.file(name))
    except LatentsError:
        return None
    if format in magics.COMPRESSIONS:
        return f"{name!r} is compressed with {format}: decompress it."
    is_archive = format in FILE_FORMATS and FILE_FORMATS[format].as_arrays is not None
    if format is None or is_archive:  # Spreadsheets and much else are zips too.
        return None
    return f'{name!r} is in the format {format!r}: give it, or a glob, as the path, and set format="{format}".'


def _refuse_repeats(names: Sequence[str]) -> None:
    repeated = [name for name, count in Counter(names).items() if count > 1]
    if repeated:
        raise LatentsError(f"`path` lists {examples(repeated)} more than once. List each file once.")


def holds_streams(source: Source) -> bool:
    """Whether its files are cut into blocks or documents, and so are not rows."""
    return source.block_size is not None or source.documents is not None
