"""Find the filler in LITPKDS files.

Their writer gives every file one size, and fills up the last of a series with one token. The header counts the filler
too, so nothing proves where the text ends.
"""

import bisect
from collections.abc import Sequence

from lightning_latents.dtypes import ITEM_SIZES
from lightning_latents.errors import warn
from lightning_latents.formats.arrays.stored import StoredArray
from lightning_latents.formats.names import split_name
from lightning_latents.formats.tokens.cut import Cut
from lightning_latents.formats.tokens.headers import LITPKDS_MAGIC

_SHORTEST_FILLER = 8  # in tokens; text repeats a token a few times too


def warn_of_filler(streams: Sequence[StoredArray], cut: Cut) -> None:
    """Warn of rows that hold nothing but filler, and give the `exclude` that leaves them out."""
    last_of_series = {_series(stream): number for number, stream in enumerate(streams)}
    filled = {}
    end = 0
    for number, stream in enumerate(streams):
        end += cut.count(stream.shape[0])
        if last_of_series[_series(stream)] != number or stream.file.read(0, len(LITPKDS_MAGIC)) != LITPKDS_MAGIC:
            continue
        count = _count_filler_blocks(stream, cut)
        if count * cut.size >= _SHORTEST_FILLER:
            filled[stream.file.label] = range(end - count, end)
    if filled:
        listed = ", ".join(f"*{rows}" for rows in filled.values())
        warn(
            f"{sum(map(len, filled.values())):,} blocks at the end of {next(iter(filled))}"
            f"{' and other files' * (len(filled) > 1)} repeat one token, which is how LITPKDS files are filled up. "
            f"They are read as rows. Leave them out with exclude=[{listed}], or keep them with exclude=[]."
        )


def _series(stream: StoredArray) -> str:
    return split_name(stream.file.label)[0].rstrip("0123456789")


def _count_filler_blocks(stream: StoredArray, cut: Cut) -> int:
    size = ITEM_SIZES[stream.dtype]
    blocks = cut.count(stream.shape[0])
    last_token = stream.file.read(stream.offset + (stream.shape[0] - 1) * size, size)

    def is_filler(block: int) -> bool:
        return stream.file.read(stream.offset + block * cut.stride * size, cut.size * size) == last_token * cut.size

    if not blocks or not is_filler(blocks - 1):
        return 0
    return blocks - bisect.bisect_left(range(blocks), True, key=is_filler)
