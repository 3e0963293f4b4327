"""The model of pusht.py, with its data prepared by hand, as a check on that one's score.

Usage: python examples/pusht_by_hand.py pusht_cchi_v7_replay.zarr [STEPS] [EPISODES] [SEED]
"""

import sys

import numpy as np
import torch
import zarr
from pusht import BATCH, CHUNK, STATE, evaluate, fit


def main(path, steps=5000, episodes=50, seed=0):
    replay = zarr.open(path, mode="r")
    states, actions = replay["data/state"][:], replay["data/action"][:]
    ends = replay["meta/episode_ends"][:]
    histories, chunks, masks = [], [], []
    for start, end in zip([0, *ends[:-1]], ends, strict=True):
        for step in range(start, end):
            ahead = np.arange(step, step + CHUNK)
            histories.append(states[[max(step - 1, start), step]])
            chunks.append(actions[np.minimum(ahead, end - 1)] - states[step, :2])
            masks.append(ahead < end)
    histories, chunks, masks = np.stack(histories), np.stack(chunks), np.stack(masks)
    low, high = states.min(axis=0), states.max(axis=0)
    mean, std = (f(chunks[masks], axis=0, dtype=np.float64) for f in (np.mean, np.std))

    def scaled(history):
        return torch.tensor(2 * (history - low) / (high - low) - 1, dtype=torch.float32)

    def batches():
        moves = torch.tensor((chunks - mean) / std, dtype=torch.float32)
        data = {STATE: scaled(histories), "actions": moves, "masks/actions": torch.tensor(masks)}
        while True:
            for chosen in torch.randperm(len(masks)).split(BATCH)[:-1]:
                yield {key: values[chosen] for key, values in data.items()}

    policy, seen = fit(batches(), steps, seed), []

    def plan(state):
        seen.append(state)
        history = np.stack([seen[max(len(seen) - 2, 0)], state])
        return policy(scaled(history)).numpy() * std + mean + state[:2]

    evaluate("by hand", episodes, seen.clear, plan)


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
