"""Convert between raw bytes and tensors."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from lightning_latents.arrays import Bytes, Ints
from lightning_latents.formats.base import Cells
from lightning_latents.storage.memory.spans import Spans

# Gives so many bytes to gather into: recycled, pinned, or shared with the parent process. A batch keeps a tensor's
# storage, by which PyTorch tracks pinned memory.
Allocate = Callable[[int], Bytes | torch.Tensor]

_IN_NUMPY = {
    getattr(torch, name): np.dtype(name)
    for name in ("bool", "uint8", "int8", "uint16", "int16", "int32", "int64", "float16", "float32", "float64")
}


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def as_tensor(raw: Bytes | torch.Tensor, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
    """Reinterpret aligned bytes, without a copy."""
    if isinstance(raw, torch.Tensor):
        return raw.view(dtype).view(tuple(shape))
    if not raw.size:
        return torch.empty(tuple(shape), dtype=dtype)
    if dtype in _IN_NUMPY:
        # Each torch operation lets go of the GIL, and beside a busy thread it takes milliseconds to get it back.
        return torch.from_numpy(np.ndarray(shape, _IN_NUMPY[dtype], raw))
    return torch.frombuffer(raw, dtype=dtype).view(tuple(shape))


def raw_bytes(tensor: torch.Tensor) -> Bytes:
    """The bytes of a CPU tensor in C order: a view, if it is contiguous."""
    if not tensor.numel():
        return np.empty(0, np.uint8)
    flat = tensor.detach().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()


def shape_of(line: Ints) -> tuple[int, ...]:
    """One line of `Cells.shapes`, without the -1s that fill it up."""
    return tuple(size for size in line.tolist() if size >= 0)


def element_counts(shapes: Ints) -> Ints:
    counts: Ints = np.abs(shapes).prod(axis=1)
    return counts


def convert_cells(cells: Cells, dtype: torch.dtype, cast: torch.dtype) -> Cells:
    """The same rows in another dtype, converted in one call."""
    if cast is dtype:
        return cells
    counts = cells.spans.sizes // dtype.itemsize
    converted = raw_bytes(as_tensor(cells.spans.concatenated(), dtype, (int(counts.sum()),)).to(cast))
    sizes = counts * cast.itemsize
    return Cells(Spans.within(converted, np.cumsum(sizes) - sizes, sizes), cells.shapes)


def to_cells(tensors: Sequence[torch.Tensor]) -> Cells:
    rank = max(tensor.dim() for tensor in tensors)
    shapes = np.array([(*tensor.shape, *(-1,) * (rank - tensor.dim())) for tensor in tensors], np.int64)
    return Cells(Spans.of_values([raw_bytes(tensor).tobytes() for tensor in tensors]), shapes)
