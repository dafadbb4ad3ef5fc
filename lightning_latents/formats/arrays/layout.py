"""Tell stacked arrays from a row per file or member, where `layout` is not given.

Most files could be read in both ways. One is chosen only on evidence against the other, and otherwise the user is
asked. The choice looks at the names and at a few headers, and never at `fields`, on which no row order may depend.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Literal

from lightning_latents.errors import LatentsError, examples
from lightning_latents.formats.arrays import zips
from lightning_latents.formats.arrays.blobs import MOST_FIELDS, Buffered
from lightning_latents.formats.arrays.open import npz_array, read_arrays
from lightning_latents.formats.arrays.series import arrange, pattern_of
from lightning_latents.formats.arrays.stacked import StoredArray
from lightning_latents.formats.base import spread
from lightning_latents.formats.names import last_part, refuse_mixed_splits, split_name
from lightning_latents.formats.samples.naming import has_prefixes
from lightning_latents.formats.samples.values import npz_members
from lightning_latents.storage.files.location import Location

Layout = Literal["stacked", "samples"]
Arrays = Mapping[str, StoredArray]

_PROBES = 8
_FEW = 8  # files or members: fewer are hardly a dataset's rows
_MOST_SERIES = 16  # more kinds of names are not fields
_MOST_CHANNELS = 32
_SHORT_AXIS = 128  # shards are longer
_SHARD = re.compile(r"(?<![a-z])shard|#-of-#")
_LIST_ITEM = re.compile(r"(?<![^.])[0-9]+(?![^.])")
_DICT_ITEM = re.compile(r"^.+\.")
_PIECE = re.compile(r"(?<![a-z])(part|chunk|rank|batch)s?[-_. ]?#")


def choose_layout(format: str, location: Location, names: Sequence[str], allow_pickle: bool) -> Layout:
    """`names` are in natural order, or as the user listed them."""
    if len(names) == 1:
        return "stacked" if format == "npy" else _layout_of_members(format, location, names[0], allow_pickle)
    return _Files(format, location, names, allow_pickle).layout()


def refuse_records(arrays: Arrays) -> None:
    """Saved samples, such as `[{"latent": x, "label": 3}, ...]`, would be cut along each sample's first axis."""
    names = [name for name, array in arrays.items() if array.shape]
    # Where the lengths differ, the stacked reading says so itself.
    if not _length(arrays) or not (count := _count_records({name: arrays[name] for name in names})):
        return
    raise LatentsError(
        f"{arrays[names[0]].file.label} holds {examples(names, 4)}, which look like {count:,} separate samples. "
        f"Along the first axis they would be {_length(arrays):,} rows of {len(names):,} fields: set "
        'layout="stacked" if that is meant. Otherwise save one stacked tensor for each field, or write the samples '
        'with LatentWriter. A lone file with one array for each sample also opens with layout="samples".'
    )


def _count_records(arrays: Arrays) -> int:
    """How many like items of lists or of a dict hold all the arrays, or 0. A few bare ones are a tuple of fields."""
    for pattern, fewest in ((_LIST_ITEM, 3 if any("." in name for name in arrays) else _FEW), (_DICT_ITEM, _FEW)):
        records: dict[str | None, set[tuple[str, str, int]]] = {}
        for name, array in arrays.items():
            item = pattern.search(name)
            member = (pattern.sub("", name, count=1), array.dtype, len(array.shape))
            records.setdefault(item[0] if item else None, set()).add(member)
        if None not in records and len(records) >= fewest and len(set(map(frozenset, records.values()))) == 1:
            return len(records)
    return 0


