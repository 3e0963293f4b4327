"""How a gathered batch reaches the caller: as arrays, as tensors, or on a device."""

from typing import Any

from epistore.loading.buffers import BufferPool
from epistore.loading.items import Batch


class Delivery:
    """Hands over the NumPy arrays themselves. `send` runs on a loader's thread, if it has any."""

    is_remote = False

    def __init__(self, spares: int) -> None:
        self.buffers = BufferPool(spares)

    def send(self, batch: Batch) -> dict[str, Any]:
        return batch

    def receive(self, batch: dict[str, Any]) -> dict[str, Any]:
        """For a remote batch the last step, on the caller's thread."""
        return batch
