"""Tell stacked arrays from a row per file or member, where `layout` is not given.

Names, counts and shapes are hints. A layout is chosen if the hints speak for it alone, and otherwise the user is asked.
If the other layout fits the files too, the choice comes with a doubt, which the user is warned of.

Saved row orders depend on the choice, so it must not change for files that open today, nor depend on `fields`.
"""

import posixpath
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from lightning_latents.errors import LatentsError, examples
from lightning_latents.formats.arrays.blobs import MOST_FIELDS, Buffered
from lightning_latents.formats.arrays.layouts import hints
from lightning_latents.formats.arrays.layouts.hints import FEW, Arrays, are_alike, common_length
from lightning_latents.formats.arrays.parsers import zips
from lightning_latents.formats.arrays.readers import array_format
from lightning_latents.formats.arrays.stacking.mappable import read_arrays
from lightning_latents.formats.arrays.stacking.series import arrange
from lightning_latents.formats.base import FileLayout, spread
from lightning_latents.formats.chosen import ChosenFiles
from lightning_latents.formats.names import OWN_SOURCES, last_part, pattern_of, refuse_mixed_splits, split_name
from lightning_latents.formats.registry import FILE_FORMATS
from lightning_latents.formats.samples.naming import has_prefixes
from lightning_latents.storage.files.location import Location

_Item = TypeVar("_Item")

HOW_NAMES_COMBINE = (
    'If several files make one row, set layout="samples", and either name them like 7.latent.npy and 7.label.npy, or '
    "give one folder as the path and the others as join=. If files with different names are shards of one field, name "
    "them like latent_shard0.npy and latent_shard1.npy."
)

_PROBED_SHARDS = 8
_PROBED_MEMBERS = 128
_MOST_SERIES = 16  # More kinds of names, or more folders, are not fields.
_FIELD_IN_ZIP = re.compile(r"[^/0-9]+\.npy")
_LIST_ITEM = re.compile(r"(?<![^.])[0-9]+(?![^.])")
_DICT_ITEM = re.compile(r"^.+\.")


@dataclass(frozen=True)
class Readings:
    """What some files would be in each layout, as far as a few of their headers tell."""

    location: Location
    names: Sequence[str]
    probes: Sequence[Arrays]  # the arrays of some of the shards that the stacked layout would have
    shard_count: int  # 0 if the names form no shards. Each probe is then one file.

    def doubt(self, chosen: FileLayout, wanted: Collection[str]) -> str | None:
        """A warning, unless the files or the `wanted` fields rule out the other layout."""
        readings = self
        if any(name in self.probes[0] for name in wanted):
            if self.shard_count == 1 and chosen == "stacked":
                return None  # As rows, the arrays would not have these names.
            if self._files_per_shard() == 1:
                probes = [{name: arrays[name] for name in wanted if name in arrays} for arrays in self.probes]
                readings = replace(self, probes=probes)
        if not readings._fits_both(chosen):
            return None
        reading = "stacked arrays" if chosen == "stacked" else "a row per file"
        return f"{self.location.label} is read as {reading}, which is a guess. {readings.describe()}"

    def doubt_fields(self, wanted: Collection[str]) -> str | None:
        """A warning, if series such as `coco/shard_0.npy` and `laion/shard_0.npy` may hold different rows."""
        first = self.probes[0]
        if self._files_per_shard() == 1 or any(name in first for name in wanted) or not hints.fields_repeat(first):
            return None
        return (
            f"{self.location.label} is read as {sum(map(common_length, self.probes)):,} rows with the fields "
            f"{examples(first)}, which is a guess: their dtypes and shapes repeat, so they may be separate sets of "
            f'rows. If they are fields, set layout="stacked" in its Source. {OWN_SOURCES}'
        )

    def undecided(self) -> LatentsError:
        return LatentsError(f"{self.location.label} can be read in two ways. {self.describe()}")

    def describe(self) -> str:
        """The rows that each layout gives, and how to get them."""
        arrays = max(self.probes, key=common_length)
        array = max(arrays.values(), key=lambda array: len(array.shape))
        settings = []
        if self.shard_count and common_length(arrays):
            settings.append(f'layout="stacked" for rows of shape {array.shape[1:]} ({self._stacked_rows()})')
        if not self.has_twins() or are_alike(arrays):
            settings.append(f'layout="samples" for {self._sample_count():,} rows of shape {array.shape}')

        sentences = [f"{last_part(array.file.label)!r} holds an array of shape {array.shape}."]
        if settings:
            sentences.append(f"In its Source, set {', or '.join(settings)}.")
        if self.shard_count != len(self.names) and len(self.names) > 1:
            sentences.append(HOW_NAMES_COMBINE)
        return " ".join(sentences)

    def _fits_both(self, chosen: FileLayout) -> bool:
        first = self.probes[0]
        if chosen == "samples" and self._has_twin_folders():
            return True
        if self.shard_count == 1 and chosen == "samples":
            return not hints.are_single(self.probes)
        if self.shard_count == 1:
            return hints.kinds_repeat(first) and (len(self.names) > 1 or are_alike(first))
        lengths = [common_length(arrays) for arrays in self.probes]
        # A first axis of 1 gives the same rows in both layouts. One file that cannot be stacked may just be damaged.
        if max(lengths) > 1 and (chosen == "stacked" or lengths.count(0) < 2):
            return True
        return self.has_twins() and are_alike(first)

    def _files_per_shard(self) -> int:
        return len(self.names) // self.shard_count if self.shard_count else 1

    def _has_prefixes(self) -> bool:
        return has_prefixes([split_name(name)[0] for name in self.names])

    def has_twins(self) -> bool:
        """Whether several series pair up, like `x/7.npy` and `y/7.npy`, which layout="samples" would not combine."""
        if self._files_per_shard() == 1 or self._has_prefixes():
            return False
        return self.shard_count > 1 or not are_alike(self.probes[0])

    def _has_twin_folders(self) -> bool:
        """Whether folders of bare arrays that form no one series all hold the same names."""
        parts = [name.partition("/") for name in self.names]
        folders = {folder for folder, _, _ in parts}
        inner_names = {inner for _, _, inner in parts}
        is_grid = len(folders) * len(inner_names) == len(self.names)
        return is_grid and 1 < len(folders) < len(self.names) != self.shard_count

    def _stacked_rows(self) -> str:
        lengths = [common_length(arrays) for arrays in self.probes]
        text = f"{sum(lengths) * self.shard_count // len(lengths):,} along the first axis"
        if len(lengths) < self.shard_count:
            text = f"about {text}"
        if len(self.probes[0]) > 1:
            text = f"{text}, with the fields {examples(self.probes[0], 3)}"
        return text

    def _sample_count(self) -> int:
        if len(self.names) == 1:
            return len(self.probes[0])
        if self._has_prefixes():
            return len({(posixpath.dirname(name), last_part(name).partition(".")[0]) for name in self.names})
        return len(self.names)


