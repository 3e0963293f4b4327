"""Which epoch torch's DataLoader is in. It tells its dataset nothing, so its passes are counted.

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


class EpochCounter:
    """Counts passes in shared memory, since workers may end with each pass or outlive `set_epoch`.

    Each worker has a count of its own, so none waits for another and no run differs from the last.
    """

    def __init__(self, chosen: int = _NOT_SET) -> None:
        self._shared = RawArray("q", 1 + _WORKERS)
        """The epoch that the user chose, and then the passes that each worker has begun."""
        self._shared[0] = chosen
        self._epoch_of_fetcher: WeakKeyDictionary[Any, int] = WeakKeyDictionary()

    def choose(self, epoch: int) -> None:
        """Stop counting, and stay at this epoch."""
        self._shared[0] = epoch

    def current(self) -> int:
        """The epoch of whoever is asking for samples now. Outside a DataLoader that is 0."""
        chosen: int = self._shared[0]
        if chosen != _NOT_SET or (fetcher := _calling_fetcher()) is None:
            return max(chosen, 0)
        if fetcher not in self._epoch_of_fetcher:
            worker = sys.modules["torch.utils.data"].get_worker_info()
            slot = 1 + (0 if worker is None else worker.id % _WORKERS)
            self._epoch_of_fetcher[fetcher] = self._shared[slot]
            self._shared[slot] += 1
        return self._epoch_of_fetcher[fetcher]

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker that is being spawned shares the counts. Any other copy counts anew."""
        state = None if get_spawning_popen() is None else {"_shared": self._shared}
        return EpochCounter, (self._shared[0],), state


def _calling_fetcher() -> object | None:
    """torch's fetcher on the call stack. Each pass has a new one, also in workers that persist."""
    frame = inspect.currentframe()
    while frame is not None:
        module, name = frame.f_globals.get("__name__"), frame.f_code.co_name
        if (module, name) == ("torch.utils.data._utils.fetch", "fetch"):
            return frame.f_locals.get("self")
        frame = frame.f_back
    return None
