"""Running the tasks of an ingest on a Ray cluster whose nodes all mount the store.

Every attempt at a task writes parts under names of its own, and only those of the attempt that
returns are ever listed. So a retry cannot duplicate anything, and the other parts are deleted.
"""

import logging
import os
import pickle
import time
from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any

from epistore.core.errors import EpistoreError, SourceError, UsageError
from epistore.core.extras import require
from epistore.format.record import TaskResult
from epistore.ingesting.on_ray.leases import Lease, Leases
from epistore.ingesting.task import Report, Results, Task

_ATTEMPTS = 4
_POLL_SECONDS = 0.5
_CANCEL_SECONDS = 10

Stamps = dict[str, tuple[int, int] | None]
"""The size and time of local files, by path."""


def import_ray() -> Any:
    return require("ray", "ray", "the executor 'ray'")


def run_on_ray(tasks: Mapping[int, Task], report: Report, workers: int | None) -> Results:
    """Results as they come. Closing the generator ends the attempts that are still running."""
    ray = _connected()
    # Ray's own retries have no bound when memory runs out. The function is a lambda so that it
    # travels by value, and a node that lacks epistore says so with an ImportError.
    remote = ray.remote(max_retries=0)(lambda call: pickle.loads(call)())
    first = next(iter(tasks.values()))
    waiting = sorted(tasks, reverse=True)
    running: dict[Any, int] = {}
    deaths: Counter[int] = Counter()
    leases = Leases(first.root, first.owner)
    next_poll = 0.0
    try:
        while waiting or running:
            if time.monotonic() >= next_poll:
                report(*leases.progress())
                # More than can run, so that no core waits and an autoscaler sees demand.
                limit = workers or 2 * int(ray.cluster_resources().get("CPU", 0)) or 1
                next_poll = time.monotonic() + _POLL_SECONDS
            while waiting and len(running) < limit:
                number = waiting.pop()
                call = _pickled(ray, tasks[number], leases.grant(number))
                running[remote.options(name=f"epistore.ingest {number}").remote(call)] = number
            for ready in ray.wait(list(running), timeout=_POLL_SECONDS)[0]:
                number = running.pop(ready)
                try:
                    result = ray.get(ready)
                except ray.exceptions.RayTaskError as error:
                    raise _as_raised_here(error.cause) from error
                except ray.exceptions.RayError as error:
                    leases.revoke(number)
                    deaths[number] += 1
                    if deaths[number] == _ATTEMPTS:
                        raise _given_up(tasks[number], error) from error
                    waiting.append(number)
                else:
                    leases.revoke(number, tasks[number].size, result)
                    yield number, result
        report(*leases.progress())
    finally:
        leases.close()
        for attempt in running:
            ray.cancel(attempt, force=True)
        if running:  # what they wrote is swept next
            ray.wait(list(running), num_returns=len(running), timeout=_CANCEL_SECONDS)


def _connected() -> Any:
    ray = import_ray()
    try:
        if not ray.is_initialized():
            ray.init(logging_level=logging.WARNING)
    except (ConnectionError, ValueError) as error:
        raise UsageError(
            f"Ray cannot be reached ({_first_line(error)}). Check RAY_ADDRESS, or start a cluster."
        ) from error
    return ray


def _pickled(ray: Any, task: Task, lease: Lease) -> bytes:
    files = (file for span in task.plan.spans for file in span.unit.files)
    stamps = {path: _stamp(path) for path in {file.disk_path for file in files} if path}
    try:
        return bytes(ray.cloudpickle.dumps(partial(_attempt, task, lease, stamps)))
    except (pickle.PicklingError, TypeError) as error:
        raise UsageError(
            f"the transform cannot be sent to Ray ({_first_line(error)}). "
            "Make that object inside the transform."
        ) from error


def _attempt(task: Task, lease: Lease, stamps: Stamps) -> TaskResult:
    lease.renew(0, 0)
    for path, stamp in stamps.items():
        if _stamp(path) != stamp:
            raise SourceError(
                f"{path}: the node {os.uname().nodename} has no such file, or one of another "
                "size or time. Put the source where all nodes mount it under the same path."
            )
    return task.run(lease.renew)


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def _as_raised_here(error: BaseException) -> BaseException:
    if isinstance(error, ImportError):
        return UsageError(
            f"a Ray node cannot run the task ({_first_line(error)}). Install epistore, and "
            "whatever the transform imports, on every node."
        )
    return error


def _given_up(task: Task, error: Exception) -> EpistoreError:
    return EpistoreError(
        f"{task.plan.spans[0].unit.name}: the Ray worker that read it died {_ATTEMPTS} times "
        f"({type(error).__name__}), most often for lack of memory. Run the same ingest again, "
        "with fewer --workers; it resumes where it stopped."
    )


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")
