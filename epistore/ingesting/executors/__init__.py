"""Where the tasks of an ingest run: in this process, in a pool of processes or on Ray."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from epistore.core.errors import UsageError, suggest
from epistore.core.machine import usable_cores
from epistore.ingesting.executors.local import run_here, run_in_pool
from epistore.ingesting.on_ray.executor import import_ray, run_on_ray
from epistore.ingesting.task import Report, Results, Task

_NAMES = ("local", "ray")


@dataclass(frozen=True)
class Executor:
    """Where tasks run, and how many at a time. Neither changes what is stored."""

    name: str = "local"
    workers: int | None = None

    def __post_init__(self) -> None:
        if self.name not in _NAMES:
            hint = suggest(str(self.name), _NAMES)
            raise UsageError(f"there is no executor {self.name!r}. {hint}")
        if self.workers is not None and self.workers < 0:
            raise UsageError(
                f"workers cannot be {self.workers}. Give a number from 1, or leave it out."
            )
        if self.name == "ray":
            import_ray()  # before planning, which may take long

    def run(self, tasks: Mapping[int, Task], report: Report, scratch: Path) -> Results:
        if not tasks:
            return run_here(tasks, report)
        plan = next(iter(tasks.values())).plan
        if self.name == "ray":
            if not plan.is_repeatable:
                raise UsageError(
                    'executor="ray" shares out files, and this source is a stream, which one '
                    "process reads. Leave the executor out."
                )
            return run_on_ray(tasks, report, self.workers)
        # A transform may change the caller's variables, which it cannot do from another process.
        default = 1 if plan.settings.transform else usable_cores()
        workers = min(default if self.workers is None else self.workers, len(tasks))
        # Twice its share of the cores, so that they stay busy while the last tasks end.
        threads = min(usable_cores(), -(-2 * usable_cores() // max(1, workers)))
        tasks = {number: replace(task, threads=threads) for number, task in tasks.items()}
        if workers > 1:
            return run_in_pool(tasks, report, workers, scratch)
        return run_here(tasks, report)
