"""This process and its machine."""

import math
import multiprocessing
import os
import threading
from multiprocessing.connection import wait
from pathlib import Path


def usable_cores() -> int:
    """The cores that the scheduler and the container's quota leave to this process."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(1, min(cores or 1, math.ceil(int(quota) / int(period))))
    except (OSError, ValueError):  # no such file, or the quota is "max"
        return cores or 1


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
