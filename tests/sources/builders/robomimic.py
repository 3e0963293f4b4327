import json

import numpy as np

from tests.expected import Expected
from tests.sources.hdf5_files import flags, noise, write

ENV_ARGS = {"env_name": "Lift", "type": 1}


def recorded(numbers=(0, 1, 2, 10)):
    """The arrays of a file, and its episodes."""
    arrays, episodes = {}, []
    for i in numbers:
        length = 3 + i % 4
        image = noise(length + 1, 8, 6, 3, dtype="uint8", seed=i)
        position = noise(length + 1, 3, dtype="float64", seed=i)
        own = {
            "actions": noise(length, 7, dtype="float64", seed=i),
            "action_dict/gripper": noise(length, 1, seed=i),
            "states": noise(length, 9, dtype="float64", seed=i),
            "rewards": noise(length, dtype="float64", seed=i),
            "dones": flags(length, -2, -1).astype(np.int64),
        }
        members = own | {
            "obs/agentview_image": image[:-1],
            "next_obs/agentview_image": image[1:],
            "obs/eef_pos": position[:-1],
            "next_obs/eef_pos": position[1:],
        }
        arrays |= {f"data/demo_{i}/{key}": rows for key, rows in members.items()}
        seen = {"frames/agentview_image": image, "observations/eef_pos": position}
        fields = own | {name: rows[:-1] for name, rows in seen.items()}
        episodes.append(Expected(fields, {name: rows[-1] for name, rows in seen.items()}))
    return arrays, episodes


def build(folder):
    arrays, episodes = recorded()
    masks = {"train": [10, 0, 1], "valid": [2], "20_percent": [10]}
    for name, numbers in masks.items():
        arrays[f"mask/{name}"] = np.array([f"demo_{i}" for i in numbers], "S")
    attrs = {"data": {"total": 17, "env_args": json.dumps(ENV_ARGS)}}
    write(folder / "image.hdf5", arrays, attrs, compression="gzip")
    splits = (["train"], ["train"], ["valid"], ["20_percent", "train"])
    for episode, names in zip(episodes, splits, strict=True):
        episode.attrs = {"splits": names, "env_args": ENV_ARGS}
    return episodes