class _Files:
    def __init__(self, format: str, location: Location, names: Sequence[str], allow_pickle: bool) -> None:
        self._format, self._location, self._names, self._allow_pickle = format, location, names, allow_pickle
        self._folders = sorted({name.partition("/")[0] for name in names if "/" in name})
        self._patterns = patterns = {last_part(pattern_of(name)).lower() for name in names}
        self._has_few_patterns = len(patterns) <= _MOST_SERIES
        self._says_shard = self._has_few_patterns and any(map(_SHARD.search, patterns))
        self._says_piece = self._has_few_patterns and all(map(_PIECE.search, patterns))

    def layout(self) -> Layout:
        if self._says_shard:
            return "stacked"
        if self._location.names is None:
            refuse_mixed_splits(self._location.label, self._groups(), 'If they are classes, set layout="samples".')
        shards = [{"": self._names[number]} for number in spread(len(self._names), _PROBES)]
        probes = self._probe(shards)
        if not all(arrays.keys() == {""} for arrays in probes):
            return self._weigh(probes, len(self._names))

        # Bare arrays are stacked only if their names form fields and shards.
        if not self._has_few_patterns or len(self._folders) > _MOST_SERIES:
            return "samples"
        try:
            shards = arrange(self._location, self._names)
        except LatentsError:
            is_short = _longest(probes) <= _SHORT_AXIS and not self._says_piece
            if is_short and (len(self._folders) > 1 or len(self._names) >= _FEW):
                return "samples"
            return "stacked"  # whose error says what is missing, and offers the other layout
        probes = self._probe([shards[number] for number in spread(len(shards), _PROBES)])
        if len(shards) == 1:
            return self._layout_of_one_shard(probes[0])
        layout = self._weigh(probes, len(shards))
        are_twins = layout == "samples" and _look_like_twins(probes)
        if are_twins and not has_prefixes([split_name(name)[0] for name in self._names]):
            raise LatentsError(
                f"{self._location.label} holds {examples(shards[0].values())} and so on, which look like the fields of "
                'one row. Give one series as the path and the others as join=. Or set layout="samples" if every file '
                'is a row, or layout="stacked" if every file holds rows.'
            )
        return layout

    def _groups(self) -> list[str]:
        """The folders, and the series of numbered files. Other names are those of rows, and may hold any word."""
        series = [pattern for pattern in self._patterns if "#" in pattern] if self._has_few_patterns else []
        return sorted({name.rpartition("/")[0] for name in self._names}) + sorted(series)

    def _probe(self, shards: Sequence[Mapping[str, str]]) -> list[Arrays]:
        """A damaged file is passed over: it raises when it is read, which a selection may prevent."""
        probes, errors = list[Arrays](), []
        for shard in shards:
            fields, arrays = list(shard), dict[str, StoredArray]()
            try:
                for field in (fields[place] for place in spread(len(fields), _MOST_SERIES)):
                    file = self._location.folder.file(shard[field])
                    found = read_arrays(self._format, file, self._location.cache, self._allow_pickle)
                    arrays |= {field or name: array for name, array in found.items()}
                probes.append(arrays)
            except LatentsError as error:
                errors.append(error)
        if not probes:
            raise errors[0]
        return probes

    def _layout_of_one_shard(self, arrays: Arrays) -> Layout:
        count = len(self._names)
        if count > _MOST_SERIES or 1 < len(self._folders) < count or (count > 2 and _all_single([arrays])):
            return "samples"
        if count > 2 and len({(array.dtype, array.shape) for array in arrays.values()}) == 1 and _length(arrays):
            raise _both_fit(self._location, arrays, f"{_length(arrays):,} rows of {count} fields", count)
        return "stacked"

    def _weigh(self, probes: Sequence[Arrays], shards: int) -> Layout:
        for_samples = _look_like_samples(probes, len(self._names), len(self._folders) > 1)
        if for_samples != (self._says_piece or _look_stacked(probes, shards)):
            return "samples" if for_samples else "stacked"
        if not all(map(_length, probes)):
            return "stacked"  # whose error says what disagrees, and offers the other layout
        raise _both_fit(self._location, probes[0], f"{_length(probes[0]):,} rows in that file", len(self._names))


def _length(arrays: Arrays) -> int:
    """The rows that the stacked reading would give, or 0 if it does not fit."""
    lengths = {array.shape[0] for array in arrays.values() if array.shape}
    return lengths.pop() if len(lengths) == 1 else 0


def _shapes(probes: Sequence[Arrays]) -> list[tuple[int, ...]]:
    return [array.shape for arrays in probes for array in arrays.values()]


