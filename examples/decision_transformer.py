"""A Decision Transformer: 20 steps read forward and aligned right, with returns to go.

Usage: python examples/decision_transformer.py STORE [STEPS]
"""

import sys
from itertools import islice

import numpy as np
import torch
from torch import nn

import epistore

store, steps = epistore.open(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 500
best = store.select(store.returns >= np.median(store.returns))
normalize = epistore.Normalizer.fit(best, {"observations": "zscore"})
fields = ["returns_to_go", "observations", "actions", "timesteps"]
windows = best.windows(20, fields, pad={"actions": -10}, align="right")
scale = float(np.abs(best.returns).max()) or 1.0

torch.manual_seed(0)
embed = nn.ModuleList(nn.LazyLinear(32) for _ in range(3))
clock = nn.Embedding(int(best.seq_lengths.max()), 32)
layer = nn.TransformerEncoderLayer(32, 1, 64, dropout=0, batch_first=True)
head = nn.Linear(32, store.fields["actions"].shape[0])
optimizer = torch.optim.Adam(nn.ModuleList([embed, clock, layer, head]).parameters(), 3e-3)
future = torch.ones(60, 60, dtype=torch.bool).triu(1)

for step, batch in enumerate(islice(epistore.Loader(windows, 32).forever(), steps)):
    batch, real = normalize(batch), batch["masks/actions"]
    inputs = batch["returns_to_go"][..., None] / scale, batch["observations"], batch["actions"]
    tokens = torch.stack([e(x.float()) for e, x in zip(embed, inputs, strict=True)], dim=2)
    tokens = (tokens + clock(batch["timesteps"])[:, :, None]).flatten(1, 2)
    padding = ~real.repeat_interleave(3, dim=1)
    hidden = future | (padding[:, None] & ~torch.eye(60, dtype=torch.bool))
    predicted = head(layer(tokens, hidden)[:, 1::3])  # from each observation's token
    loss = (predicted - batch["actions"])[real].square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.4f}")
