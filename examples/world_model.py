"""A world model on clips from a mix of two stores, with DINO-WM's frame skip and grouped actions.

The stores need a camera of the same name and size. Their actions may differ in width.
Usage: python examples/world_model.py STORE STORE [STEPS]
"""

import sys
from itertools import islice

import numpy as np
import torch
from torch import nn

import epistore

stores = {"first": epistore.open(sys.argv[1]), "second": epistore.open(sys.argv[2])}
steps = int(sys.argv[3]) if len(sys.argv) > 3 else 500
camera = next(name for name in stores["first"].fields if name.startswith("frames/"))
groups = np.arange(4 * 3).reshape(4, 3)  # 4 frames, 3 steps apart, each with its 3 actions
clips = {
    name: store.windows({camera: groups[:, 0], "actions": groups}, pad=None)
    for name, store in stores.items()
}
mixed = epistore.mix(clips, weights={"first": 0.7, "second": 0.3})

torch.manual_seed(0)
act = nn.Sequential(nn.LazyBatchNorm1d(), nn.LazyLinear(16), nn.Unflatten(1, (16, 1, 1)))
encode, decode = nn.Conv2d(3, 16, 4, 4), nn.ConvTranspose2d(16, 3, 4, 4)
optimizer = torch.optim.Adam(nn.ModuleList([act, encode, decode]).parameters(), 5e-3)

for step, batch in enumerate(islice(epistore.Loader(mixed, 16).forever(), steps)):
    frames = epistore.float_frames(batch[camera])
    now, then = frames[:, :-1].flatten(0, 1), frames[:, 1:].flatten(0, 1)
    actions = batch["actions"][:, :-1].flatten(2).flatten(0, 1).float()
    loss = nn.functional.mse_loss(decode(torch.relu(encode(now) + act(actions))), then)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.4f}")
