from itertools import pairwise

import numpy as np

from tests.expected import Expected


def build(folder):
    """As OGBench publishes them."""
    train = write_ogbench(folder / "visual-cube-v0.npz", (5, 8, 4), "train")
    return train + write_ogbench(folder / "visual-cube-v0-val.npz", (6,), "val")


def write_ogbench(path, lengths, split, side=12):
    bounds = np.cumsum((0, *lengths))
    rows = bounds[-1]
    rng = np.random.default_rng(rows)
    frames = rng.integers(256, size=(rows, side, side, 3), dtype=np.uint8)
    actions, qpos = rng.random((2, rows, 3), np.float32)
    terminals = np.isin(np.arange(rows) + 1, bounds)
    np.savez_compressed(path, observations=frames, actions=actions, terminals=terminals, qpos=qpos)
    episodes = []
    for start, stop in pairwise(bounds):
        steps = slice(start, stop - 1)
        fields = {
            "frames/image": frames[steps],
            "actions": actions[steps],
            "qpos": qpos[steps],
            "terminated": np.zeros(stop - start - 1, bool),
            "truncated": terminals[start + 1 : stop],
        }
        final = {"frames/image": frames[stop - 1], "qpos": qpos[stop - 1]}
        episodes.append(Expected(fields, final, {"splits": [split]}))
    return episodes
