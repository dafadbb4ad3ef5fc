"""Copy rows and their filling straight into frames of one length. A padded row has a frame, and so has a pack."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from lightning_latents.arrays import Ints, Mask, numbered_repeats
from lightning_latents.dataset.batch.axis import Axis, leading_runs
from lightning_latents.dataset.batch.form import LocatedField
from lightning_latents.dataset.batch.tensors import as_tensor, raw_bytes, shape_of
from lightning_latents.storage.memory.spans import Spans
from lightning_latents.storage.memory.uneven import UnevenSpans

_MOST_RUNS_AHEAD = 2**18  # each takes about 100 bytes while it is laid out


class Frames:
    """Where the rows of some batches go.

    Args:
        of_rows: Each row's frame. They ascend.
        kept: The steps that each row takes of it.
        bounds: Batch `i` has the frames `bounds[i]:bounds[i + 1]`.
        lengths: The steps of a frame, for each batch.
        is_filled_first: Whether the filling comes before the rows.
    """

    def __init__(self, of_rows: Ints, kept: Ints, bounds: Ints, lengths: Ints, is_filled_first: bool = False) -> None:
        self.of_rows = of_rows
        self.kept = kept
        self.bounds = bounds
        self.lengths = lengths
        self.is_filled_first = is_filled_first
        self.batch_numbers = np.repeat(np.arange(len(lengths)), np.diff(bounds))
        self.first_rows = np.append(0, np.cumsum(np.bincount(of_rows, minlength=bounds[-1])))
        self.used = np.diff(np.append(0, np.cumsum(kept))[self.first_rows])
        self.free = lengths[self.batch_numbers] - self.used


class _LaidOut(NamedTuple):
    """All spans of some batches in their order, and where each batch's begin."""

    spans: UnevenSpans
    bounds: list[int]


class Lines:
    """One field in its frames. A frame has a line for each run: that run of each of its rows, and then the filling."""

    def __init__(self, field: LocatedField, axis: Axis, frames: Frames, value: torch.Tensor) -> None:
        """`value` fills the rest of a frame."""
        self._field = field
        self._axis = axis
        self._frames = frames
        self._bounds = frames.bounds.tolist()
        self._shapes = axis.batch_shapes(np.diff(frames.bounds), frames.lengths)

        # The stored dtype may not hold the value. Then zeros stand in, until the batch is converted.
        dtype = field.dtype
        stored = value if field.cast is dtype else as_tensor(np.zeros(dtype.itemsize, np.uint8), dtype, (1,))
        self._value = raw_bytes(value)
        self._fills_late = not np.array_equal(raw_bytes(field.converted(stored)), self._value)
        self._free_bytes = frames.free * axis.step_elements[frames.batch_numbers] * dtype.itemsize
        self._filling = np.zeros(self._free_bytes.max(), np.uint8)
        if raw_bytes(stored).any():
            self._filling.view(f"V{dtype.itemsize}")[:] = raw_bytes(stored).view(f"V{dtype.itemsize}")

        # The mask of a frame is a window on one that changes in the middle.
        longest = int(frames.lengths.max())
        halves = [False, True] if frames.is_filled_first else [True, False]
        self._masks = sliding_window_view(np.repeat(halves, longest), longest)
        self._mask_starts = longest - (frames.free if frames.is_filled_first else frames.used)

        runs = axis.runs @ np.diff(frames.first_rows[frames.bounds])
        self._all = self._lay_out(range(len(frames.lengths))) if runs <= _MOST_RUNS_AHEAD else None

    def take(self, index: int) -> torch.Tensor:
        if self._all is None:
            spans, (start, stop) = self._lay_out(range(index, index + 1))
        else:
            spans = self._all.spans
            start, stop = self._all.bounds[index : index + 2]
        stored = as_tensor(spans.copy(start, stop), self._field.dtype, shape_of(self._shapes[index]))
        values = self._field.converted(stored)
        if self._fills_late and values.numel():
            self._fill(values, index)
        return values

    def mask(self, index: int) -> Mask:
        """True for the steps of a batch's frames that hold rows."""
        start, stop = self._bounds[index : index + 2]
        return self._masks[self._mask_starts[start:stop], : self._frames.lengths[index]]

    def _lay_out(self, batches: range) -> _LaidOut:
        frames = self._frames
        bounds = frames.bounds[batches.start : batches.stop + 1]
        own = slice(bounds[0], bounds[-1])
        rows = slice(frames.first_rows[own.start], frames.first_rows[own.stop])
        runs = self._axis.runs[frames.batch_numbers[own]]
        widths = np.diff(frames.first_rows[own.start : own.stop + 1]) + 1  # the spans in a line of each frame
        firsts = np.append(0, np.cumsum(runs * widths))  # each frame's first span

        of_rows = frames.of_rows[rows]
        places_in_line = np.arange(rows.start, rows.stop) - frames.first_rows[of_rows] + frames.is_filled_first
        of_rows = of_rows - own.start
        cells = self._field.cells.spans[rows]
        _, real = leading_runs(cells, runs[of_rows], self._axis.lengths[rows], frames.kept[rows])
        owners, numbers = numbered_repeats(runs[of_rows])
        real_places = (firsts[of_rows] + places_in_line)[owners] + numbers * widths[of_rows][owners]

        owners, numbers = numbered_repeats(runs)
        filling = Spans.within(self._filling, np.zeros_like(owners), self._free_bytes[own][owners])
        filling_places = firsts[owners] + numbers * widths[owners]
        if not frames.is_filled_first:
            filling_places += widths[owners] - 1

        spans = Spans.merge(firsts[-1], [(real_places, real), (filling_places, filling)])
        return _LaidOut(spans.uneven(), firsts[bounds - own.start].tolist())

    def _fill(self, values: torch.Tensor, index: int) -> None:
        """Through NumPy, as torch cannot fill float8 or its wider unsigned types by a mask."""
        is_filling = ~self.mask(index)
        step = np.tile(self._value, self._axis.step_elements[index])
        kind = f"u{step.nbytes}" if step.nbytes in (1, 2, 4, 8) else f"V{step.nbytes}"
        target = raw_bytes(values).view(kind).reshape(len(is_filling), self._axis.runs[index], -1)
        np.copyto(target, step.view(kind), where=is_filling[:, None, :])
