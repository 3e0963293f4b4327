"""Augment against the changes of colour spelt out one by one, and crops found by search."""

import numpy as np
import pytest
import torch

import epistore
from epistore import Augment
from tests.stores import write

PICTURE = np.random.default_rng(0).integers(60, 140, (12, 14, 3), np.uint8)
DEPTH = np.arange(12 * 14, dtype=np.uint16).reshape(12, 14, 1)


@pytest.fixture
def store(path):
    frames = {"top": PICTURE, "side": PICTURE, "wrist_depth": PICTURE, "range": DEPTH}
    steps = {f"frames/{name}": np.stack([each] * 80) for name, each in frames.items()}
    return write(path, [steps | {"actions": np.arange(80.0)}])


def first_batch(windows, augment, **options):
    return next(iter(epistore.Loader(windows, 80, transform=augment, **options)))


def corner_of(crop, picture):
    views = np.lib.stride_tricks.sliding_window_view(picture, crop.shape)
    ((row, column, _),) = np.argwhere((views == crop).all(axis=(3, 4, 5)))
    return row, column


def test_a_crop_may_lie_anywhere_and_only_colour_cameras_change_colour(store):
    windows = store.windows(2, pad="edge")
    cropped = first_batch(windows, Augment(crop=(9, 12)), numpy=True)
    coloured = first_batch(windows, Augment(crop=(9, 12), color=0.3), numpy=True)
    for key, picture in [("frames/top", PICTURE), ("frames/range", DEPTH)]:
        assert (cropped[key].shape[:4], cropped[key].dtype) == ((80, 2, 9, 12), picture.dtype)
        corners = [[corner_of(crop, picture) for crop in window] for window in cropped[key]]
        assert all(first == second for first, second in corners)
        assert {first for first, _ in corners} == set(np.ndindex(4, 3))
    changed = {key for key in cropped if not np.array_equal(cropped[key], coloured[key])}
    assert changed == {"frames/top", "frames/side"}


@pytest.mark.parametrize("size", [(12, 14), (11, 13), (300, 300)])
def test_colour_is_saturation_then_brightness_then_contrast(size):
    picture = np.random.default_rng(1).integers(0, 256, (*size, 3), np.uint8)
    picture[0, :3] = [(70, 70, 70), (130, 130, 130), (130, 90, 70)]  # none of which is ever cut off
    found = Augment(color=0.3)({"frames/top": np.stack([picture] * 20)}, seed=0)["frames/top"]
    grey = (picture @ [0.299, 0.587, 0.114])[..., None]
    terms = np.stack(np.broadcast_arrays(grey, picture - grey, 127.5), axis=-1)
    factors = []
    for result in found:
        inside = (result > 0) & (result < 255)
        gain, colour_gain, rest = np.linalg.lstsq(terms[inside], result[inside], rcond=None)[0]
        brightness, contrast, saturation = gain / (1 - rest), 1 - rest, colour_gain / gain
        expected = ((grey + (picture - grey) * saturation) * brightness - 127.5) * contrast + 127.5
        assert abs(result - expected.clip(0, 255)).max() < 0.7
        factors.append((brightness, contrast, saturation))
    assert abs(np.subtract(factors, 1)).max() < 0.31
    assert np.ptp(factors, axis=0).min() > 0.3


def test_a_sample_shares_one_draw_for_each_camera(store):
    transitions = store.transitions(goals={"goal": epistore.Goals(future=1)})
    batch = first_batch(transitions, Augment(crop=(8, 8), color=0.5))
    top, has_next = batch["frames/top"], batch["masks/next/frames/top"]
    assert (top.shape, top.dtype, len(top.unique(dim=0))) == ((80, 8, 8, 3), torch.uint8, 80)
    assert torch.equal(top, batch["goal/frames/top"])
    assert torch.equal(top[has_next], batch["next/frames/top"][has_next])
    assert not torch.equal(top, batch["frames/side"])


def test_padding_stays_black():
    frames = torch.from_numpy(np.stack([[0 * PICTURE, PICTURE]] * 20))
    given = frames.clone()
    found = Augment(color=1)({"frames/top": frames})["frames/top"]
    assert not found[:, 0].any()
    assert found[:, 1].any()
    assert torch.equal(frames, given)


def test_a_resumed_loader_sees_the_same_pixels(store):
    def loader(seed=0):
        return epistore.Loader(store.windows(1), 20, False, seed, transform=Augment((8, 8), 0.3))

    whole, resumed = loader(), loader()
    batches = iter(whole)
    first = next(batches)["frames/top"]
    resumed.load_state_dict(whole.state_dict())
    second = next(batches)["frames/top"]
    assert torch.equal(second, next(iter(resumed))["frames/top"])
    assert not torch.equal(first, second)
    assert not torch.equal(first, next(iter(loader(seed=1)))["frames/top"])


def test_a_dataloaders_batches_follow_torchs_seed(store):
    augment = Augment((8, 8), 0.3)
    batch = next(iter(torch.utils.data.DataLoader(store.windows(2), 4)))
    torch.manual_seed(0)
    first, second = augment(batch), augment(batch)
    torch.manual_seed(0)
    assert torch.equal(first["frames/top"], augment(batch)["frames/top"])
    assert not torch.equal(first["frames/top"], second["frames/top"])
    assert first["actions"] is batch["actions"]


def test_the_work_stays_on_the_batchs_device():
    frames = torch.empty(4, 2, 12, 14, 3, dtype=torch.uint8, device="meta")
    found = Augment((8, 8), 0.3)({"frames/top": frames})["frames/top"]
    assert (found.device, found.shape) == (frames.device, (4, 2, 8, 8, 3))


def test_what_cannot_be_augmented_is_refused(store):
    windows = store.windows(2)
    for call, message in [
        (lambda: Augment(crop=8), "a height and a width"),
        (lambda: Augment(color=30), "from 0 to 1"),
        (lambda: Augment((13, 8))(windows[:2]), "frames of 12x14"),
        (lambda: Augment((8, 8))(windows[0]), "one sample"),
        (lambda: Augment((8, 8))({"frames/top": PICTURE}), "has the shape"),
        (lambda: Augment((8, 8))(windows.rename({"frames": "images"})[:2]), "frames/<camera>"),
    ]:
        with pytest.raises(epistore.EpistoreError, match=message):
            call()
