"""From Diffusion Policy's PushT demonstrations to a policy that runs in gym-pusht.

Usage: epistore ingest pusht_cchi_v7_replay.zarr pusht.zarr --drop frames
       python examples/pusht.py pusht.zarr [STEPS] [EPISODES] [SEED]

It writes policy.json and policy.pt, and runs the policy from those two files alone.
"""

import sys
from itertools import islice

import gym_pusht  # noqa: F401  (registers the environment)
import gymnasium
import numpy as np
import torch
from torch import nn

import epistore

STATE = "observations/state"
"""The pusher's x and y, and the block's x, y and angle."""
CHUNK, EXECUTED, BATCH = 16, 8, 256


class Policy(nn.Module):
    """Two states, scaled to -1..1, give the next 16 targets of the pusher."""

    def __init__(self):
        super().__init__()
        hidden = [layer for _ in range(2) for layer in (nn.Linear(256, 256), nn.GELU())]
        self.layers = nn.Sequential(
            nn.Linear(19, 256), nn.GELU(), *hidden, nn.Linear(256, CHUNK * 2)
        )

    def forward(self, states):
        before, now = states.unbind(-2)
        # Sines make the angle's two ends meet. Differences are small, so they are scaled up.
        waves = [(torch.pi * now).sin(), (torch.pi * now).cos()]
        gap, speed = 5 * (now[..., :2] - now[..., 2:4]), 20 * (now - before)[..., :2]
        features = torch.cat([now, *waves, gap, speed], dim=-1)
        return self.layers(features).unflatten(-1, (CHUNK, 2))


def fit(batches, steps, seed):
    torch.manual_seed(seed)
    policy = Policy()
    optimizer = torch.optim.AdamW(policy.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, steps)
    for batch in islice(batches, steps):
        errors = (policy(batch[STATE]) - batch["actions"]).abs()
        optimizer.zero_grad()
        errors[batch["masks/actions"]].mean().backward()
        optimizer.step()
        schedule.step()
    return policy.requires_grad_(False)


def evaluate(name, episodes, reset, plan):
    """`plan` sees every state, and gives targets. A score is the best overlap of block and goal."""
    environment, scores = gymnasium.make("gym_pusht/PushT-v0", obs_type="state"), np.zeros(episodes)
    for episode in range(episodes):
        state, _ = environment.reset(seed=100_000 + episode)
        reset()
        targets, is_over = [], False
        while not is_over:
            planned = plan(state)
            targets = targets or list(planned[:EXECUTED].clip(0, 512))
            state, reward, terminated, truncated, _ = environment.step(targets.pop(0))
            scores[episode], is_over = max(scores[episode], reward), terminated or truncated
    print(f"{name}: score {scores.mean():.3f} ± {scores.std(ddof=1) / episodes**0.5:.3f}")


def train(path, steps, seed):
    windows = epistore.open(path).windows({STATE: [-1, 0], "actions": CHUNK}, pad="edge")
    windows = windows.map(epistore.Relative({"actions": STATE}, dims=[0, 1]))
    windows = windows.map(epistore.Normalizer.fit(windows, {STATE: "minmax", "actions": "zscore"}))
    policy = fit(epistore.Loader(windows, BATCH, seed=seed).forever(), steps, seed)
    windows.preprocessing().save("policy.json")
    torch.save(policy.state_dict(), "policy.pt")


def run(episodes):
    robot, policy = epistore.Preprocessing.load("policy.json"), Policy().requires_grad_(False)
    policy.load_state_dict(torch.load("policy.pt"))

    def plan(state):
        inputs = robot.observe({STATE: state})
        return robot.act({"actions": policy(torch.from_numpy(inputs[STATE]))})["actions"]

    evaluate("policy", episodes, robot.reset, plan)


def main(path, steps=5000, episodes=50, seed=0):
    train(path, steps, seed)
    run(episodes)
    evaluate("standing still", episodes, lambda: None, lambda state: state[None, :2])


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
