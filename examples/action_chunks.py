"""ACT: a transformer predicts a chunk of 100 actions from one frame of each camera and the state.

The Loader decodes and resizes the video in processes of its own, so it does not slow the trainer.

Usage: python examples/action_chunks.py STORE [STEPS]
"""

import sys
from itertools import islice

import torch
from torch import nn

import epistore

CHUNK, LATENT, KL_WEIGHT = 100, 32, 10


class Act(nn.Module):
    """The paper's has width 512, 4 layers and a ResNet-18. The defaults suit a CPU."""

    def __init__(self, action_width, width=32, layers=1, backbone=None):
        super().__init__()
        block = {"nhead": width // 64 or 2, "dim_feedforward": 6 * width, "batch_first": True}
        small = nn.Conv2d(3, 16, 4, 4), nn.ReLU(), nn.Conv2d(16, 32, 8, 8), nn.ReLU()
        self.backbone = nn.Sequential(backbone or nn.Sequential(*small), nn.LazyConv2d(width, 1))
        self.embed = nn.ModuleDict({k: nn.LazyLinear(width) for k in ("state", "actions", "style")})
        self.positions = nn.Parameter(0.1 * torch.randn(2048, width))
        self.queries = nn.Parameter(torch.randn(CHUNK, width))
        encoder = nn.TransformerEncoderLayer(width, dropout=0, **block)
        self.style_encoder = nn.TransformerEncoder(encoder, layers, enable_nested_tensor=False)
        self.to_style = nn.Linear(width, 2 * LATENT)
        self.transformer = nn.Transformer(
            width, num_encoder_layers=layers, num_decoder_layers=1, dropout=0, **block
        )
        self.to_actions = nn.Linear(width, action_width)

    def forward(self, cameras, state, style):
        """Frames are uint8 (B, T, H, W, 3), and the state (B, T, D). A robot's style is zeros."""
        frames = epistore.float_frames(torch.cat(cameras, 1).flatten(0, 1))
        patches = self.backbone(frames - 0.5).flatten(2).mT.unflatten(0, (len(state), -1))
        tokens = [self.embed["style"](style)[:, None], self.embed["state"](state)]
        seen = self._placed(torch.cat([*tokens, patches.flatten(1, 2)], 1))
        return self.to_actions(self.transformer(seen, self.queries.expand(len(state), -1, -1)))

    def loss(self, cameras, state, actions, is_real):
        """The style is what the actions hold beyond what the policy sees."""
        tokens = torch.cat([self.embed["state"](state[:, -1:]), self.embed["actions"](actions)], 1)
        padding = nn.functional.pad(~is_real, (1, 0))
        encoded = self.style_encoder(self._placed(tokens), src_key_padding_mask=padding)
        mean, log_variance = self.to_style(encoded[:, 0]).chunk(2, dim=1)
        style = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        errors = (self(cameras, state, style) - actions).abs().mean(-1)
        divergence = (mean**2 + log_variance.exp() - 1 - log_variance).sum(1).mean() / 2
        error = (errors * is_real).sum() / is_real.sum()  # padding must not be learnt
        return error + KL_WEIGHT * divergence, error

    def _placed(self, tokens):
        return tokens + self.positions[: tokens.shape[1]]


def main(path, steps=500):
    store = epistore.open(path)
    cameras = [name for name in store.fields if name.startswith("frames/")]
    state = next(name for name in store.fields if name.startswith(("observations", "states")))
    normalize = epistore.Normalizer.fit(store, {state: "zscore", "actions": "zscore"})
    windows = store.windows({"frames/*": [0], state: [0], "actions": CHUNK}, resize=(96, 128))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    loader = epistore.Loader(windows.map(normalize), 16, device=device, shuffle_buffer="2GB")

    torch.manual_seed(0)
    policy = Act(store.fields["actions"].shape[0]).to(device)
    optimizer = torch.optim.AdamW(policy.parameters(), 3e-3)
    for step, batch in enumerate(islice(loader.forever(), int(steps))):
        frames, actions = [batch[camera] for camera in cameras], batch["actions"].float()
        loss, error = policy.loss(frames, batch[state].float(), actions, batch["masks/actions"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {error.item():.4f} and waiting {loader.waiting:.0%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
