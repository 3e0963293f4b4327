"""torch's CUDA calls on the CPU, so that the real code of the GPU path runs everywhere."""

import ctypes
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import torch


class CudaStandIn:
    """It copies as late as CUDA may: only when an event is waited for.

    As in CUDA, each thread starts on GPU 0, and making a GPU current through a stream opens a
    context on it.
    """

    def __init__(self, monkeypatch):
        self.pinned, self.recorded, self.uploads, self.contexts = [], [], [], set()
        self.unpinned = []
        self._thread = threading.local()
        self._empty, self._to = torch.empty, torch.Tensor.to
        replacements = {
            "is_available": lambda: True,
            "current_device": self._current,
            "set_device": lambda index: setattr(self._thread, "gpu", index),
            "device": self._device,
            "stream": self._stream,
            "Stream": lambda device: SimpleNamespace(gpu=device.index),
            "Event": self._event,
            "current_stream": lambda device: "main",
            "cudart": lambda: SimpleNamespace(
                cudaHostRegister=self._register, cudaHostUnregister=self.unpinned.append
            ),
            "check_error": lambda code: None,
        }
        for name, replacement in replacements.items():
            monkeypatch.setattr(torch.cuda, name, replacement)
        monkeypatch.setattr(torch, "empty", self._empty_or_pinned)
        monkeypatch.setattr(torch.Tensor, "to", lambda t, *a, **k: self._move(t, *a, **k))
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda _, s: self.recorded.append(s))

    def _current(self):
        return getattr(self._thread, "gpu", 0)

    @contextmanager
    def _device(self, device):
        before, self._thread.gpu = self._current(), device.index
        yield
        self._thread.gpu = before

    @contextmanager
    def _stream(self, stream):
        self.contexts |= {stream.gpu, self._current()}  # leaving restores the earlier GPU's stream
        yield

    def _event(self, blocking):
        copies = self._thread.copies = []

        def synchronize():
            for target, source in copies:
                target.view(-1).view(torch.uint8).copy_(torch.from_numpy(source))

        return SimpleNamespace(record=lambda stream: None, synchronize=synchronize)

    def _empty_or_pinned(self, *size, pin_memory=False, **options):
        if not pin_memory:
            return self._empty(*size, **options)
        self.contexts.add(self._current())
        self.pinned.append(memory := np.empty(size, np.uint8))
        return torch.from_numpy(memory)

    def _register(self, address, size, flags):
        self.contexts.add(self._current())
        self.pinned.append(np.frombuffer((ctypes.c_uint8 * size).from_address(address), np.uint8))

    def _move(self, tensor, target, non_blocking=False):
        if getattr(target, "type", None) != "cuda":
            return self._to(tensor, target)
        self.contexts.add(target.index)
        self.uploads.append(tensor.nbytes)
        for memory in self.pinned if non_blocking else ():
            if 0 <= (start := tensor.data_ptr() - memory.ctypes.data) < len(memory):
                # Only the address is kept, which does not keep the buffer out of its pool.
                self._thread.copies.append(
                    (torch.zeros_like(tensor), memory[start:][: tensor.nbytes])
                )
                return self._thread.copies[-1][0]
        return tensor.clone()  # pageable memory is staged at once
