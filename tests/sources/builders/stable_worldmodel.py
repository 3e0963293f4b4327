import numpy as np

from tests.expected import Expected
from tests.sources.hdf5_files import flags, noise, write


def recorded(lengths=(4, 2, 6)):
    """The arrays as the recorder makes them, a step at a time, and what happened at each step."""
    rows, episodes = [], []
    for i, steps in enumerate(lengths):
        pixels = noise(steps + 1, 8, 6, 3, dtype="uint8", seed=i)
        proprio = noise(steps + 1, 3, seed=i)
        actions, rewards = noise(steps, 2, seed=i), noise(steps, dtype="float64", seed=i)
        taken = [*actions, np.full(2, np.nan, np.float32)]
        arrived = [np.nan, *rewards]
        rows += [
            {
                "pixels": pixels[t],
                "proprio": proprio[t],
                "action": taken[t],
                "reward": arrived[t],
                "terminated": t == steps,
                "step_idx": t,
                "name": f"épisode {i}".encode(),
            }
            for t in range(steps + 1)
        ]
        seen = {
            "frames/pixels": pixels,
            "observations/proprio": proprio,
            "step_idx": np.arange(steps + 1),
            "name": [f"épisode {i}"] * (steps + 1),
        }
        fields = {name: values[:-1] for name, values in seen.items()}
        fields |= {"actions": actions, "rewards": rewards, "terminated": flags(steps, steps - 1)}
        episodes.append(Expected(fields, {name: values[-1] for name, values in seen.items()}))
    sizes = np.array(lengths, np.int32) + 1
    arrays = {key: np.array([row[key] for row in rows]) for key in rows[0]}
    return arrays | {"ep_len": sizes, "ep_offset": np.cumsum(sizes) - sizes}, episodes


def build(folder):
    arrays, episodes = recorded()
    write(folder / "pusht_expert.h5", arrays)
    return episodes
