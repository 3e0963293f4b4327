"""The functions that the manual's page on sampling offers for copying."""

import re
from itertools import groupby

import numpy as np
import torch

import epistore
from tests.stores import write
from tests.test_examples import ROOT


def recipe(name):
    page, names = (ROOT / "docs/sampling.md").read_text(), {"np": np, "torch": torch}
    exec(re.search(rf"^def {name}\(.*?\n\n\n", page, re.S | re.M)[0], names)
    return names[name]


def test_the_idle_filter_follows_its_rule():
    random = np.random.default_rng(0)
    moves = np.repeat(np.arange(80) % 2, random.integers(1, 22, 80))
    commands = np.stack([np.cumsum(moves) * 0.01, random.uniform(0, 9e-4, len(moves))], axis=1)
    left, expected = [], []
    for is_idle, run in groupby([False, *(moves[1:] == 0)]):
        length = len(list(run))
        left += [not (is_idle and length >= 7)] * length
    for is_left, run in groupby(left):
        length = len(list(run))
        expected += [is_left and length >= 16 and step < length - 10 for step in range(length)]
    assert 0 < sum(expected) < len(expected)
    assert recipe("not_idle")(commands).tolist() == expected


def test_augmentation_is_seeded_and_agrees_within_a_sample(path):
    picture = np.random.default_rng(0).integers(0, 256, (12, 14, 3), np.uint8)
    depth = np.arange(12 * 14, dtype=np.uint16).reshape(12, 14, 1)
    frames = {"frames/top": picture, "frames/side": picture, "frames/depth": depth}
    store = write(path, [{key: np.stack([each] * 40) for key, each in frames.items()}])
    windows = store.windows(3, pad="edge", goals={"goal": epistore.Goals(future=1)})
    augment = recipe("augment")
    batch, again, other = (
        next(iter(epistore.Loader(windows, 40, seed=seed, transform=augment))) for seed in (0, 0, 1)
    )
    top = batch["frames/top"]
    assert top.shape == (40, 3, 3, 4, 6)
    assert 0 <= top.min() < top.max() <= 1
    assert torch.equal(top, again["frames/top"])
    assert not torch.equal(top, other["frames/top"])
    assert not torch.equal(top, batch["frames/side"])
    assert len(top.unique(dim=0)) == 40
    torch.testing.assert_close(top, batch["goal/frames/top"][:, None].expand_as(top))
    corners = [divmod(int(crop[0, 0, 0, 0]), 14) for crop in batch["frames/depth"]]
    assert set(np.ravel(corners)) == set(range(9))
    for crop, (row, column) in zip(batch["frames/depth"].numpy(), corners, strict=True):
        assert (crop == depth[row : row + 4, column : column + 6, 0]).all()
