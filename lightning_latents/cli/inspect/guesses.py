"""Guess what the files do not record, from a field's name, its size and its first values."""

import math
import re

import numpy as np

from lightning_latents.cli.inspect.fields import SampledField

RESOLUTION = re.compile(r"(?P<stem>.+)_(?P<pixels>[0-9]{3,4})")

_CLIP_TOKENS = 77
_VAE_STRIDE = 8
_USUAL_CHANNELS = (4, 8, 32)
_MEDIA_MAGICS = (b"\xff\xd8\xff", b"\x89PNG", b"RIFF", b"GIF8", b"fLaC", b"ID3")
_NUMERAL = re.compile(rb"-?(0|[1-9][0-9]{0,17})")
_LARGEST_LIKELY_VALUE = 1e5
# Of the values' sizes, in powers of two. A bell curve has 1.6; bytes read as the wrong float have far more or far less.
_LEAST_SPREAD = 0.5
_MOST_SPREAD = 4.0


def is_media(field: SampledField) -> bool:
    return bool(field.values) and field.values[0].startswith(_MEDIA_MAGICS)


def holds_numerals(field: SampledField) -> bool:
    return bool(field.values) and all(map(_NUMERAL.fullmatch, field.values))


def guess_dtype(field: SampledField) -> str | None:
    """The dtype in which raw bytes look like a mask, or like values from a bell curve."""
    if "mask" in field.name and field.numbers("uint8").max() == 1:
        return "bool"
    # Two bfloat16 values also read as one likely float32, and a float32 made from bfloat16 has a zero between each.
    candidates = ["float32", "float16"]
    if field.numbers("uint16")[::2].any():
        candidates.insert(0, "bfloat16")
    for dtype in candidates:
        numbers = field.numbers(dtype)
        sizes = np.abs(numbers[numbers != 0])
        if (
            len(sizes) > 1
            and sizes.max() < _LARGEST_LIKELY_VALUE
            and _LEAST_SPREAD < np.log2(sizes).std() < _MOST_SPREAD
        ):
            return dtype
    return None


def guess_shape(name: str, count: int) -> list[int] | None:
    """The shape of `count` flat values: a text encoder's tokens, or a square latent."""
    if count > _CLIP_TOKENS and count % _CLIP_TOKENS == 0:
        return [_CLIP_TOKENS, count // _CLIP_TOKENS]
    if not re.search("latent|vae", name) or re.search("caption|text", name):
        return None
    resolution = RESOLUTION.fullmatch(name)
    sides = [int(resolution["pixels"]) // _VAE_STRIDE] if resolution else []
    for channels in _USUAL_CHANNELS:
        side = math.isqrt(count // channels)
        if channels * side**2 == count:
            sides.append(side)
    for side in sides:
        if side and count % side**2 == 0:
            return [count // side**2, side, side]
    return None


def guess_spread(field: SampledField, first_key: str) -> str | None:
    """For a field that is named as a posterior, what its second half holds. A standard deviation is never negative."""
    is_named = re.search(r"moments|mean.std", field.name) or "mean-std" in first_key
    shape = field.shape or []
    has_two_halves = len(shape) == 3 and (shape[0] or 1) % 2 == 0
    numbers = field.numbers(str(field.stored.dtype))
    if not (is_named and has_two_halves and len(numbers)):
        return None
    return "std" if numbers[len(numbers) // 2 :].min() >= 0 else "logvar"
