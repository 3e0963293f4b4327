"""Deliveries of torch tensors, on the CPU and on accelerators."""

from typing import Any

import torch

from epistore.core.errors import UsageError
from epistore.core.rows import Array
from epistore.loading.buffers import BufferPool
from epistore.loading.delivery import Delivery
from epistore.loading.items import Batch
from epistore.loading.tensors import to_tensors


def delivery_to(device: Any, spares: int) -> Delivery:
    try:
        device = torch.device("cpu" if device is None else device)
    except (RuntimeError, TypeError) as error:
        raise UsageError(f"{device!r} is not a device: {error}") from error
    if device.type != "cuda":
        return TensorDelivery(device, spares)
    if not torch.cuda.is_available():
        raise UsageError(f"device={str(device)!r}, but torch finds no GPU. Leave `device` out.")
    # The current device is per thread, so it is settled here and not on a loader's thread.
    index = torch.cuda.current_device() if device.index is None else device.index
    return CudaDelivery(torch.device("cuda", index), spares)


class TensorDelivery(Delivery):
    def __init__(self, device: torch.device, spares: int) -> None:
        super().__init__(spares)
        self.device = device
        self.is_remote = device.type != "cpu"

    def send(self, batch: Batch) -> dict[str, Any]:
        return to_tensors(batch)

    def receive(self, batch: dict[str, Any]) -> dict[str, Any]:
        return self._moved(batch, non_blocking=False)

    def _moved(self, batch: dict[str, Any], non_blocking: bool) -> dict[str, Any]:
        return {
            key: self._move(value, non_blocking) if isinstance(value, torch.Tensor) else value
            for key, value in batch.items()
        }

    def _move(self, tensor: torch.Tensor, non_blocking: bool) -> torch.Tensor:
        return tensor.to(self.device, non_blocking=non_blocking)


class CudaDelivery(TensorDelivery):
    """Gathers into pinned buffers and copies them on a side stream, ahead of the consumer.

    The caller never sees a pinned buffer, so no copy of its own can race with their reuse.
    """

    def __init__(self, device: torch.device, spares: int) -> None:
        super().__init__(device, spares)
        self.is_remote = True
        self.buffers = BufferPool(spares, self._pinned)
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def send(self, batch: Batch) -> dict[str, Any]:
        with torch.cuda.stream(self._stream):
            copied = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
            try:
                return self._moved(to_tensors(batch), non_blocking=True)
            finally:
                # `batch` keeps its buffers out of the pool until the copies have left them.
                copied.record(self._stream)
                copied.synchronize()

    def receive(self, batch: dict[str, Any]) -> dict[str, Any]:
        # The memory belongs to the side stream, which must not reuse it under the caller's kernels.
        stream = torch.cuda.current_stream(self.device)
        for value in batch.values():
            if isinstance(value, torch.Tensor):
                value.record_stream(stream)
        return batch

    def _pinned(self, size: int) -> Array:
        with torch.cuda.device(self.device):  # else this thread would wake GPU 0
            return torch.empty(size, dtype=torch.uint8, pin_memory=True).numpy()
