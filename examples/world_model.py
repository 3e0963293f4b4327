"""A recurrent world model, on sequences that it records from 16 of Gymnasium's pendulums.

As in Dreamer, a sequence runs on across resets, and the model forgets its state at each.
Usage: python examples/world_model.py NEW_STORE [STEPS]
"""

import sys
from itertools import islice

import gymnasium
import torch
from torch import nn

import epistore

path, steps = sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 500

envs = gymnasium.make_vec("Pendulum-v1", 16, "sync", max_episode_steps=50)
envs.action_space.seed(0)
seen, _ = envs.reset(seed=0)
with epistore.Writer(path) as writer, writer.vector(16, autoreset="next_step") as environments:
    for _ in range(400):
        step = {"observations": seen, "actions": envs.action_space.sample()}
        seen, rewards, terminated, truncated, _ = envs.step(step["actions"])
        step |= {"rewards": rewards, "terminated": terminated, "truncated": truncated}
        environments.add(step, done=terminated | truncated, final={"observations": seen})

store = epistore.open(path)
normalize = epistore.Normalizer.fit(store, {"observations": "zscore", "rewards": "zscore"})
sequences = store.sequences(32, ["observations", "actions", "rewards", "next/observations"])

torch.manual_seed(0)
cell, predict = nn.GRUCell(3 + 1, 64), nn.Linear(64, 3 + 1)
optimizer = torch.optim.Adam([*cell.parameters(), *predict.parameters()], 5e-3)

for step, batch in enumerate(
    islice(epistore.Loader(sequences.map(normalize), 16).forever(), steps)
):
    inputs = torch.cat([batch["observations"], batch["actions"]], -1).float()
    targets = torch.cat([batch["next/observations"], batch["rewards"][..., None]], -1).float()
    state, states = torch.zeros(len(inputs), 64), []
    for each, is_first in zip(inputs.unbind(1), batch["is_first"].unbind(1), strict=True):
        states.append(state := cell(each, state * ~is_first[:, None]))
    errors = (predict(torch.stack(states, 1)) - targets).square()
    loss = errors[batch["masks/next/observations"]].mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.4f}")
