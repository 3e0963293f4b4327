"""A diffusion-style policy on Diffusion Policy's windows: 2 frames, and 16 actions from offset -1.

Usage: python examples/diffusion_policy.py STORE [STEPS]
"""

import sys
from itertools import islice

import torch
from torch import nn

import epistore

store, steps = epistore.open(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 500
camera = next(name for name in store.fields if name.startswith("frames/"))
train, _ = store.split(val=0.05)
normalize = epistore.Normalizer.fit(train, {"actions": "minmax"})
windows = train.windows({camera: [-1, 0], "actions": range(-1, 15)}, pad="edge", anchors=slice(-7))

torch.manual_seed(0)
encoder = nn.Sequential(nn.LazyConv2d(16, 8, 8), nn.ReLU(), nn.AdaptiveAvgPool2d(4), nn.Flatten())
width = 16 * store.fields["actions"].shape[0]
denoiser = nn.Sequential(nn.Linear(2 * 256 + width + 1, 256), nn.Mish(), nn.Linear(256, width))
optimizer = torch.optim.Adam([*encoder.parameters(), *denoiser.parameters()], 2e-3)

for step, batch in enumerate(islice(epistore.Loader(windows, 32).forever(), steps)):
    frames, actions = epistore.float_frames(batch[camera]), normalize(batch)["actions"].flatten(1)
    seen = encoder(frames.flatten(0, 1)).view(len(frames), -1)
    level = torch.rand(len(actions), 1)
    noisy = (1 - level).sqrt() * actions + level.sqrt() * torch.randn_like(actions)
    loss = nn.functional.mse_loss(
        denoiser(torch.cat([seen, noisy, level], 1).float()), actions.float()
    )
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.4f}")
