"""How a gathered batch reaches the caller: as arrays, as tensors, or on a device."""

from typing import Any

from epistore.loading.buffers import BufferPool
from epistore.sampling.sampler import Batch


class Delivery:
    """This one hands over the NumPy arrays themselves. `devices` has the others."""

    def __init__(self, spares: int) -> None:
        self.buffers = BufferPool(spares)

    def send(self, batch: Batch) -> dict[str, Any]:
        """The first half, on the thread that gathered the batch."""
        return batch

    def receive(self, batch: dict[str, Any]) -> dict[str, Any]:
        """The second half, on the caller's thread."""
        return batch
