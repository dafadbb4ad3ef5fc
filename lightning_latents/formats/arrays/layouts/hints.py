"""What names and shapes suggest about a layout. None of it is proof.

A *pattern* is a file's name with "#" for each number. A *probe* holds the arrays of what would be one shard.
"""

import math
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from lightning_latents.formats.arrays.stored import StoredArray
from lightning_latents.formats.names import last_part, pattern_of, split_name

Arrays = Mapping[str, StoredArray]

FEW = 8  # Fewer files or members are hardly a dataset's rows.

_MOST_CHANNELS = 32
_SHORT_AXIS = 128  # Shards are longer.
_SHARD_WORD = re.compile(r"(?<![a-z])shard|#-of-#")
_SHARD_NUMBER = re.compile(r"(?:(?<![a-z])shards?[-_. ]?#|^[^#]*#[-_]of[-_]#)[^#]*$")
_PIECE = re.compile(r"(?<![a-z])(shard|part|chunk|rank|batch)s?[-_. ]?#")
_WRITER_COUNTER = re.compile(
    r"(?<![a-z])(?:shard|part|chunk|rank|batch|node|gpu|worker|proc|process|epoch)s?[-_. ]?[0-9]+|[0-9]+[-_]of[-_]"
)


def mention_shards(patterns: Collection[str]) -> bool:
    return any(map(_SHARD_WORD.search, patterns))


def number_shards(names: Collection[str]) -> bool:
    """Whether the names count shards, as `shard_3` and `00003-of-00008` do, and no rows, as `img3_shard0` may."""
    patterns = set(map(pattern_of, names))
    if not all(_SHARD_NUMBER.search(_numbered_part(pattern).lower()) for pattern in patterns):
        return False
    uncounted = {_WRITER_COUNTER.sub("", last_part(split_name(name)[0]).lower()) for name in names}
    return len(uncounted) < FEW * len(patterns)


def name_pieces(patterns: Collection[str]) -> bool:
    """Whether every file is numbered as a piece of something, like `batch_3.npy` and `rank_3/latents.npy`."""
    return all(_PIECE.search(_numbered_part(pattern)) for pattern in patterns)


def _numbered_part(pattern: str) -> str:
    """The file's own name or, if that has no number, the name of the nearest folder that has one."""
    return last_part(pattern[: pattern.rfind("#") + 1])


def common_length(arrays: Arrays) -> int:
    """The rows that the stacked layout would give, or 0 if it does not fit."""
    lengths = {array.shape[0] for array in arrays.values() if array.shape}
    return lengths.pop() if len(lengths) == 1 else 0


def are_alike(arrays: Arrays) -> bool:
    """Whether the arrays could be rows of one field."""
    return len({(array.dtype, len(array.shape)) for array in arrays.values()}) <= 1


def kinds_repeat(arrays: Arrays) -> bool:
    """Whether the arrays could be the fields of several rows: each dtype and rank comes equally often, and not once."""
    counts = set(Counter((array.dtype, len(array.shape)) for array in arrays.values()).values())
    return len(counts) == 1 and counts != {1}


def fields_repeat(arrays: Arrays) -> bool:
    """Whether the arrays could be several sets of the same fields, by their dtypes and row shapes."""
    counts = Counter((array.dtype, array.shape[1:]) for array in arrays.values() if array.shape)
    return math.gcd(*counts.values()) > 1


def are_short(probes: Sequence[Arrays]) -> bool:
    return all(shape[0] <= _SHORT_AXIS for shape in _shapes(*probes) if shape)


def are_single(probes: Sequence[Arrays]) -> bool:
    return all(shape[:1] in ((), (1,)) for shape in _shapes(*probes))


def are_images_or_vectors(probes: Sequence[Arrays]) -> bool:
    """Whether all arrays are `(C, H, W)` with one `C`, or all are float vectors of one length."""
    if len(set(map(common_length, probes))) > 1:
        return False
    if all(len(shape) == 3 and shape[0] <= min(_MOST_CHANNELS, *shape[1:]) for shape in _shapes(*probes)):
        return True
    return all(len(array.shape) == 1 and "float" in array.dtype for arrays in probes for array in arrays.values())


def are_different_fields(probes: Sequence[Arrays]) -> bool:
    """For series that pair up. Class folders can repeat each other's file names too, but their arrays are alike."""
    shapes_are_fixed = len({_shapes(arrays) for arrays in probes}) == 1
    return not are_alike(probes[0]) or (shapes_are_fixed and len(set(_shapes(probes[0]))) > 1)


def speak_for_samples(probes: Sequence[Arrays], file_count: int, in_classes: bool) -> bool:
    lengths = set(map(common_length, probes))
    if are_single(probes):
        return True
    if file_count >= FEW and (lengths == {0} or are_images_or_vectors(probes)):
        return True
    has_single_value = () in _shapes(*probes)
    later_axes = {tuple(shape[1:] for shape in _shapes(arrays)) for arrays in probes}
    only_later_axes_vary = len(lengths) == 1 and len(later_axes) > 1
    return are_short(probes) and (in_classes or has_single_value or only_later_axes_vary or lengths == {0})


def speak_for_stacked(probes: Sequence[Arrays], shard_count: int, names_pieces: bool) -> bool:
    lengths = list(map(common_length, probes))
    if max(lengths) < 2:
        return names_pieces and not are_single(probes)
    ranks = set(map(len, _shapes(max(probes, key=common_length))))
    # Among many files, a vector beside a matrix is as likely a sequence's mask.
    has_labels = 1 in ranks and max(ranks) > (1 if shard_count < FEW else 2)
    has_shorter_last = len(lengths) > 3 and len(set(lengths[:-1])) == 1 and 0 < lengths[-1] < lengths[0]
    return names_pieces or has_labels or has_shorter_last


def _shapes(*probes: Arrays) -> tuple[tuple[int, ...], ...]:
    return tuple(array.shape for arrays in probes for array in arrays.values())
