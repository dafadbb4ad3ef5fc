"""A cached property that is safe across a fork."""

import functools
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from functools import cached_property as cached_property  # noqa: TID251
else:

    class cached_property(functools.cached_property):  # noqa: TID251
        """That of Python 3.12: it takes no lock, so two threads may both compute it.

        Earlier releases have one lock for all instances. A worker that is forked while another thread holds it would
        wait for ever.
        """

        def __get__(self, instance: Any, owner: type | None = None) -> Any:
            if instance is None:
                return self
            return vars(instance).setdefault(self.attrname, self.func(instance))
