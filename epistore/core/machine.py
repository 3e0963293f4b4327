"""This process and its machine."""

import math
import multiprocessing
import os
import re
import threading
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def usable_cores() -> int:
    """The cores that the scheduler and the container's quota leave to this process."""
    return max(1, min(_allowed_cores(), math.ceil(_quota())))


def cores_of_this_rank() -> int:
    """`usable_cores`, shared out among the ranks that torchrun or srun started on this node."""
    ranks, tasks, cores = _number_in("LOCAL_WORLD_SIZE"), _tasks_of_srun(), _allowed_cores()
    # torchrun's ranks inherit one set of cores. srun may have given each task a set of its own.
    if tasks > 1:
        node = _number_in("SLURM_CPUS_ON_NODE", os.cpu_count() or cores)
        cores, ranks = min(cores, node // tasks), ranks if ranks != tasks else 1
    return max(1, min(cores // ranks, math.ceil(_quota() / (ranks * tasks))))


def _allowed_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _number_in(variable: str, default: int = 1) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() and int(text) else default


def _tasks_of_srun() -> int:
    """On this node. SLURM writes 4, 4 and 3 tasks on three nodes as "4(x2),3"."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))]
    node = _number_in("SLURM_NODEID", 0)
    return counts[node] if node < len(counts) else 1


def _quota() -> float:
    """In cores: the least that this process's cgroups and those above them allow, in v1 or v2."""
    least = float(2**16)
    with suppress(OSError):
        for line in OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
                own = Path(path.lstrip("/"))
                for folder in (CGROUPS / controllers / each for each in (own, *own.parents)):
                    with suppress(OSError, ValueError):  # a container sees only some; or "max"
                        texts = " ".join((folder / name).read_text() for name in names)
                        quota, period = map(int, texts.split())
                        least = min(least, quota / period) if quota > 0 else least
    return least


def exit_with_parent(parent: int) -> None:
    """End this worker process as soon as its parent is gone, whatever it is waiting for."""
    # Under forkserver the parent is the server, which outlives the process that asked for us.
    # That process is watched too, through the pipe that multiprocessing keeps to it.
    pipe = getattr(multiprocessing.parent_process(), "sentinel", None)

    def watch() -> None:
        while os.getppid() == parent and not wait([] if pipe is None else [pipe], timeout=0.2):
            pass
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
