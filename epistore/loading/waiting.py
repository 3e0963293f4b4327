"""How much of its time a training loop waits for batches."""

import math
import time

_MEMORY_SECONDS = 10


class WaitingShare:
    """The share of time spent waiting for batches, as a moving average over the time in loops."""

    def __init__(self) -> None:
        self._waited = self._passed = self._since = 0.0

    @property
    def value(self) -> float:
        return self._waited / self._passed if self._passed else 0.0

    def start_loop(self) -> None:
        self._since = time.perf_counter()

    def add_time_since_last_call(self, was_waiting: bool) -> None:
        before, self._since = self._since, time.perf_counter()
        kept = math.exp((before - self._since) / _MEMORY_SECONDS)
        self._waited = self._waited * kept + (1 - kept) * was_waiting
        self._passed = self._passed * kept + (1 - kept)