def choose_layout(files: ChosenFiles) -> tuple[FileLayout, str | None]:
    """The layout and, for "samples", the doubt. `doubt_stacked` gives the other's, once all headers have been read."""
    location = files.location
    names = files.names
    if len(names) == 1:
        if array_format(files.format).has_one_array:
            return "stacked", None
        return _layout_of_members(files.format, location, names[0], files.source.allow_pickle), None

    patterns = {pattern_of(name).lower() for name in names}
    file_patterns = set(map(last_part, patterns))
    has_series = len(file_patterns) <= _MOST_SERIES
    if has_series and hints.mention_shards(file_patterns):
        return "stacked", None
    if location.names is None:
        # Only folders and numbered series can be splits. Other names are those of rows, and may hold any word.
        groups = sorted({name.rpartition("/")[0] for name in names})
        if has_series:
            groups += sorted(pattern for pattern in file_patterns if "#" in pattern)
        refuse_mixed_splits(location.label, groups, 'If they are classes, set layout="samples".')

    prober = _Prober(files.format, location, files.source.allow_pickle)
    readings = prober.readings(names, may_be_series=has_series)
    # The names of folders count only if the files in them could hold several rows.
    may_hold_rows = max(map(common_length, readings.probes)) > 1
    names_pieces = has_series and hints.name_pieces(patterns if may_hold_rows else file_patterns)
    layout = _layout_of_files(readings, has_series, names_pieces)
    if layout == "stacked":
        return layout, None
    return layout, readings.doubt(layout, files.wanted())


def doubt_stacked(
    location: Location, names: Sequence[str], shards: Sequence[Arrays], wanted: Collection[str]
) -> str | None:
    """A warning, if these shards could as well be a row per file or member, or their fields be more rows."""
    readings = Readings(location, names, shards, len(shards))
    are_shards = hints.number_shards(names) and not hints.are_images_or_vectors(shards)
    doubt = None if are_shards else readings.doubt("stacked", wanted)
    return doubt or readings.doubt_fields(wanted)


def _layout_of_files(readings: Readings, has_series: bool, names_pieces: bool) -> FileLayout:
    """Where "stacked" is chosen although it does not fit, opening says what disagrees."""
    names = readings.names
    probes = readings.probes
    folder_count = len({name.partition("/")[0] for name in names if "/" in name})
    are_bare = readings.shard_count != len(names) or "" in probes[0]
    if are_bare and not names_pieces and (not has_series or folder_count > _MOST_SERIES):
        return "samples"
    if not readings.shard_count:
        are_many = folder_count > 1 or len(names) >= FEW
        return "samples" if are_many and hints.are_short(probes) and not names_pieces else "stacked"
    if readings.shard_count == 1:
        return _layout_of_one_shard(readings, folder_count)

    for_samples = hints.speak_for_samples(probes, len(names), in_classes=folder_count > 1)
    for_stacked = hints.speak_for_stacked(probes, readings.shard_count, names_pieces)
    if for_samples == for_stacked and all(map(common_length, probes)):
        raise readings.undecided()
    if for_stacked or not for_samples:
        return "stacked"
    if readings.has_twins() and hints.are_different_fields(probes):
        raise readings.undecided()
    return "samples"


