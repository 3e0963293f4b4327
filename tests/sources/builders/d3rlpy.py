import numpy as np

from tests.expected import Expected
from tests.sources.hdf5_files import flags, noise, write

COLUMNS = [b"observations", b"actions", b"rewards", b"terminated"]


def build(folder):
    """Version 2, with tuple observations and over ten episodes, whose names sort wrongly."""
    arrays = {"version": "2.1", "num_episodes": 12, "columns": COLUMNS}
    episodes = []
    for i in range(12):
        length, terminated = 2 + i % 5, i % 3 == 0
        screen, state = noise(length, 1, 8, 6, dtype="uint8", seed=i), noise(length, 3, seed=i)
        actions, rewards = noise(length, 2, seed=i), noise(length, 1, seed=i)
        arrays |= {
            f"observations_{i}_0": screen,
            f"observations_{i}_1": state,
            f"actions_{i}": actions,
            f"rewards_{i}": rewards,
            f"terminated_{i}": terminated,
        }
        fields = {
            "frames/0": np.moveaxis(screen, 1, -1),
            "observations/1": state,
            "actions": actions,
            "rewards": rewards[:, 0],
            "terminated": flags(length, -1) & terminated,
            "truncated": flags(length, -1) & (not terminated),
        }
        episodes.append(Expected(fields))
    write(folder / "buffer.h5", arrays)
    return episodes
