"""A list of trajectories, as Decision Transformer's converter pickles it."""

import pickle

import numpy as np

from tests.expected import Expected


def trajectory(length, terminal=False):
    rng = np.random.default_rng(length)
    observations = rng.normal(size=(length + 1, 5)).astype(np.float32)
    return {
        "observations": observations[:-1],
        "next_observations": observations[1:],
        "actions": rng.normal(size=(length, 1)).astype(np.float32),
        "rewards": rng.normal(size=length).astype(np.float32),
        "terminals": (np.arange(length) == length - 1) & terminal,
    }


def expected(item):
    fields = {key: item[key] for key in ("observations", "actions", "rewards")}
    fields["terminated"] = item["terminals"]
    fields["truncated"] = np.array(
        [False] * (len(item["actions"]) - 1) + [not item["terminals"][-1]]
    )
    return Expected(fields, {"observations": item["next_observations"][-1]})


def write(file, items, protocol=4):
    file.write_bytes(pickle.dumps(items, protocol))
    return file


def build(folder):
    items = [trajectory(4), trajectory(7, terminal=True), trajectory(1), trajectory(5)]
    write(folder / "expert.pkl", items)
    return [expected(item) for item in items]
