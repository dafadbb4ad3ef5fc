"""How much memory decoded values take, for sizing the pieces of a pass over a source."""

import sys
from collections.abc import Iterable

_OTHER_OBJECT_BYTES = 2**18


def object_bytes(values: Iterable[object]) -> int:
    """Roughly what decoded values take. Anything but a string could be as large as an image."""
    return sum(sys.getsizeof(value) if isinstance(value, str | bytes) else _OTHER_OBJECT_BYTES for value in values)
