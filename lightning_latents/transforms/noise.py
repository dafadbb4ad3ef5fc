"""Random numbers that are a pure function of a row's seed, a stream's name and the place in the row.

A 64-bit word is SplitMix64's finaliser of `key + seed * m[0] + i * m[1] + j * m[2] + ...`, for the place `(i, j, ...)`
and fixed odd multipliers `m`. No size enters, so padding a row at its end leaves its draws as they were. The words are
made by integer operations on the seeds' device, where torch's generators would give each kind of device its own.
"""

import math
from collections.abc import Sequence

import torch

from lightning_latents.config.values import is_list, whole
from lightning_latents.errors import LatentsError
from lightning_latents.order.hashing import hash_int, hash_text

# On the CPU, a block of this size stays in the cache through all its passes.
_BLOCK_VALUES = 2**17
# Up to here, taking 63 bits modulo the range favours no value by more than one part in 2**23.
_WIDEST_RANGE = 2**40


def keyed_randn(
    seeds: torch.Tensor, shape: Sequence[int] | None = None, *, stream: str, dtype: torch.dtype = torch.float32
) -> torch.Tensor:
    """Standard normal noise, on the seeds' device.

    Args:
        seeds: An int64 seed for each row: `batch["_seed"]`, which `metadata=True` adds.
        shape: That of the result, with the rows first. By default there is one value for each row.
        stream: What the draw is for. Equal names give equal values, and different names independent ones.
        dtype: The values are made in float32, then converted.
    """
    if not dtype.is_floating_point:
        raise LatentsError(f"keyed_randn needs a floating-point dtype, not {dtype}.")
    return _draw("normal", seeds, shape, stream, dtype)


def keyed_rand(seeds: torch.Tensor, shape: Sequence[int] | None = None, *, stream: str) -> torch.Tensor:
    """Uniform float32 values in `[0, 1)`. The arguments are those of `keyed_randn`."""
    return _draw("uniform", seeds, shape, stream, torch.float32)


def keyed_randint(
    seeds: torch.Tensor, shape: Sequence[int] | None = None, *, stream: str, low: int = 0, high: int
) -> torch.Tensor:
    """Uniform int64 values in `[low, high)`. The other arguments are those of `keyed_randn`."""
    low = whole("low", low, None)
    high = whole("high", high, None)
    if not 0 < high - low <= _WIDEST_RANGE:
        raise LatentsError(f"high must be above low, by at most 2**40, but low is {low} and high is {high}.")
    return keyed_bits(seeds, shape, stream=stream) % (high - low) + low


def keyed_bits(seeds: torch.Tensor, shape: Sequence[int] | None = None, *, stream: str) -> torch.Tensor:
    """Uniform int64 values in `[0, 2**63)`."""
    return _draw("integer", seeds, shape, stream, torch.int64)


def check_seeds(seeds: object) -> torch.Tensor:
    if not isinstance(seeds, torch.Tensor) or seeds.dtype != torch.int64 or seeds.dim() != 1:
        found = f"{seeds.dtype} {tuple(seeds.shape)}" if isinstance(seeds, torch.Tensor) else type(seeds).__name__
        raise LatentsError(f"The seeds must be an int64 tensor with one for each row, as batch['_seed'], not {found}.")
    return seeds


def _key(kind: str, stream: str) -> int:
    if not isinstance(stream, str):
        raise LatentsError(f"stream must be a name, not {stream!r}.")
    return _signed(hash_text(f"{kind}/{stream}"))


def _draw(kind: str, seeds: torch.Tensor, shape: Sequence[int] | None, stream: str, dtype: torch.dtype) -> torch.Tensor:
    if torch.compiler.is_compiling():
        values: torch.Tensor = _draw_as_one_operator(
            kind, seeds, seeds.shape if shape is None else shape, stream, dtype
        )
        return values
    return _fill(kind, seeds, shape, stream, dtype)


