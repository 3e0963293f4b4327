"""The GPU path: on a GPU where there is one, and against a stand-in for CUDA everywhere."""

import contextlib
import threading

import numpy as np
import pytest
import torch

import epistore
from epistore import Loader
from epistore.loading import devices
from tests.expected import Expected
from tests.stores import episode, write

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=cuda)]


@pytest.fixture
def store(path):
    episodes = [
        Expected(
            episode(n, length, 48) | {"terminated": np.arange(length) == length - 1},
            attrs={"task": str(n)},
        )
        for n, length in enumerate([30, 2, 21])
    ]
    return write(path, episodes, "lz4", per_part=2).select([2, 1, 0])


def assert_equal_batches(found, expected, device):
    assert len(found) == len(expected) > 0
    for left, right in zip(found, expected, strict=True):
        assert left.keys() == right.keys()
        for key, values in right.items():
            if isinstance(values, list):
                assert left[key] == values
            else:
                assert (left[key].device.type, left[key].dtype) == (device, values.dtype)
                assert torch.equal(left[key].cpu(), values), key


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("resident", [False, True])
@pytest.mark.parametrize("kind", ["padded", "edge", "transitions"])
def test_batches_on_a_device_equal_those_on_the_host(store, device, resident, kind):
    fills = {"actions": -10, "terminated": 2, "frames/top": 0, "returns_to_go": 0}
    windows = {
        "padded": store.windows(4, list(fills), fills, align="right", attrs="task"),
        "edge": store.windows([[-1, 0], [2, 3]], pad="edge"),
        "transitions": store.transitions(3),
    }[kind]
    options = {"batch_size": 4, "rank": 2, "world_size": 3, "drop_last": False}
    found = list(Loader(windows, device=device, resident=resident, **options))
    assert found[-1]["episode"].tolist() == [-1]
    if resident and kind == "padded":  # filler has no values to agree on
        found[-1] = {key: value for key, value in found[-1].items() if key not in fills}
    expected = list(Loader(windows, **options))
    expected[-1] = {key: expected[-1][key] for key in found[-1]}
    assert_equal_batches(found, expected, device)


@cuda
def test_a_slow_consumer_on_its_own_stream_sees_whole_batches(store):
    windows, sums = store.windows(8), []
    with torch.cuda.stream(torch.cuda.Stream()):
        for batch in Loader(windows, 4, device="cuda", workers=3):
            torch.cuda._sleep(20_000_000)
            sums.append(batch["frames/top"].sum())
    torch.cuda.synchronize()
    assert [int(each) for each in sums] == [int(b["frames/top"].sum()) for b in Loader(windows, 4)]


def test_a_pinned_buffer_is_not_reused_before_its_copy_has_finished(store, monkeypatch):
    """The stand-in copies as late as CUDA may: only when its event is waited for."""
    queued, pinned, recorded = threading.local(), [], []

    class Event:
        def __init__(self, blocking):
            queued.copies = []

        def record(self, stream):
            self.copies = queued.copies

        def synchronize(self):
            for target, address, size in self.copies:
                memory = next((p for p in pinned if p.ctypes.data == address), None)
                if memory is not None:
                    target.view(-1).view(torch.uint8).copy_(torch.from_numpy(memory[:size]))

    class Delayed(devices.CudaDelivery):
        def _pinned(self, size):
            pinned.append(memory := np.empty(size, np.uint8))
            return memory

        def _move(self, tensor, non_blocking):
            if not any(p.ctypes.data == tensor.data_ptr() for p in pinned):
                return tensor.clone()  # pageable memory is staged at once
            queued.copies.append(
                (target := torch.zeros_like(tensor), tensor.data_ptr(), tensor.nbytes)
            )
            return target

    windows = store.windows(8)
    expected = list(Loader(windows, 2))
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: "side")
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: "main")
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda _, stream: recorded.append(stream))
    monkeypatch.setattr(
        devices, "delivery_to", lambda d, spares: Delayed(torch.device("cpu"), spares)
    )
    found = list(Loader(windows, 2, device="cuda", workers=3))
    assert_equal_batches(found, expected, "cpu")
    assert 0 < len(pinned) <= 5
    assert recorded == ["main"] * len(found) * len(found[0])


def test_other_devices_get_their_batches_and_a_missing_gpu_is_named(store):
    batch = next(
        iter(Loader(store.windows(2), 4, device="meta", transform=lambda b, _: b["actions"]))
    )
    assert batch.is_meta
    if not torch.cuda.is_available():
        with pytest.raises(epistore.EpistoreError, match="no GPU"):
            Loader(store.windows(2), 4, device="cuda")


@pytest.mark.parametrize("device", DEVICES)
def test_float_frames(device):
    frames = torch.arange(2 * 4 * 5 * 3, dtype=torch.uint8).reshape(1, 2, 4, 5, 3)
    expected = frames.permute(0, 1, 4, 2, 3) / 255
    torch.testing.assert_close(epistore.float_frames(frames.to(device)).cpu(), expected)
    assert epistore.float_frames(frames.to(device), torch.bfloat16).dtype == torch.bfloat16
    np.testing.assert_array_equal(epistore.float_frames(frames.numpy()), expected.numpy())
    with pytest.raises(epistore.EpistoreError, match="uint8"):
        epistore.float_frames(expected)
