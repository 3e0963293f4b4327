"""Who does the work of one loop: processes decode, and threads copy."""

import sys
import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Generic, Protocol, TypeVar

import numpy as np

from epistore.core.slots import Read, StoredValues, Values
from epistore.loading.decoders import Decoders, Job

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Started(Protocol[T_co]):
    def result(self) -> T_co:
        """Waits for the work, and raises what that raised."""


class Workers:
    """The threads last for one loop only, so a fork between loops finds none."""

    def __init__(
        self, threads: int, decoders: Decoders | None, encoded: Collection[Values]
    ) -> None:
        """`encoded` are the fields that are for the decoders."""
        self.decoders, self._encoded = decoders, encoded
        self._pool = ThreadPoolExecutor(threads, "epistore") if threads else None
        self._is_finalizing = sys.is_finalizing

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, *_: object) -> None:
        # An abandoned loop may end only as Python exits, when the pool's module is half gone. It
        # may also be collected on one of its own threads, which is why this does not wait.
        if self._pool is not None and not self._is_finalizing():
            self._pool.shutdown(wait=False, cancel_futures=True)

    def decoders_of(self, values: Values) -> Decoders | None:
        return self.decoders if values in self._encoded else None

    def start(self, work: Callable[[], T]) -> Started[T]:
        """Without threads, it is done by whoever first asks for the result."""
        return _Postponed(work) if self._pool is None else self._pool.submit(work)

    def start_reading(self, values: StoredValues, read: Read) -> Started[None]:
        if (decoders := self.decoders_of(values)) and decoders.can_write_to(read.out):
            return _start_job(decoders, values, [read])
        return self.start(partial(values.gather, read))

    def start_decoding(self, values: StoredValues, reads: Sequence[Read]) -> list[Started[None]]:
        """Each process gets a share of the samples. Nothing is started if they cannot take it."""
        decoders = self.decoders_of(values)
        if not (decoders and all(decoders.can_write_to(read.out) for read in reads)):
            return []
        count = min(len(decoders), max(len(read.slots) for read in reads))
        shares = [np.array_split(np.arange(len(read.slots)), count) for read in reads]
        return [
            _start_job(decoders, values, list(map(Read.only, reads, samples)))
            for samples in zip(*shares, strict=True)
        ]


def _start_job(decoders: Decoders, values: StoredValues, reads: Sequence[Read]) -> Started[None]:
    return _Postponed(partial(_finish_job, decoders.submit(values, reads), values, reads))


def _finish_job(job: Job, values: StoredValues, reads: Sequence[Read]) -> None:
    if (error := job.wait()) is not None:
        if values.cost().cache_size is None:
            raise error
        # A store at a URL may lie in a file system that only this process has set up.
        values.gather(*reads)


class _Postponed(Generic[T]):
    """Done once, even if it fails: by a second time, a shuffle buffer may have reused its rows."""

    _value: T

    def __init__(self, work: Callable[[], T]) -> None:
        self._work: Callable[[], T] | None = work
        self._error: Exception | None = None
        self._lock = threading.Lock()

    def result(self) -> T:
        with self._lock:
            if self._work is not None:
                try:
                    self._value = self._work()
                except Exception as error:
                    self._error = error
                self._work = None
        if self._error is not None:
            raise self._error
        return self._value
