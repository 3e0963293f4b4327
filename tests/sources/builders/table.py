import csv

import numpy as np

from tests.expected import Expected


def build(folder):
    """A CSV file for each episode, with a column for each dimension."""
    episodes = []
    for number, length in enumerate((5, 8, 4)):
        values = np.random.default_rng(number).random((length, 4))
        ends = np.arange(length) == length - 1
        with open(folder / f"run_{number}.csv", "w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["obs_x", "obs_y", "action", "reward", "done"])
            writer.writerows([*row, end] for row, end in zip(values.tolist(), ends, strict=True))
        fields = {"observations": values[:, :2], "actions": values[:, 2], "rewards": values[:, 3]}
        episodes.append(Expected(fields | {"terminated": ends}))
    return episodes
