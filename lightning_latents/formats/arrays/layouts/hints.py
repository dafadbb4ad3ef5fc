"""What names and shapes suggest about a layout. None of it is proof.

A *pattern* is a file's name with "#" for each number. A *probe* holds the arrays of what would be one shard.
"""

import math
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from lightning_latents.formats.arrays.stored import StoredArray
from lightning_latents.formats.names import last_part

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


def number_shards(stems: Sequence[str], patterns: Collection[str]) -> bool:
    """Whether the names count shards, as `shard_3` and `00003-of-00008` do, and no rows, as `img3_shard0` may."""
    if not all(_SHARD_NUMBER.search(_numbered_part(pattern).lower()) for pattern in patterns):
        return False
    if all(pattern.count("#") == 1 for pattern in patterns):
        return True
    uncounted = {_WRITER_COUNTER.sub("", last_part(stem).lower()) for stem in stems}
    return len(uncounted) < FEW * len(patterns)


def name_pieces(patterns: Collection[str]) -> bool:
    """Whether every file is numbered as a piece of something, like `batch_3.npy` and `rank_3/latents.npy`."""
    return all(_PIECE.search(_numbered_part(pattern)) for pattern in patterns)


def _numbered_part(pattern: str) -> str:
    """The file's own name or, if that has no number, the name of the nearest folder that has one."""
    return last_part(pattern[: pattern.rfind("#") + 1])


def are_named_fields(arrays: Arrays) -> bool:
    """Whether bare arrays with no numbers in their names differ as fields do, or are just two, like `x` and `y`."""
    if len(arrays) < 3 or not are_alike(arrays):
        return True
    return len(set(_shapes(arrays))) > 1 and not (len(arrays) >= FEW and are_short([arrays]))


def have_labels(probes: Sequence[Arrays], shard_count: int) -> bool:
    """Whether a column lies beside larger arrays. Among many files, one beside a matrix is as likely a mask."""
    arrays = max(probes, key=common_length)
    ranks = set(map(len, _shapes(arrays)))
    return common_length(arrays) > 1 and 1 in ranks and max(ranks) > (1 if shard_count < FEW else 2)


def end_shorter(probes: Sequence[Arrays]) -> bool:
    """Whether all have one length but the last, which has the rest."""
    *full, last = map(common_length, probes)
    return len(full) > 2 and len(set(full)) == 1 and 0 < last < full[0]


def are_single(probes: Sequence[Arrays]) -> bool:
    """Whether every first axis is 1, so that both layouts give the same number of rows."""
    return all(shape[:1] in ((), (1,)) for shape in _shapes(*probes))


def are_uneven(probes: Sequence[Arrays], file_count: int) -> bool:
    """Whether the arrays of a file have no first axis in common. In a few long files that is more likely a mistake."""
    if are_short(probes) and () in _shapes(*probes):
        return True
    return not any(map(common_length, probes)) and (file_count >= FEW or are_short(probes))


def have_channels(probes: Sequence[Arrays], file_count: int) -> bool:
    """Whether all have one first axis, and it looks like that of an image, a vector or a spectrogram."""
    if len(set(map(common_length, probes))) > 1:
        return False
    later_axes = {tuple(shape[1:] for shape in _shapes(arrays)) for arrays in probes}
    return (len(later_axes) > 1 and are_short(probes)) or (file_count >= FEW and are_images_or_vectors(probes))


def are_images_or_vectors(probes: Sequence[Arrays]) -> bool:
    """Whether all arrays are `(C, H, W)` with one `C`, or all are float vectors of one length."""
    are_images = all(_is_image(array.shape) for arrays in probes for array in arrays.values())
    are_vectors = all(_is_vector(array) for arrays in probes for array in arrays.values())
    return (are_images or are_vectors) and len(set(map(common_length, probes))) == 1


def _is_image(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[0] <= min(_MOST_CHANNELS, *shape[1:])


def _is_vector(array: StoredArray) -> bool:
    return len(array.shape) == 1 and "float" in array.dtype


def are_short(probes: Sequence[Arrays]) -> bool:
    return all(shape[0] <= _SHORT_AXIS for shape in _shapes(*probes) if shape)


def common_length(arrays: Arrays) -> int:
    """The rows that the stacked layout would give, or 0 if it does not fit."""
    lengths = {array.shape[0] for array in arrays.values() if array.shape}
    return lengths.pop() if len(lengths) == 1 else 0


def batch_in(arrays: Arrays) -> Arrays:
    """The arrays that would be stacked, if any others are what all their rows share, such as a mean or a null.

    An array with the most axes leads. Among other lengths, an image does so only if another has its length or its rows.
    """
    shapes = [array.shape for array in arrays.values() if array.shape]
    rank = max(map(len, shapes), default=0)
    for shape in shapes:
        if len(shape) < rank or shape[0] < 2:
            continue
        batch = {name: array for name, array in arrays.items() if array.shape[:1] == shape[:1]}
        has_partner = len(batch) > 1 or shape[1:] in shapes or (1, *shape[1:]) in shapes
        if len(shapes) == 1 or has_partner or not _is_image(shape):
            return batch
    return {}


def are_alike(arrays: Arrays) -> bool:
    """Whether the arrays could be rows of one field."""
    return len(_kinds(arrays)) <= 1


def kinds_repeat(arrays: Arrays) -> bool:
    """Whether the arrays could be several sets of the same fields: each dtype and rank comes once in each set."""
    return math.gcd(*_kinds(arrays).values()) > 1


def _kinds(arrays: Arrays) -> Counter[tuple[str, int]]:
    return Counter((array.dtype, len(array.shape)) for array in arrays.values())


def _shapes(*probes: Arrays) -> tuple[tuple[int, ...], ...]:
    return tuple(array.shape for arrays in probes for array in arrays.values())