def _layout_of_one_shard(readings: Readings, folder_count: int) -> FileLayout:
    """Bare arrays with no numbers in their names are fields, as `x.npy` and `y.npy` are, or else rows."""
    count = len(readings.names)
    arrays = readings.probes[0]
    if count > _MOST_SERIES or 1 < folder_count < count or (count > 2 and hints.are_single([arrays])):
        return "samples"
    if are_alike(arrays) and common_length(arrays):
        has_one_shape = len({array.shape for array in arrays.values()}) == 1
        if (count > 2 and has_one_shape) or (count >= FEW and hints.are_short([arrays])):
            raise readings.undecided()
    return "stacked"


@dataclass(frozen=True)
class _Prober:
    """Reads the headers of a few of many files."""

    format: str
    location: Location
    allow_pickle: bool

    def readings(self, names: Sequence[str], may_be_series: bool) -> Readings:
        probes = self._probe([{"": name} for name in _some(names, _PROBED_SHARDS)])
        if not all(arrays.keys() == {""} for arrays in probes):
            return Readings(self.location, names, probes, len(names))
        try:
            shards = arrange(self.location, names) if may_be_series else []
        except LatentsError:
            shards = []
        if shards and len(shards) < len(names):
            probes = self._probe(_some(shards, _PROBED_SHARDS))
        return Readings(self.location, names, probes, len(shards))

    def _probe(self, shards: Sequence[Mapping[str, str]]) -> list[Arrays]:
        """A damaged file is passed over: it raises when it is read, which a selection may prevent."""
        probes = []
        errors = []
        for shard in shards:
            try:
                probes.append(self._read_shard(shard))
            except LatentsError as error:
                errors.append(error)
        if not probes:
            raise errors[0]
        return probes

    def _read_shard(self, files: Mapping[str, str]) -> Arrays:
        arrays = {}
        for field in _some(list(files), _MOST_SERIES):
            file = self.location.folder.file(files[field])
            for name, array in read_arrays(self.format, file, self.location.cache, self.allow_pickle).items():
                arrays[field or name] = array
        return arrays


def _some(items: Sequence[_Item], most: int) -> list[_Item]:
    return [items[place] for place in spread(len(items), most)]


def _layout_of_members(format: str, location: Location, name: str, allow_pickle: bool) -> FileLayout:
    """The arrays of a lone file are fields, unless they are many or numbered, and alike."""
    file = location.folder.file(name)
    entry = array_format(format)
    holds_any_files = FILE_FORMATS[format].as_arrays is not None
    if entry.is_zip and entry.has_scattered_headers:  # each member is an array, so its directory counts them
        blob = Buffered(file)
        if zips.count_members(blob) > (FEW if holds_any_files else MOST_FIELDS):
            return "samples"
        if holds_any_files and not all(map(_FIELD_IN_ZIP.fullmatch, zips.Archive(blob).members)):
            return "samples"
    arrays = read_arrays(format, file, location.cache, allow_pickle)
    keys = list(arrays)
    if entry.has_scattered_headers:
        arrays = {key: arrays[key] for key in _some(keys, _PROBED_MEMBERS)}

    is_series = len(keys) > 2 and len({pattern_of(f"{key}.npy") for key in keys}) == 1
    if not are_alike(arrays) or not (is_series or len(keys) >= FEW):
        return "stacked"
    if common_length(arrays) < 2 or len(keys) > MOST_FIELDS:
        return "samples"
    # The arrays that were not probed count as rows too.
    first = next(iter(arrays.values()))
    raise Readings(location, [name], [{key: arrays.get(key, first) for key in keys}], 1).undecided()


def refuse_records(arrays: Arrays) -> None:
    """Saved samples, such as `[{"latent": x, "label": 3}, ...]`, would be cut along each sample's first axis."""
    length = common_length(arrays)
    arrays = {name: array for name, array in arrays.items() if array.shape}
    # Where the lengths differ, the stacked reading says so itself.
    count = _count_records(arrays) if length else 0
    if count:
        raise LatentsError(
            f"{next(iter(arrays.values())).file.label} holds {examples(arrays, 4)}, which look like {count:,} separate "
            f"samples. Along the first axis they would be {length:,} rows of {len(arrays):,} fields: set "
            'layout="stacked" if that is meant. Otherwise save one stacked tensor for each field, or write the samples '
            'with LatentWriter. A lone file with one array for each sample also opens with layout="samples".'
        )


def _count_records(arrays: Arrays) -> int:
    """How many like items of a list or a dict hold all the arrays, or 0. A few bare items are a tuple of fields."""
    is_nested = any("." in name for name in arrays)
    for item_pattern, fewest in ((_LIST_ITEM, 3 if is_nested else FEW), (_DICT_ITEM, FEW)):
        records: dict[str | None, set[tuple[str, str, int]]] = {}
        for name, array in arrays.items():
            item = item_pattern.search(name)
            member = (item_pattern.sub("", name, count=1), array.dtype, len(array.shape))
            records.setdefault(item[0] if item else None, set()).add(member)
        kinds = set(map(frozenset, records.values()))
        if None not in records and len(records) >= fewest and len(kinds) == 1:
            return len(records)
    return 0
