"""Episodes as the `EpisodeWriter` of xr_teleoperate writes them."""

import json

import numpy as np

from tests.expected import Expected
from tests.sources.builders.donkeycar import save_jpeg
from tests.sources.hdf5_files import noise


def limbs(joints):
    parts = {
        "left_arm": joints[:3],
        "right_arm": joints[3:6],
        "left_ee": joints[6:],
        "right_ee": [],
    }
    unused = {"qvel": [], "torque": []}
    return {key: {"qpos": list(qpos)} | unused for key, qpos in parts.items()} | {
        "body": {"qpos": []}
    }


def build(folder):
    episodes = []
    for number, length in enumerate((5, 3, 4), 1):
        home = folder / f"episode_{number:04}"
        states, actions = noise(2, length, 7, dtype="float64")
        steps, frames = [], []
        for t in range(length):
            colors = {f"color_{c}": f"colors/{t:06}_color_{c}.jpg" for c in (0, 1)}
            frames.append([save_jpeg(home / name) for name in colors.values()])
            step = {"idx": t, "colors": colors, "depths": {}, "states": limbs(states[t])}
            steps.append(step | {"actions": limbs(actions[t]), "tactiles": None, "audios": None})
        about = {"info": {"image": {"fps": 30}}, "text": {"goal": f"stack {number}"}}
        (home / "data.json").write_text(json.dumps(about | {"data": steps}, indent=4))
        fields = {f"frames/color_{c}": np.array(frames)[:, c] for c in (0, 1)}
        fields |= {"observations": states, "actions": actions, "idx": np.arange(length)}
        fields |= {name: [step["colors"][name] for step in steps] for name in colors}
        episodes.append(Expected(fields, {}, {"task": f"stack {number}", "fps": 30}))
    return episodes
