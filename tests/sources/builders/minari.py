"""Datasets that Minari's own package writes, and what it reads back from them."""

import numpy as np
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

from tests.expected import Expected
from tests.sources.hdf5_files import flags, noise

OBSERVATIONS = spaces.Dict(
    {
        "front": spaces.Box(0, 255, (32, 40, 3), np.uint8),
        "grey": spaces.Box(0, 255, (32, 32), np.uint8),
        "mission": spaces.Text(12, min_length=0, charset="abé "),
        "pair": spaces.Tuple((spaces.Discrete(5, start=-2), spaces.Box(-np.inf, np.inf, (2, 3)))),
        "switches": spaces.MultiBinary((2, 2)),
        "dials": spaces.MultiDiscrete([[3, 4], [5, 6]]),
    }
)
ACTIONS = spaces.Dict({"move": spaces.Box(-1, 1, (2,)), "say": spaces.Text(5)})


def samples(space, count):
    if isinstance(space, spaces.Dict):
        return {key: samples(subspace, count) for key, subspace in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(samples(subspace, count) for subspace in space)
    values = [space.sample() for _ in range(count)]
    return values if isinstance(space, spaces.Text) else np.stack(values)


def record(
    folder, storage, observations=OBSERVATIONS, actions=ACTIONS, lengths=(4, 1, 6), **options
):
    """Write a dataset into `folder/data`."""
    folder.mkdir(parents=True, exist_ok=True)
    observations.seed(0)
    actions.seed(1)
    dataset = MinariStorage.new(folder / "data", observations, actions, None, storage, **options)
    dataset.update_episodes(
        EpisodeBuffer(
            id=i,
            seed=2**63 + i,
            options={"goal": {"x": i}},
            observations=samples(observations, length + 1),
            actions=samples(actions, length),
            rewards=noise(length, dtype="float64", seed=i).tolist(),
            terminations=(flags(length, -1) & (i % 2 == 0)).tolist(),
            truncations=(flags(length, -1) & (i % 2 == 1)).tolist(),
            infos={"ok": flags(length + 1, 0).tolist(), "pose": noise(length + 1, 2, 2, seed=i)},
        )
        for i, length in enumerate(lengths)
    )
    return folder / "data"


def leaves(value, path):
    if not isinstance(value, dict | tuple):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, item in items for k, v in leaves(item, f"{path}/{key}").items()}


def as_minari_reads(data):
    storage = MinariStorage.read(data)
    episodes = []
    for i in range(storage.total_episodes):
        [found], [attrs] = storage.get_episodes([i]), storage.get_episode_metadata([i])
        seen = leaves(found["infos"] or {}, "infos")
        for name, rows in leaves(found["observations"], "observations").items():
            if getattr(rows, "dtype", None) == np.uint8 and rows.ndim > 2:
                camera = name.partition("/")[2] or "image"
                name, rows = f"frames/{camera}", rows.reshape(*rows.shape[:3], -1)
            seen[name] = rows
        fields = {name: rows[:-1] for name, rows in seen.items()} | {
            **leaves(found["actions"], "actions"),
            "rewards": found["rewards"],
            "terminated": found["terminations"],
            "truncated": found["truncations"],
        }
        attrs = {key: attrs[key] for key in ("id", "seed", "options") if key in attrs}
        episodes.append(Expected(fields, {name: rows[-1] for name, rows in seen.items()}, attrs))
    return episodes


def build(folder):
    storages = ("arrow", "hdf5", "parquet")
    datasets = [record(folder / "lab" / f"{storage}-v0", storage) for storage in storages]
    (folder / "lab" / "namespace_metadata.json").write_text("{}")
    return [episode for data in datasets for episode in as_minari_reads(data)]
