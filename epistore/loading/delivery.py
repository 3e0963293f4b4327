"""How a gathered batch reaches the caller: as arrays, as tensors, or on a device."""

from typing import Any

from epistore.core.rows import Array
from epistore.loading.buffers import aligned_bytes
from epistore.sampling.plan import Batch


class Delivery:
    """Hands over the NumPy arrays themselves. `devices` has the subclasses that make tensors."""

    def new_memory(self, size: int) -> Array:
        """Memory for a batch to be gathered in."""
        return aligned_bytes(size)

    def pinned(self, memory: Array) -> Array:
        """Prepare existing memory for a batch to be gathered in. For a GPU, that pins it."""
        return memory

    def send(self, batch: Batch) -> dict[str, Any]:
        """Start a batch on its way, on the thread that gathered it."""
        return batch

    def receive(self, batch: dict[str, Any]) -> dict[str, Any]:
        """Finish what `send` began, on the caller's thread."""
        return batch
