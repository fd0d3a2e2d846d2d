"""Objects that can be sent to a worker process."""

from functools import cached_property
from typing import Any


class Portable:
    """A base class that pickles without its cached properties. The receiver rebuilds them."""

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(self).items()
            if not isinstance(getattr(type(self), name, None), cached_property)
        }
