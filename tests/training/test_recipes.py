"""The function that the manual's page on sampling offers for copying."""

import re
from itertools import groupby

import numpy as np

from tests.test_examples import ROOT


def recipe(name):
    page, names = (ROOT / "docs/sampling.md").read_text(), {"np": np}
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
