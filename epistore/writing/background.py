"""The few threads on which a Writer encodes and writes, however many episodes are open."""

import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue

from epistore.core.machine import usable_cores
from epistore.core.progress import log_note

Work = Callable[[], None]
_Jobs = SimpleQueue[tuple[Work, Future[None]] | None]

_MAX_THREADS = 8


class WriterThreads:
    """Each thread does its jobs in order, and starts with its first.

    A `ThreadPoolExecutor` does not do: it takes no jobs from an `atexit` handler that closes a
    Writer. These threads are daemons, so a Writer that is never closed keeps no program alive.
    """

    def __init__(self) -> None:
        self._count = min(max(2, usable_cores()), _MAX_THREADS)
        self._queues: dict[int, _Jobs] = {}
        self._unfinished: deque[tuple[Future[None], int]] = deque()
        self._backlog = 0
        self._turns = {False: 0, True: 0}
        self._lock = threading.Lock()

    def next_thread(self, is_heavy: bool) -> int:
        """The thread for a new column.

        Heavy work takes turns of its own, so that cameras are spread over the threads.
        """
        self._turns[is_heavy] += 1
        return self._turns[is_heavy] % self._count

    def submit(self, thread: int, work: Work, size: int = 0) -> Future[None]:
        """`size` is the bytes that are held until the work is done."""
        done: Future[None] = Future()
        with self._lock:
            if thread not in self._queues:
                jobs: _Jobs = SimpleQueue()
                threading.Thread(target=_serve, args=[jobs], name="epistore", daemon=True).start()
                self._queues[thread] = jobs
            self._queues[thread].put((work, done))
            self._unfinished.append((done, size))
            self._backlog += size
        return done

    def wait_for_room(self, limit: int, before_waiting: Work) -> None:
        """Wait until the unfinished jobs hold no more than `limit` bytes."""
        with self._lock:
            while self._unfinished and (self._backlog > limit or self._unfinished[0][0].done()):
                done, size = self._unfinished[0]
                if not done.done():
                    before_waiting()
                    done.exception()
                self._backlog -= size
                self._unfinished.popleft()

    def stop(self) -> None:
        """The threads end once they have done their jobs."""
        with self._lock:
            while self._queues:
                self._queues.popitem()[1].put(None)


def without_interruption(work: Work) -> None:
    """Do work that Ctrl-C must not cut short, and raise the interruption afterwards.

    Signals reach only the main thread, so the work is done in another.
    """
    done: Future[None] = Future()
    thread = threading.Thread(target=_complete, args=[work, done])
    try:
        thread.start()
        done.exception()
    except (KeyboardInterrupt, SystemExit):
        log_note("the episode is being committed first")
        while thread in threading.enumerate() and not done.done():  # else it never started
            with suppress(KeyboardInterrupt):
                done.exception()
        raise
    finally:
        if done.done():
            done.result()


def _serve(jobs: _Jobs) -> None:
    if hasattr(os, "SCHED_BATCH"):
        # Waking this thread must not push the caller off its core.
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    for work, done in iter(jobs.get, None):
        _complete(work, done)


def _complete(work: Work, done: Future[None]) -> None:
    try:
        work()
        done.set_result(None)
    except BaseException as error:
        done.set_exception(error)
