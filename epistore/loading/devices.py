"""Deliveries of torch tensors, on the CPU and on accelerators."""

import os
import weakref
from functools import cache
from typing import Any

import torch

from epistore.core.errors import UsageError
from epistore.core.progress import log_note
from epistore.core.rows import Array
from epistore.loading.delivery import Delivery
from epistore.loading.tensors import to_tensors
from epistore.sampling.plan import Batch

_ON_MPS = {torch.float64: torch.float32, torch.complex128: torch.complex64}


def check_device(device: Any) -> torch.device:
    try:
        parsed = torch.device("cpu" if device is None else device)
    except (RuntimeError, TypeError) as error:
        raise UsageError(f"{device!r} is not a device: {error}") from error
    if parsed.type == "cuda" and not torch.cuda.is_available():
        raise UsageError(f"device={str(parsed)!r}, but torch finds no GPU. Leave `device` out.")
    return parsed


def current_device(device: Any) -> torch.device:
    """The device, with the current GPU for a bare "cuda". Call it on the caller's own thread."""
    parsed = check_device(device)
    if parsed.type == "cuda" and parsed.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return parsed


def delivery_to(device: torch.device) -> Delivery:
    return (CudaDelivery if device.type == "cuda" else TensorDelivery)(device)


def move(key: str, value: Any, device: torch.device, non_blocking: bool = False) -> Any:
    """A tensor on the device, in a dtype that it has. Anything else is left as it is."""
    if not isinstance(value, torch.Tensor):
        return value
    if device.type == "mps" and value.dtype in _ON_MPS:
        _note_narrowed(key, value.dtype)
        value = value.to(_ON_MPS[value.dtype])
    return value.to(device, non_blocking=non_blocking)


@cache
def _note_narrowed(key: str, dtype: torch.dtype) -> None:
    log_note(f"{key!r} is {dtype}, which an mps device lacks, so it is served as {_ON_MPS[dtype]}")


class TensorDelivery(Delivery):
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def send(self, batch: Batch) -> dict[str, Any]:
        return to_tensors(batch)

    def receive(self, batch: dict[str, Any]) -> dict[str, Any]:
        if self._device.type == "cpu":
            return batch
        return {key: move(key, value, self._device) for key, value in batch.items()}


class CudaDelivery(Delivery):
    """Gathers into pinned buffers and copies them on a side stream, ahead of the consumer.

    The caller never sees a pinned buffer, so no copy of its own can race with their reuse.

    A new thread's current GPU is number 0, and even leaving a stream's context would open a CUDA
    context there, of some 500 MB for each rank. So all CUDA calls are made inside `cuda.device`.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def send(self, batch: Batch) -> dict[str, Any]:
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            copied = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
            try:
                tensors = to_tensors(batch).items()
                return {key: move(key, v, self._device, non_blocking=True) for key, v in tensors}
            finally:
                # `batch` keeps its buffers out of the pool until the copies have left them.
                copied.record(self._stream)
                copied.synchronize()

    def receive(self, batch: dict[str, Any]) -> dict[str, Any]:
        # The memory belongs to the side stream, which must not reuse it under the caller's kernels.
        stream = torch.cuda.current_stream(self._device)
        for value in batch.values():
            if isinstance(value, torch.Tensor):
                value.record_stream(stream)
        return batch

    def new_memory(self, size: int) -> Array:
        with torch.cuda.device(self._device):
            return torch.empty(size, dtype=torch.uint8, pin_memory=True).numpy()

    def pinned(self, memory: Array) -> Array:
        runtime, address = torch.cuda.cudart(), memory.ctypes.data  # type: ignore[no-untyped-call]
        with torch.cuda.device(self._device):
            torch.cuda.check_error(runtime.cudaHostRegister(address, len(memory), 0))
        weakref.finalize(memory, _unpin, self._device, address, os.getpid()).atexit = False
        return memory


def _unpin(device: torch.device, address: int, process: int) -> None:
    if process == os.getpid():  # a forked child may not use CUDA
        with torch.cuda.device(device):
            torch.cuda.cudart().cudaHostUnregister(address)  # type: ignore[no-untyped-call]
