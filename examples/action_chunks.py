"""ACT-style chunks from a stock DataLoader: one frame, and 100 actions that are zero-padded.

Usage: python examples/action_chunks.py STORE [STEPS]
"""

import sys
from itertools import chain, islice, repeat

import torch
from torch import nn
from torch.utils.data import DataLoader

import epistore


def main(path, steps=500):
    store = epistore.open(path)
    camera = next(name for name in store.fields if name.startswith("frames/"))
    normalize = epistore.Normalizer.fit(store, {"actions": "zscore"})
    windows = store.windows({camera: [0], "actions": 100})
    loader = DataLoader(windows, 32, shuffle=True, num_workers=2, persistent_workers=True)

    torch.manual_seed(0)
    shape = (100, *store.fields["actions"].shape)
    policy = nn.Sequential(
        *(nn.LazyConv2d(16, 4, 4), nn.BatchNorm2d(16), nn.ReLU(), nn.AdaptiveAvgPool2d(8)),
        *(nn.Flatten(), nn.LazyLinear(256), nn.ReLU()),
        *(nn.Linear(256, torch.Size(shape).numel()), nn.Unflatten(1, shape)),
    )
    optimizer = torch.optim.Adam(policy.parameters(), 1e-3)

    for step, batch in enumerate(islice(chain.from_iterable(repeat(loader)), int(steps))):
        errors = policy(epistore.float_frames(batch[camera][:, 0])) - normalize(batch)["actions"]
        loss = errors[batch["masks/actions"]].abs().mean()  # padding must not be learnt
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":  # workers may import this file again
    main(*sys.argv[1:])