# A compiler cannot trace the hash of a stream's name, and would round fused arithmetic in another way. Calling an
# operator imports the compiler, which takes seconds, so eager code does without it.
@torch.library.custom_op(
    "lightning_latents::keyed_draw",
    mutates_args=(),
    # torch 2.4 cannot infer this from the annotations.
    schema="(str kind, Tensor seeds, SymInt[] shape, str stream, ScalarType dtype) -> Tensor",
)
def _draw_as_one_operator(
    kind: str, seeds: torch.Tensor, shape: Sequence[int], stream: str, dtype: torch.dtype
) -> torch.Tensor:
    return _fill(kind, seeds, shape, stream, dtype)


@_draw_as_one_operator.register_fake
def _empty_draw(kind: str, seeds: torch.Tensor, shape: Sequence[int], stream: str, dtype: torch.dtype) -> torch.Tensor:
    return seeds.new_empty(shape, dtype=dtype)


def _fill(kind: str, seeds: torch.Tensor, shape: Sequence[int] | None, stream: str, dtype: torch.dtype) -> torch.Tensor:
    """A tensor with a value of this kind for each place's word."""
    key = _key(kind, stream)
    make = {"normal": _normal, "uniform": _uniform, "integer": _bits}[kind]
    rows = len(check_seeds(seeds))
    shape = (rows,) if shape is None else shape
    if not is_list(shape) or not shape or shape[0] != rows:
        raise LatentsError(f"shape must start with the number of rows, but it is {shape!r} for {rows} seeds.")
    sizes = [whole("A dimension of shape", size, 0) for size in shape[1:]] or [1]
    width = sizes[-1]

    # A line runs along the last axis. Its start sums the terms of the seed and of all other axes.
    line_starts = seeds * _multiplier(0) + key
    for axis, size in enumerate(sizes[:-1], 1):
        line_starts = line_starts[..., None] + torch.arange(size, device=seeds.device) * _multiplier(axis)
    line_starts = line_starts.reshape(-1, 1)
    lines = len(line_starts)
    words_per_line = (width + 1) // 2 if make is _normal else width
    steps = torch.arange(words_per_line, device=seeds.device) * _multiplier(len(sizes))

    result = torch.empty((lines, width), dtype=dtype, device=seeds.device)
    lines_at_once = _BLOCK_VALUES // max(width, 1) if seeds.is_cpu else lines
    lines_at_once = max(lines_at_once, 1)
    for first in range(0, lines, lines_at_once):
        block = slice(first, first + lines_at_once)
        words = _mix(line_starts[block] + steps)
        result[block] = make(words)[:, :width]
    return result.view(tuple(shape))


def _normal(words: torch.Tensor) -> torch.Tensor:
    """Box and Muller's method: a word's low half gives an angle, and its high half a radius, for two neighbours."""
    angle = words.to(torch.int32).float().mul_(math.pi * 2.0**-31)
    uniform = _shifted(words, 33).int().float().add_(0.5).mul_(2.0**-31)
    radius = uniform.log_().mul_(-2).sqrt_()
    pairs = torch.complex(angle.cos().mul_(radius), angle.sin_().mul_(radius))
    return torch.view_as_real(pairs).flatten(1)


def _uniform(words: torch.Tensor) -> torch.Tensor:
    return _shifted(words, 40).float().mul_(2.0**-24)


def _bits(words: torch.Tensor) -> torch.Tensor:
    return _shifted(words, 1)


def _mix(words: torch.Tensor) -> torch.Tensor:
    words ^= _shifted(words, 30)
    words *= _signed(0xBF58476D1CE4E5B9)
    words ^= _shifted(words, 27)
    words *= _signed(0x94D049BB133111EB)
    words ^= _shifted(words, 31)
    return words


def _shifted(words: torch.Tensor, bits: int) -> torch.Tensor:
    """An unsigned shift: torch has no arithmetic on uint64, and its `>>` copies the sign."""
    return (words >> bits).bitwise_and_(2 ** (64 - bits) - 1)


def _multiplier(axis: int) -> int:
    return _signed(hash_int(axis) | 1)


def _signed(word: int) -> int:
    return word - 2**64 if word >= 2**63 else word
