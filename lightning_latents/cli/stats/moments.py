"""Means and standard deviations in one pass."""

import torch


class Moments:
    """The running mean and standard deviation of each channel of a field, in float64.

    Pieces are merged by their deviations, as Chan, Golub and LeVeque describe. Sums of squares would cancel where the
    mean is large beside the spread.
    """

    def __init__(self, axis: int) -> None:
        self.axis: int | None = axis  # None once it turns out that rows share no channels along it
        self.values = 0
        self.count = 0.0  # of values in each channel, each times its weight
        self.mean = torch.zeros(0, dtype=torch.float64)
        self._squares = torch.zeros(0, dtype=torch.float64)  # the sum of squared deviations from the mean

    @property
    def std(self) -> torch.Tensor:
        return (self._squares / self.count).sqrt()

    def add(self, rows: torch.Tensor, weight: float = 1) -> None:
        """`rows` are stacked along the first axis, and not empty."""
        row_shape = rows.shape[1:]
        if self.axis is not None and not self._has_same_channels(row_shape, self.axis):
            self._give_up_channels()
        channels = rows[None] if self.axis is None else rows.movedim(self.axis % len(row_shape) + 1, 0)
        values = channels.to(torch.float64, memory_format=torch.contiguous_format, copy=True).view(len(channels), -1)
        # Measured from a channel's first value, one that never varies has a spread of exactly 0.
        origin = values[:, 0].clone()
        shift = values.sub_(origin[:, None]).mean(dim=1)
        squares = values.sub_(shift[:, None]).square_().sum(dim=1)
        self._merge(weight * values.shape[1], origin + shift, weight * squares)
        self.values += values.numel()

    def pooled(self) -> "Moments":
        """All channels as one."""
        pooled = Moments(0)
        mean = self.mean[0] + (self.mean - self.mean[0]).mean(dim=0, keepdim=True)
        squares = (self._squares + self.count * (self.mean - mean).square()).sum(dim=0, keepdim=True)
        pooled._merge(self.count * len(self.mean), mean, squares)
        return pooled

    def _has_same_channels(self, row_shape: torch.Size, axis: int) -> bool:
        if not -len(row_shape) <= axis < len(row_shape):
            return False
        return not self.count or row_shape[axis] == len(self.mean)

    def _give_up_channels(self) -> None:
        self.axis = None
        if self.count:
            pooled = self.pooled()
            self.count = pooled.count
            self.mean = pooled.mean
            self._squares = pooled._squares

    def _merge(self, count: float, mean: torch.Tensor, squares: torch.Tensor) -> None:
        if self.count:
            step = mean - self.mean
            share = count / (self.count + count)
            mean = self.mean + step * share
            squares = self._squares + squares + step.square() * (self.count * share)
        self.count += count
        self.mean = mean
        self._squares = squares
