"""Recognise a user's own map-style dataset, without importing torch."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:

    class MapDataset(Protocol):
        def __getitem__(self, index: Any, /) -> Any: ...

else:
    # jsonargparse would accept a class for a protocol only if its methods had the very same signatures.
    class MapDataset(ABC):
        """Any class with `__len__` and `__getitem__` that is no list, mapping or array."""

        @abstractmethod
        def __getitem__(self, index): ...

        @classmethod
        def __subclasshook__(cls, other):
            return _is_dataset_class(other)


def is_dataset(value: object) -> bool:
    """Whether a source's `path` is a map-style dataset."""
    return _is_dataset_class(type(value))


def _is_dataset_class(kind: type) -> bool:
    is_container = issubclass(kind, Sequence | Mapping) or hasattr(kind, "__array__")
    return hasattr(kind, "__len__") and hasattr(kind, "__getitem__") and not is_container
