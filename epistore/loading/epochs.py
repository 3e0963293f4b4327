"""Which epoch a stock DataLoader is in. It tells its dataset nothing, so its passes are counted.

Without that, every epoch would have the same goals, and the same extra windows of a mix.
"""

import inspect
import sys
from multiprocessing.context import get_spawning_popen
from multiprocessing.sharedctypes import RawArray
from typing import Any
from weakref import WeakKeyDictionary

_WORKERS = 256
_NOT_SET = -1


class Epochs:
    """The counts lie in shared memory, since workers may end with each pass, or outlive a change.

    Each worker has a count of its own, so none waits for another and no run differs from the last.
    """

    def __init__(self, chosen: int = _NOT_SET) -> None:
        self._shared = RawArray("q", 1 + _WORKERS)
        """The epoch that the user chose, and then the passes that each worker has begun."""
        self._shared[0] = chosen
        self._of_fetcher: WeakKeyDictionary[Any, int] = WeakKeyDictionary()

    def choose(self, epoch: int) -> None:
        """From now on the user says which epoch it is."""
        self._shared[0] = epoch

    def current(self) -> int:
        """For whoever is asking for samples right now. Outside a DataLoader that is epoch 0."""
        chosen: int = self._shared[0]
        if chosen != _NOT_SET or (fetcher := _calling_fetcher()) is None:
            return max(chosen, 0)
        if fetcher not in self._of_fetcher:
            worker = sys.modules["torch.utils.data"].get_worker_info()
            slot = 1 + (0 if worker is None else worker.id % _WORKERS)
            self._of_fetcher[fetcher] = self._shared[slot]
            self._shared[slot] += 1
        return self._of_fetcher[fetcher]

    def __reduce__(self) -> tuple[Any, ...]:
        """Only a process that is being started can share the memory. Other copies count anew."""
        state = None if get_spawning_popen() is None else {"_shared": self._shared}
        return Epochs, (self._shared[0],), state


def _calling_fetcher() -> object | None:
    """torch makes a new fetcher for each pass, also in workers that persist."""
    frame = inspect.currentframe()
    while frame is not None:
        module, name = frame.f_globals.get("__name__"), frame.f_code.co_name
        if (module, name) == ("torch.utils.data._utils.fetch", "fetch"):
            return frame.f_locals.get("self")
        frame = frame.f_back
    return None
