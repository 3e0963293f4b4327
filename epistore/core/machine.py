"""This process and its machine."""

import math
import os
import threading
import time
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

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
