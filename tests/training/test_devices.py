"""The GPU path: on a GPU where there is one, and against a stand-in for CUDA everywhere."""

import numpy as np
import pytest
import torch

import epistore
from epistore import Loader
from tests.expected import Expected
from tests.processes import eventually
from tests.stores import episode, write
from tests.training.cuda_stand_in import CudaStandIn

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


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["windows", "transitions"])
def test_mixes_goals_maps_and_new_names_can_be_resident(store, tmp_path, device, kind):
    wide = [episode(n, 6, 48, width=4) | {"terminated": np.zeros(6, bool)} for n in (7, 8)]
    for each in wide:
        each["frames/side"] = each["frames/top"][::-1]
        each["actions"] = each["actions"].astype(np.float64)
    ending = Expected(wide[1], {"observations": np.full(3, 0.5)})
    other = write(tmp_path / "other", [wide[0], ending])
    goals = {"goal": epistore.Goals(future=0.5, random=0.5)}
    if kind == "windows":
        a = store.windows([-1, 0, 1], pad={"actions": -3}, goals=goals)
        b = other.windows([0, 1], pad="edge", goals=goals)
    else:
        a, b = store.transitions(2, goals=goals), other.transitions(goals=goals)
    doubled = b.map(lambda batch: batch | {"rewards": 2 * batch["rewards"]}, "rewards")
    mixed = epistore.mix({"a": a, "b": doubled}, {"a": 1, "b": 1}, pad_to={"actions": 5})
    samples = mixed.rename({"frames/top": "frames/base"})
    plain, kept = Loader(samples, 7), Loader(samples, 7, device=device, resident=True)
    for _ in range(2):
        assert_equal_batches(list(kept), list(plain), device)


@cuda
def test_a_slow_consumer_on_its_own_stream_sees_whole_batches(store):
    windows, sums = store.windows(8), []
    with torch.cuda.stream(torch.cuda.Stream()):
        for batch in Loader(windows, 4, device="cuda", workers=3):
            torch.cuda._sleep(20_000_000)
            sums.append(batch["frames/top"].sum())
    torch.cuda.synchronize()
    assert [int(each) for each in sums] == [int(b["frames/top"].sum()) for b in Loader(windows, 4)]


@pytest.mark.parametrize("codec", ["raw", "lz4"])
def test_a_pinned_buffer_is_not_reused_before_its_copy_has_finished(
    store, tmp_path, monkeypatch, codec
):
    windows = epistore.ingest(store, tmp_path / "copy", codec=codec, workers=1).windows(8)
    expected = list(Loader(windows, 2))
    gpus = CudaStandIn(monkeypatch)
    found = list(Loader(windows, 2, device="cuda", workers=3))
    assert_equal_batches(found, expected, "cpu")
    assert 0 < len(gpus.pinned) <= 5
    assert gpus.recorded == ["main"] * len(found) * len(found[0])
    if codec == "lz4":  # the decoders' own memory was pinned
        assert eventually(lambda: len(gpus.unpinned) == len(gpus.pinned))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("device", ["cuda", "cuda:3"])
def test_a_rank_touches_no_gpu_but_its_own(store, monkeypatch, device, workers):
    gpus = CudaStandIn(monkeypatch)
    loader = Loader(store.windows(8), 2, device=device, workers=workers)
    if device == "cuda":
        torch.cuda.set_device(3)  # as a trainer does, after the loader was made
    assert len(list(loader)) == 27
    assert gpus.contexts == {3}


def test_only_a_views_own_episodes_are_kept_on_the_device(store, monkeypatch):
    gpus = CudaStandIn(monkeypatch)
    windows = store.select([1, 1]).windows(2, ["frames", "timesteps"])
    expected = list(Loader(windows, 4))
    assert_equal_batches(list(Loader(windows, 4, device="cuda", resident=True)), expected, "cpu")
    assert max(gpus.uploads) == (1 + 2) * 48 * 48 * 3  # padding, and the episode's two frames


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ["u2", "u4", "u8", "f2", "c8"])
def test_any_dtype_can_be_resident(path, device, dtype):
    store = write(path, [{"observations": np.arange(-4, 5).astype(dtype)}])
    for samples in (store.windows(2), store.transitions()):
        found = next(iter(Loader(samples, 9, shuffle=False, device=device, resident=True)))
        assert found["observations"].tolist() == samples[:]["observations"].tolist()


@pytest.mark.parametrize("resident", [False, True])
def test_a_device_without_float64_gets_float32_and_a_note(path, monkeypatch, caplog, resident):
    def to(tensor, target, real=torch.Tensor.to, **options):
        if isinstance(target, torch.dtype):
            return real(tensor, target)
        assert tensor.dtype != torch.float64, "MPS has no float64"
        return tensor

    monkeypatch.setattr(torch.Tensor, "to", to)
    name = f"wide_{resident}"
    windows = write(path, [{name: np.arange(4) / 2}]).windows(1)
    batch = next(iter(Loader(windows, 4, shuffle=False, device="mps", resident=resident)))
    assert torch.equal(batch[name][:, 0], torch.arange(4) / 2)
    assert f"'{name}' is torch.float64" in caplog.text


def test_other_devices_get_their_batches_and_a_missing_gpu_is_named(store):
    batch = next(
        iter(Loader(store.windows(2), 4, device="meta", transform=lambda b, _: b["actions"]))
    )
    assert batch.is_meta
    if not torch.cuda.is_available():
        for resident in (False, True):
            with pytest.raises(epistore.EpistoreError, match="no GPU"):
                Loader(store.windows(2), 4, device="cuda", resident=resident)


@pytest.mark.parametrize("device", DEVICES)
def test_float_frames(device):
    frames = torch.arange(2 * 4 * 5 * 3, dtype=torch.uint8).reshape(1, 2, 4, 5, 3)
    expected = frames.permute(0, 1, 4, 2, 3) / 255
    torch.testing.assert_close(epistore.float_frames(frames.to(device)).cpu(), expected)
    assert epistore.float_frames(frames.to(device), torch.bfloat16).dtype == torch.bfloat16
    np.testing.assert_array_equal(epistore.float_frames(frames.numpy()), expected.numpy())
    with pytest.raises(epistore.EpistoreError, match="uint8"):
        epistore.float_frames(expected)
