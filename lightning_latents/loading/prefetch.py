"""How far the copier thread reads ahead, and when it works."""

from dataclasses import dataclass

_BYTES_AHEAD = 20 * 2**20  # so that they stay in a processor's cache
_LEAST_DEPTH = 2
_MOST_DEPTH = 8
_LARGE_FIELD = 3 * 2**16  # bytes of a batch. Two threads that copy smaller ones spend their time passing the GIL


@dataclass(frozen=True)
class Prefetch:
    """The settings of the copier.

    Args:
        depth: The most batches that it copies ahead of the caller.
        burst: How many of them the caller takes before the copier is woken.
        always_helps: Whether it also copies beside a caller that does nothing but read.
    """

    depth: int
    burst: int = 1
    always_helps: bool = True

    @classmethod
    def suited_to(cls, batch_bytes: int, fields: int, prefetch_factor: int | None) -> "Prefetch":
        """Large batches have no bursts, however deep the user reads: only a few freed ones are kept for reuse."""
        fitting = min(max(_BYTES_AHEAD // batch_bytes, _LEAST_DEPTH), _MOST_DEPTH)
        depth = prefetch_factor or fitting
        burst = max(min(depth, fitting) // 2, 1)
        return cls(depth, burst, always_helps=batch_bytes >= _LARGE_FIELD * fields)
