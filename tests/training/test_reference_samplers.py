"""The windows of the field's usual loaders, each restated as a plain loop."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import epistore
from tests.expected import Expected, assert_same
from tests.stores import episode, make_store, write

LENGTHS = [30, 1, 7, 8, 9, 16, 120]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return make_store(tmp_path_factory.mktemp("samplers") / "s", LENGTHS, per_part=3)


def assert_windows(windows, expected):
    assert len(windows) == len(expected) > 0
    batch = windows[:]
    for key in expected[0]:
        assert_same(batch[key], np.stack([window[key] for window in expected]), key)


def test_diffusion_policy(data):
    store, episodes = data
    horizon, before, after = 16, 1, 7
    expected = []
    for fields in episodes:
        length = len(fields["actions"])
        for start in range(-before, length - horizon + after + 1):
            rows = [min(max(start + j, 0), length - 1) for j in range(horizon)]
            expected.append(
                {"frames/top": fields["frames/top"][rows[:2]], "actions": fields["actions"][rows]}
            )
    offsets = {"frames/top": [-1, 0], "actions": range(-1, 15)}
    assert_windows(store.windows(offsets, pad="edge", anchors=slice(-7)), expected)
    assert len(expected) == sum(max(0, length - 7) for length in LENGTHS)


def test_act(data):
    store, episodes = data
    expected = []
    for fields in episodes:
        for t in range(len(fields["actions"])):
            actions, real = np.zeros((100, 2), np.float32), fields["actions"][t : t + 100]
            actions[: len(real)] = real
            is_pad = np.arange(100) >= len(real)
            expected.append(
                {
                    "frames/top": fields["frames/top"][t : t + 1],
                    "actions": actions,
                    "masks/actions": ~is_pad,
                }
            )
    assert_windows(store.windows({"frames/*": [0], "actions": 100}), expected)


def test_dino_wm(data):
    store, episodes = data
    frames, skip = 3, 5
    expected = [
        {
            "frames/top": fields["frames/top"][start : start + frames * skip : skip],
            "actions": fields["actions"][start : start + frames * skip].reshape(frames, skip, 2),
        }
        for fields in episodes
        for start in range(len(fields["actions"]) - frames * skip + 1)
    ]
    steps = np.arange(frames * skip).reshape(frames, skip)
    assert_windows(store.windows({"frames/top": steps[:, 0], "actions": steps}, pad=None), expected)


def test_decision_transformer(path):
    episodes = [
        episode(n, length) | {"terminated": np.arange(length) == length - 1}
        for n, length in enumerate(LENGTHS)
    ]
    fills = {"observations": 0, "actions": -10, "rewards": 0, "terminated": 2}
    fills |= {"returns_to_go": 0, "timesteps": 0}
    context, expected = 20, []
    for fields in episodes:
        length = len(fields["rewards"])
        fields = fields | {
            "terminated": fields["terminated"].astype(np.int64),
            "timesteps": np.arange(length),
            "returns_to_go": np.array([fields["rewards"][t:].sum() for t in range(length)]),
        }
        for start in range(length):
            missing = max(0, start + context - length)
            window = {"masks/actions": np.arange(context) >= missing}
            for name, fill in fills.items():
                real = fields[name][start : start + context]
                window[name] = np.concatenate(
                    [np.full((missing, *real.shape[1:]), fill, real.dtype), real]
                )
            expected.append(window)
    store = write(path, episodes, per_part=3)
    assert_windows(store.windows(context, fields=list(fills), pad=fills, align="right"), expected)


def test_returns_to_go(path):
    store = write(path, [{"rewards": [np.nan]}, {"rewards": [2.0, 0, 5]}, {"rewards": [np.inf]}])
    assert store.windows({"returns_to_go": 4})[1]["returns_to_go"].tolist() == [7, 5, 5, 0]


def test_lerobot(data):
    store, episodes = data
    deltas, expected = [3, -1, 0, 1], []
    for fields in episodes:
        length = len(fields["actions"])
        for t in range(length):
            rows = [min(max(t + d, 0), length - 1) for d in deltas]
            is_pad = np.array([not 0 <= t + d < length for d in deltas])
            expected.append({"actions": fields["actions"][rows], "masks/actions": ~is_pad})
    assert_windows(store.windows({"actions": deltas}, pad="edge"), expected)


def test_text_reaches_a_batch_only_when_asked_for(path):
    attrs = [{"task": "push", "success": True}, {"success": False}]
    episodes = [
        Expected({"x": [n, n], "words": [f"{n}a", f"{n}b"]}, attrs=attrs[n]) for n in (0, 1)
    ]
    store = write(path, episodes)
    assert "words" not in store.windows(2)[0]
    windows = store.windows(2, fields=["x", "words"], attrs=["task", "success"])
    per_item = torch.utils.data.ConcatDataset([windows])
    loaders = [DataLoader(windows, 4, num_workers=1), DataLoader(per_item, 4)]
    for loader in (*loaders, epistore.Loader(windows, 4, shuffle=False)):
        (batch,) = loader
        assert list(batch["task"]) == ["push", "push", "", ""]
        assert batch["success"].tolist() == [True, True, False, False]
        assert batch["words"] == [["0a", "0b"], ["0b", ""], ["1a", "1b"], ["1b", ""]]
