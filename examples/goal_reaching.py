"""Goal-conditioned offline RL: an implicit value function, and a policy weighted by its advantage.

Usage: python examples/goal_reaching.py STORE [STEPS]

In D4RL's mazes `terminals` marks no reset, so ingest one with `-o ends=none -o max_steps=1000`.
"""

import copy
import sys
from itertools import islice

import torch
from torch import nn

import epistore

DISCOUNT, EXPECTILE, TEMPERATURE = 0.99, 0.7, 3


def network(inputs, outputs):
    hidden = nn.Linear(inputs, 128), nn.GELU(), nn.Linear(128, 128), nn.GELU()
    return nn.Sequential(*hidden, nn.Linear(128, outputs))


def main(path, steps=5000):
    store = epistore.open(path)
    goals = {
        "value": epistore.Goals(current=0.2, future=0.5, random=0.3, discount=DISCOUNT),
        "actor": epistore.Goals(future=1, discount=None, max_distance=20),
    }
    normalize = epistore.Normalizer.fit(store, {"observations": "zscore"})
    loader = epistore.Loader(store.transitions(goals=goals).map(normalize), 256)

    torch.manual_seed(0)
    (width,), (actions,) = store.fields["observations"].shape, store.fields["actions"].shape
    value, policy = network(2 * width, 1), network(2 * width, actions)
    slow_value = copy.deepcopy(value).requires_grad_(False)
    optimizer = torch.optim.Adam([*value.parameters(), *policy.parameters()], 3e-3)

    for step, batch in enumerate(islice(loader.forever(), int(steps))):
        value_now, value_next, actor_now, actor_next = (
            torch.cat([batch[key], batch[f"{goal}/observations"]], dim=1)
            for goal in goals
            for key in ("observations", "next/observations")
        )
        # Each step costs 1 until the goal is reached.
        target = ~batch["value/reached"] * (DISCOUNT * slow_value(value_next)[:, 0] - 1)
        error = target - value(value_now)[:, 0]
        value_loss = torch.where(error > 0, EXPECTILE, 1 - EXPECTILE) * error.square()
        advantage = (slow_value(actor_next) - slow_value(actor_now))[:, 0]
        weight = (TEMPERATURE * advantage).exp().clamp(max=100)
        actor_loss = (
            weight / weight.mean() * (policy(actor_now) - batch["actions"]).square().mean(1)
        )
        loss = (value_loss + actor_loss)[batch["masks/next/observations"]].mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        for slow, fast in zip(slow_value.parameters(), value.parameters(), strict=True):
            slow.lerp_(fast.detach(), 0.005)
        print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