def _longest(probes: Sequence[Arrays]) -> int:
    return max((shape[0] for shape in _shapes(probes) if shape), default=0)


def _all_single(probes: Sequence[Arrays]) -> bool:
    return all(shape[:1] in ((), (1,)) for shape in _shapes(probes))


def _has_single_value(probes: Sequence[Arrays]) -> bool:
    return () in _shapes(probes)


def _look_like_twins(probes: Sequence[Arrays]) -> bool:
    """Class folders can repeat each other's file names too, but their arrays are of one kind."""
    kinds = {(array.dtype, array.shape) for array in probes[0].values()}
    is_even = len({tuple(_shapes([arrays])) for arrays in probes}) == 1
    return len({(dtype, len(shape)) for dtype, shape in kinds}) > 1 or (len(kinds) > 1 and is_even)


def _look_like_samples(probes: Sequence[Arrays], files: int, in_classes: bool) -> bool:
    lengths, is_short = set(map(_length, probes)), _longest(probes) <= _SHORT_AXIS
    if _all_single(probes) or (lengths == {0} and (files >= _FEW or is_short)):
        return True
    row_shapes = {tuple(shape[1:] for shape in _shapes([arrays])) for arrays in probes}
    if is_short and (in_classes or _has_single_value(probes) or (len(lengths) == 1 and len(row_shapes) > 1)):
        return True
    is_image = all(len(shape) == 3 and shape[0] <= min(_MOST_CHANNELS, *shape[1:]) for shape in _shapes(probes))
    is_vector = all(len(a.shape) == 1 and "float" in a.dtype for arrays in probes for a in arrays.values())
    return files >= _FEW and len(lengths) == 1 and (is_image or is_vector)


def _look_stacked(probes: Sequence[Arrays], shards: int) -> bool:
    """A column of labels beside arrays, or full shards with a shorter last one."""
    lengths = list(map(_length, probes))
    if max(lengths) < 2:
        return False
    ranks = set(map(len, _shapes([probes[lengths.index(max(lengths))]])))
    has_labels = 1 in ranks and max(ranks) > (1 if shards < _FEW else 2)
    has_tail = len(lengths) > 3 and len(set(lengths[:-1])) == 1 and 0 < lengths[-1] < lengths[0]
    return has_labels or has_tail


def _layout_of_members(format: str, location: Location, name: str, allow_pickle: bool) -> Layout:
    file = location.folder.file(name)
    if format in ("npz", "zip"):
        blob = Buffered(file)
        if zips.count_members(blob) > (MOST_FIELDS if format == "npz" else _FEW):
            return "samples"
        if format == "zip" and not all(re.fullmatch(r"[^/0-9]+\.npy", own) for own in zips.read_members(blob)):
            return "samples"
        members = npz_members(blob)
        keys = list(members)
        chosen = [keys[place] for place in spread(len(keys), _SHORT_AXIS)]
        arrays = {key: npz_array(file, blob, members[key], location.cache, allow_pickle) for key in chosen}
    else:
        arrays = read_arrays(format, file, location.cache, allow_pickle)
        keys = list(arrays)
    is_series = len(keys) > 2 and len({pattern_of(f"{key}.npy") for key in keys}) == 1
    if len({(array.dtype, len(array.shape)) for array in arrays.values()}) > 1 or not (is_series or len(keys) >= _FEW):
        return "stacked"
    if _length(arrays) < 2 or len(keys) > MOST_FIELDS:
        return "samples"
    raise _both_fit(location, arrays, f"{_length(arrays):,} rows of {len(keys):,} fields", len(keys))


def _both_fit(location: Location, arrays: Arrays, stacked: str, count: int) -> LatentsError:
    array = next(array for array in arrays.values() if array.shape)
    return LatentsError(
        f"{location.label} can be read in two ways: {last_part(array.file.label)!r} holds an array of shape "
        f'{array.shape}. Set layout="stacked" for rows of shape {array.shape[1:]} along the first axis ({stacked}), '
        f'or layout="samples" for {count:,} rows of shape {array.shape}.'
    )
