"""`functools.cached_property` as it is from Python 3.12 on.

Before that, all instances of a class share one lock. Parts would then be fetched one at a time, and
a worker that is forked while a loader's thread holds the lock would wait for it for ever.
"""

import functools
from contextlib import nullcontext
from typing import TYPE_CHECKING

__all__ = ["cached_property"]

if TYPE_CHECKING:
    from functools import cached_property
else:

    class cached_property(functools.cached_property):  # noqa: N801
        def __init__(self, func: object) -> None:
            super().__init__(func)
            self.lock = nullcontext()
