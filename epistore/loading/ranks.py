"""Which rank this process is, and of how many."""

import sys

from epistore.core.errors import UsageError


class Ranks:
    """As given, or else from torch.distributed.

    They are looked up at each use until a process group exists, since a trainer such as Lightning
    starts its group only after the Loader was made.
    """

    def __init__(self, rank: int | None, world_size: int | None) -> None:
        self._rank, self._world_size = rank, world_size
        if self._adopt_process_group() or None not in (rank, world_size):
            self.get()

    def get(self) -> tuple[int, int]:
        self._adopt_process_group()
        world_size = 1 if self._world_size is None else self._world_size
        rank = 0 if self._rank is None and world_size == 1 else self._rank
        if rank is None or not 0 <= rank < world_size:
            raise UsageError(f"rank must be from 0 to world_size - 1, not {rank} of {world_size}.")
        return rank, world_size

    @property
    def size_so_far(self) -> int:
        """The number of ranks, as far as that is known yet."""
        return self._world_size or 1

    def least(self, numbers: list[int]) -> list[int]:
        """The least of each number over all ranks, which must all ask, if they can be reached."""
        group, (_, world_size) = sys.modules.get("torch.distributed"), self.get()
        if group is None or not self._adopt_process_group() or group.get_world_size() != world_size:
            return numbers
        everyones: list[list[int]] = [[]] * world_size
        group.all_gather_object(everyones, numbers)
        return [min(each) for each in zip(*everyones, strict=True)]

    def _adopt_process_group(self) -> bool:
        group = sys.modules.get("torch.distributed")
        if group is None or not group.is_available() or not group.is_initialized():
            return False
        if self._world_size is None:
            self._world_size = group.get_world_size()
        if self._rank is None and self._world_size != 1:
            self._rank = group.get_rank()
        return True
