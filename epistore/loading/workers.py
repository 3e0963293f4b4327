"""Who does the work of one loop: processes decode, and threads copy."""

import sys
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Generic, Protocol, TypeVar

import numpy as np

from epistore.core.slots import Read, StoredValues, Values
from epistore.loading.decoders import Decoders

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
            return decoders.submit(values, [read])
        return self.start(partial(values.gather, read))

    def start_decoding(self, values: StoredValues, reads: Sequence[Read]) -> list[Started[None]]:
        """Each process gets a share of the samples. Nothing is started if they cannot take it."""
        decoders = self.decoders_of(values)
        if not (decoders and all(decoders.can_write_to(read.out) for read in reads)):
            return []
        count = min(len(decoders), max(len(read.slots) for read in reads))
        shares = [np.array_split(np.arange(len(read.slots)), count) for read in reads]
        return [
            decoders.submit(values, list(map(Read.only, reads, samples)))
            for samples in zip(*shares, strict=True)
        ]


class _Postponed(Generic[T]):
    def __init__(self, work: Callable[[], T]) -> None:
        self._work: Callable[[], T] | None = work
        self._outcome: Future[T] = Future()

    def result(self) -> T:
        if self._work is not None:
            self._outcome.set_result(self._work())
            self._work = None
        return self._outcome.result()
