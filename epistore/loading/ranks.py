"""Which rank this process is, and of how many."""

import importlib
import os
import sys
from functools import cache
from typing import Any

import numpy as np

from epistore.core.errors import UsageError
from epistore.core.progress import log_note


class Ranks:
    """This process's rank and the world size: as given, or from torch.distributed, JAX or torchrun.

    They are looked up at each use until a process group exists, since a trainer such as Lightning
    starts its group only after the Loader was made.
    """

    def __init__(self, rank: int | None, world_size: int | None) -> None:
        self._rank, self._world_size = rank, world_size
        if _process_group() or None not in (rank, world_size):
            self.get()

    def get(self) -> tuple[int, int]:
        """The rank and the world size."""
        rank, world_size = self._rank, self._world_size
        if found := _launched_as():
            world_size = found[1] if world_size is None else world_size
            rank = found[0] if rank is None and world_size != 1 else rank
            if _process_group():  # it may be ended before the loader's last use
                self._rank, self._world_size = rank, world_size
        elif world_size is None:
            world_size = 1
            _note_tasks_of_srun(os.environ.get("SLURM_STEP_NUM_TASKS", "1"))
        rank = 0 if rank is None and world_size == 1 else rank
        if rank is None or not 0 <= rank < world_size:
            raise UsageError(f"rank must be from 0 to world_size - 1, not {rank} of {world_size}.")
        return rank, world_size

    @property
    def known_world_size(self) -> int:
        """The number of ranks, as far as that is known yet."""
        return self._world_size or (_launched_as() or (0, 1))[1]

    def minima(self, numbers: list[int]) -> list[int]:
        """The minimum of each number over all ranks, which must all call this.

        Without a process group of these ranks, it is this rank's own numbers.
        """
        (_, world_size), everyones = self.get(), [numbers]
        if (group := _process_group()) and group.get_world_size() == world_size:
            group.all_gather_object(everyones := [numbers] * world_size, numbers)
        elif (jax := _distributed_jax()) and jax.process_count() == world_size:
            gather = importlib.import_module("jax.experimental.multihost_utils").process_allgather
            everyones = gather(np.array(numbers)).reshape(world_size, -1).tolist()
        return [min(each) for each in zip(*everyones, strict=True)]

    def agree_on(self, digest: str) -> bool:
        """Whether all ranks have this digest. It goes in pieces, since JAX has 32-bit integers."""
        pieces = [int(digest[at : at + 4], 16) for at in range(0, len(digest), 4)]
        # The minimum of the negated pieces gives their maximum, which must equal their minimum.
        minima = self.minima([*pieces, *(-piece for piece in pieces)])
        return minima[: len(pieces)] == [-piece for piece in minima[len(pieces) :]]


def _launched_as() -> tuple[int, int] | None:
    """The rank and world size that a launcher gave this process, if one did."""
    if group := _process_group():
        return group.get_rank(), group.get_world_size()
    if jax := _distributed_jax():
        return jax.process_index(), jax.process_count()
    rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(world_size)) if rank.isdecimal() and world_size.isdecimal() else None


def _process_group() -> Any:
    group = sys.modules.get("torch.distributed")
    return group if group and group.is_available() and group.is_initialized() else None


def _distributed_jax() -> Any:
    """The module `jax`, if its distributed mode is initialised.

    This looks at its private state, since a public call would start JAX, and it could then no
    longer be initialised for several processes.
    """
    state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    return sys.modules["jax"] if state and state.client is not None else None


@cache
def _note_tasks_of_srun(tasks: str) -> None:
    if tasks != "1":
        log_note(
            f"srun started {tasks} tasks, and nothing says that they are one job, so each is taken "
            "for a run of its own and gets every window. If they are one, give the Loader rank= "
            "and world_size=, or start the process group before the first batch"
        )
