"""Running the tasks of an ingest, in this process or in a pool of processes."""

import os
import signal
from collections.abc import Mapping
from concurrent.futures import BrokenExecutor, Future
from functools import partial
from pathlib import Path
from pickle import PicklingError
from queue import Empty, SimpleQueue

import numpy as np

from epistore.core.errors import EpistoreError, UsageError
from epistore.core.machine import exit_with_parent
from epistore.format.record import TaskResult
from epistore.ingesting.task import Report, Results, Task

_POLL_SECONDS = 0.1


def run_here(tasks: Mapping[int, Task], report: Report) -> Results:
    size = episodes = 0
    for number, task in tasks.items():
        result = task.run(partial(_report_beyond, report, size, episodes))
        size += task.size
        episodes += sum(part.episodes for part in result.parts)
        yield number, result


def run_in_pool(tasks: Mapping[int, Task], report: Report, workers: int, scratch: Path) -> Results:
    """Results as they come. Closing the generator kills the workers."""
    # loky, unlike multiprocessing, neither forks a process that has threads nor runs the
    # caller's script again in each worker, and it can send a lambda.
    import loky

    counters = np.memmap(scratch / "progress", np.int64, "w+", shape=(max(tasks) + 1, 2))
    finished: SimpleQueue[Future[TaskResult]] = SimpleQueue()
    pool = loky.ProcessPoolExecutor(workers, initializer=_start_worker, initargs=(os.getpid(),))
    numbers: dict[Future[TaskResult], int] = {}
    waiting = sorted(tasks, reverse=True)
    try:
        while waiting or numbers:
            while waiting and len(numbers) < 2 * workers:
                number = waiting.pop()
                future = pool.submit(_run, tasks[number], scratch / "progress", number)
                numbers[future] = number
                future.add_done_callback(finished.put)
            try:
                future = finished.get(timeout=_POLL_SECONDS)
            except Empty:
                pass
            else:
                yield numbers.pop(future), future.result()
            report(*counters.sum(axis=0).tolist())
    except BrokenExecutor as error:
        raise EpistoreError(
            "an ingest worker died, most often for lack of memory. Run the same ingest again, "
            "with fewer --workers; it resumes where it stopped."
        ) from error
    except PicklingError as error:
        raise UsageError(
            "the transform cannot be sent to other processes. Use workers=1."
        ) from error
    finally:
        pool.shutdown(kill_workers=bool(numbers))


def _report_beyond(report: Report, size: int, episodes: int, *done: int) -> None:
    report(size + done[0], episodes + done[1])


def _run(task: Task, progress: Path, number: int) -> TaskResult:
    counter = np.memmap(progress, np.int64, "r+").reshape(-1, 2)[number]

    def report(size: int, episodes: int) -> None:
        counter[:] = size, episodes

    return task.run(report)


def _start_worker(parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    exit_with_parent(parent)
