"""Waiting for many requests, to a server or a disk, at once.

These are daemon threads. A process waits for those of a `ThreadPoolExecutor` before it exits, so
a stalled server would keep it from ending, even on Ctrl-C.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import TypeVar

THREADS = 32

T = TypeVar("T")
R = TypeVar("R")


def in_parallel(function: Callable[[T], R], items: Sequence[T], threads: int = THREADS) -> list[R]:
    """The results in order. The first error is raised at once, and no further item is started."""
    if len(items) < 2:
        return [function(item) for item in items]
    waiting = deque(enumerate(items))
    results: dict[int, R] = {}
    outcomes: SimpleQueue[BaseException | None] = SimpleQueue()

    def work() -> None:
        with suppress(IndexError):
            while True:
                number, item = waiting.popleft()
                try:
                    results[number] = function(item)
                    outcomes.put(None)
                except BaseException as error:
                    outcomes.put(error)

    try:
        for _ in items[:threads]:
            threading.Thread(target=work, daemon=True).start()
        for _ in items:
            if error := outcomes.get():
                raise error
    finally:
        waiting.clear()
        error = None  # or its traceback and this frame would keep each other, and all callers' data
    return [results[number] for number in range(len(items))]


class _Background:
    """Jobs that nobody waits for, done in order. A thread ends when none is left."""

    def __init__(self) -> None:
        self.reset()
        os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._waiting: deque[tuple[Hashable, Callable[[], object]]] = deque()
        self._unfinished: set[Hashable] = set()
        self._threads = 0

    def start(self, key: Hashable, job: Callable[[], object]) -> None:
        """Does nothing while a job with this key is unfinished. A job's errors are dropped."""
        with self._lock:
            if key not in self._unfinished:
                self._unfinished.add(key)
                self._waiting.append((key, job))
                if self._threads < THREADS:
                    threading.Thread(target=self._work, daemon=True).start()
                    self._threads += 1

    @property
    def is_idle(self) -> bool:
        return not self._unfinished

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._threads -= 1
                    return
                key, job = self._waiting.popleft()
            with suppress(Exception):
                job()
            self._unfinished.discard(key)


BACKGROUND = _Background()
