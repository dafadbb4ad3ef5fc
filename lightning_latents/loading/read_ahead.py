"""How far the copier thread reads ahead, and when it works."""

from dataclasses import dataclass

_BYTES_AHEAD = 20 * 2**20
_LEAST_DEPTH = 2
_MOST_DEPTH = 8
_LARGE_FIELD = 3 * 2**16  # bytes of a batch. Two threads that copy smaller ones spend their time passing the GIL


@dataclass(frozen=True)
class ReadAhead:
    """The copier fills up to its depth whenever half of that has been taken.

    Args:
        depth: The most batches that it copies ahead of the caller.
        always_helps: Whether it also copies beside a caller that does nothing but read.
    """

    depth: int
    always_helps: bool = True

    @classmethod
    def suited_to(cls, batch_bytes: int, fields: int, depth: int | None) -> "ReadAhead":
        """By default it has enough batches for a burst, as far as they fit in a processor's cache."""
        fitting = min(max(_BYTES_AHEAD // batch_bytes, _LEAST_DEPTH), _MOST_DEPTH)
        return cls(depth or fitting, batch_bytes >= _LARGE_FIELD * fields)
