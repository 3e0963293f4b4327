"""How a gathered batch reaches the caller: as arrays, as tensors, or on a device."""

from typing import Any

from epistore.core.rows import Array
from epistore.loading.buffers import aligned_bytes
from epistore.sampling.plan import Batch


class Delivery:
    """This one hands over the NumPy arrays themselves. `devices` has the others."""

    def new_memory(self, size: int) -> Array:
        """For a batch to be gathered in."""
        return aligned_bytes(size)

    def pinned(self, memory: Array) -> Array:
        """The same for memory that exists already."""
        return memory

    def send(self, batch: Batch) -> dict[str, Any]:
        """The first half, on the thread that gathered the batch."""
        return batch

    def receive(self, batch: dict[str, Any]) -> dict[str, Any]:
        """The second half, on the caller's thread."""
        return batch
