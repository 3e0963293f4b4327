"""One policy for three robots: a camera, a state and an instruction give the next second's motion.

Usage: python examples/robot_mix.py AGILEX_STORE BRIDGE_STORE FRACTAL_STORE [STEPS]
"""

import sys
import zlib
from itertools import islice

import numpy as np
import torch
from torch import nn

import epistore

# Each robot's camera, its state, and which of that is made relative. Grippers stay absolute.
ROBOTS = [
    ("frames/cam_high", "observations/qpos", [*range(6), *range(7, 13)], None),
    ("frames/image_0", "observations/state", range(6), "euler_xyz"),
    ("frames/image", "observations/state", range(7), "quaternion_xyzw"),
]


def later_states_as_actions(batch):
    """Two of these robots log a move per step, which has no meaning at another rate."""
    now = {key: batch[key][:, :1] for key in ("state", "masks/state")}
    return now | {"actions": batch["state"][:, 1:], "masks/actions": batch["masks/state"][:, 1:]}


def dataset(paths):
    sources = {}
    for path, (camera, state, dims, pose) in zip(paths, ROBOTS, strict=True):
        windows = epistore.open(path).windows(
            {camera: [0], state: 11}, attrs="task", rate=10, resize=(224, 224), fit="pad"
        )
        windows = windows.rename({camera: "frames/base", state: "state"})
        windows = windows.map(later_states_as_actions, "state")
        windows = windows.map(epistore.Relative({"actions": "state"}, dims, pose=pose))
        normalize = epistore.Normalizer.fit(windows, {"actions": "quantile", "state": "quantile"})
        sources[path] = windows.map(normalize)
    return epistore.mix(sources, dict.fromkeys(sources, 1), pad_to={"actions": 32, "state": 32})


def word_counts(instructions):
    """A stand-in for a language model."""
    words = ([zlib.crc32(word.encode()) % 64 for word in text.split()] for text in instructions)
    return torch.tensor(np.stack([np.bincount(each, minlength=64) for each in words])).float()


def main(agilex, bridge, fractal, steps=500):
    loader = epistore.Loader(dataset([agilex, bridge, fractal]), 16)

    torch.manual_seed(0)
    eyes = nn.Sequential(nn.Conv2d(3, 16, 16, 16), nn.ReLU(), nn.AdaptiveAvgPool2d(4), nn.Flatten())
    policy = nn.Sequential(
        *(nn.Linear(256 + 32 + 64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()),
        *(nn.Linear(256, 10 * 32), nn.Unflatten(1, (10, 32))),
    )
    optimizer = torch.optim.Adam([*eyes.parameters(), *policy.parameters()], 2e-3)

    for step, batch in enumerate(islice(loader.forever(), int(steps))):
        seen = eyes(epistore.float_frames(batch["frames/base"][:, 0]))
        given = torch.cat([seen, batch["state"][:, 0].float(), word_counts(batch["task"])], dim=1)
        is_real = batch["masks/actions"][:, :, None] & batch["masks/dims/actions"][:, None]
        loss = (policy(given) - batch["actions"].float())[is_real].square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
