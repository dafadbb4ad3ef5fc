"""Tell stacked arrays from a row per file or member, where `layout` is not given.

Names, counts and shapes are hints. A layout is chosen if the hints speak for it alone, and otherwise the user is asked.
If the other layout fits the files too, the choice comes with a doubt: see `readings.py`.

Saved row orders depend on the choice, so it must not change for files that open today, nor depend on `fields`.
"""

import re
from collections.abc import Mapping, Sequence
from typing import TypeVar

from lightning_latents.errors import LatentsError
from lightning_latents.formats.arrays.blobs import MOST_FIELDS, Buffered
from lightning_latents.formats.arrays.layouts import hints
from lightning_latents.formats.arrays.layouts.hints import FEW, Arrays, are_alike, common_length
from lightning_latents.formats.arrays.layouts.readings import Readings
from lightning_latents.formats.arrays.parsers import zips
from lightning_latents.formats.arrays.readers import array_format
from lightning_latents.formats.arrays.stacking.mappable import read_arrays
from lightning_latents.formats.arrays.stacking.series import arrange
from lightning_latents.formats.base import FileLayout, spread
from lightning_latents.formats.chosen import ChosenFiles
from lightning_latents.formats.names import last_part, patterns_of, refuse_mixed_splits
from lightning_latents.formats.registry import FILE_FORMATS

_Item = TypeVar("_Item")

_PROBED_SHARDS = 8
_PROBED_MEMBERS = 128
_MOST_SERIES = 16  # More kinds of names, or more folders, are not fields.
_FIELD_IN_ZIP = re.compile(r"[^/0-9]+\.npy")


def choose_layout(files: ChosenFiles) -> tuple[FileLayout, str | None]:
    """The layout and, for "samples", the doubt. That of "stacked" has to wait until all headers have been read."""
    if len(files.names) == 1:
        return _layout_of_lone_file(files), None

    patterns = {pattern.lower() for pattern in set(files.patterns)}
    file_patterns = set(map(last_part, patterns))
    has_series = len(file_patterns) <= _MOST_SERIES
    if has_series and hints.mention_shards(file_patterns):
        return "stacked", None
    if files.location.names is None:
        # Only folders and numbered series can be splits. Other names are those of rows, and may hold any word.
        groups = sorted({name.rpartition("/")[0] for name in files.names})
        if has_series:
            groups += sorted(pattern for pattern in file_patterns if "#" in pattern)
        refuse_mixed_splits(files.location.label, groups, 'If they are classes, set layout="samples".')

    readings = _take_readings(files, may_be_series=has_series)
    # The names of folders count only if they hold the same files, and those could hold several rows.
    count_folders = len(patterns) < len(files.names) and max(map(common_length, readings.probes)) > 1
    names_pieces = has_series and hints.name_pieces(patterns if count_folders else file_patterns)
    layout = _layout_of_files(readings, len(file_patterns), names_pieces)
    return layout, readings.doubt(layout) if layout == "samples" else None


def _layout_of_files(readings: Readings, name_kinds: int, names_pieces: bool) -> FileLayout:
    """Where "stacked" is chosen although it does not fit, opening says what disagrees."""
    probes = readings.probes
    shard_count = readings.shard_count
    file_count = len(readings.files.names)
    folder_count = len({name.partition("/")[0] for name in readings.files.names if "/" in name})
    are_bare = shard_count != file_count or "" in probes[0]
    field_count = file_count if shard_count == 1 else name_kinds
    if are_bare and max(field_count, folder_count) > _MOST_SERIES and not names_pieces:
        return "samples"

    is_pair_of_fields = shard_count == 1 and file_count == 2
    if shard_count and hints.are_single(probes) and not is_pair_of_fields:
        for_samples = True
        for_stacked = False
    elif shard_count == 1:
        for_samples = 1 < folder_count < file_count
        for_stacked = not for_samples and hints.are_named_fields(probes[0])
    elif shard_count:
        are_classes = folder_count > 1 and hints.are_short(probes)
        for_samples = are_classes or hints.are_uneven(probes, file_count) or hints.have_channels(probes, file_count)
        for_stacked = names_pieces or hints.have_labels(probes, shard_count) or hints.end_shorter(probes)
    else:
        # Series that do not pair up, such as `cat_7` and `dog_3`, may be classes too.
        for_samples = (folder_count > 1 or file_count >= FEW) and hints.are_short(probes)
        for_stacked = names_pieces

    if for_samples and not for_stacked:
        if shard_count > 1 and readings.has_twins() and not are_alike(probes[0]):
            raise readings.undecided()
        return "samples"
    if for_samples == for_stacked and shard_count and all(map(common_length, probes)):
        raise readings.undecided()
    return "stacked"


def _layout_of_lone_file(files: ChosenFiles) -> FileLayout:
    """The arrays of a lone file are fields, unless they are many or numbered, and alike."""
    entry = array_format(files.format)
    if entry.has_one_array:
        return "stacked"
    file = files.location.folder.file(files.names[0])
    holds_any_files = FILE_FORMATS[files.format].as_arrays is not None
    if entry.is_zip and entry.has_scattered_headers:  # each member is an array, so its directory counts them
        blob = Buffered(file)
        if zips.count_members(blob) > (FEW if holds_any_files else MOST_FIELDS):
            return "samples"
        if holds_any_files and not all(map(_FIELD_IN_ZIP.fullmatch, zips.Archive(blob).members)):
            return "samples"
    arrays = read_arrays(files.format, file, files.location.cache, files.source.allow_pickle)
    keys = list(arrays)
    if entry.has_scattered_headers:
        arrays = {key: arrays[key] for key in _some(keys, _PROBED_MEMBERS)}

    is_series = len(keys) > 2 and len(set(patterns_of(keys))) == 1
    if not are_alike(arrays) or not (is_series or len(keys) >= FEW):
        return "stacked"
    if common_length(arrays) < 2 or len(keys) > MOST_FIELDS:
        return "samples"
    # The arrays that were not probed count as rows too.
    first = next(iter(arrays.values()))
    raise Readings(files, [{key: arrays.get(key, first) for key in keys}], 1).undecided()


def _take_readings(files: ChosenFiles, may_be_series: bool) -> Readings:
    """Read the headers of a few of many files."""
    names = files.names
    probes = _probe(files, [{"": name} for name in _some(names, _PROBED_SHARDS)])
    if not all(arrays.keys() == {""} for arrays in probes):
        return Readings(files, probes, len(names))
    try:
        shards = arrange(files.location, names) if may_be_series else []
    except LatentsError:
        shards = []
    if shards and len(shards) < len(names):
        probes = _probe(files, _some(shards, _PROBED_SHARDS))
    return Readings(files, probes, len(shards))


def _probe(files: ChosenFiles, shards: Sequence[Mapping[str, str]]) -> list[Arrays]:
    """A damaged file is passed over: it raises when it is read, which a selection may prevent."""
    probes = []
    errors = []
    for shard in shards:
        try:
            probes.append(_read_shard(files, shard))
        except LatentsError as error:
            errors.append(error)
    if not probes:
        raise errors[0]
    return probes


def _read_shard(files: ChosenFiles, shard: Mapping[str, str]) -> Arrays:
    location = files.location
    arrays = {}
    for field in _some(list(shard), _MOST_SERIES):
        file = location.folder.file(shard[field])
        for name, array in read_arrays(files.format, file, location.cache, files.source.allow_pickle).items():
            arrays[field or name] = array
    return arrays


def _some(items: Sequence[_Item], most: int) -> list[_Item]:
    return [items[place] for place in spread(len(items), most)]
