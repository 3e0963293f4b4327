"""A made-up pushing task, saved in the layout of DynaMo's PushT dataset."""

import pickle
from pathlib import Path

import numpy as np
import torch

from epistore.core.rows import Array

_CANVAS = 512
_PIXELS = 64
_GOAL = np.array([256.0, 256.0])
_PUSHER_RADIUS, _BLOCK_RADIUS = 18, 36
_SPEED = 9
_MAX_STEPS = 120


def write_dataset(folder: Path, episodes: int = 120, seed: int = 0) -> None:
    random = np.random.default_rng(seed)
    (folder / "obses").mkdir(parents=True)
    states = torch.zeros(episodes, _MAX_STEPS, 5)
    targets = torch.zeros(episodes, _MAX_STEPS, 2)
    lengths = []
    for index in range(episodes):
        state, target = _push(random)
        lengths.append(len(state))
        states[index, : len(state), :4] = torch.from_numpy(state)
        targets[index, : len(state)] = torch.from_numpy(target)
        torch.save(torch.from_numpy(_render(state)), folder / "obses" / f"episode_{index:03d}.pth")
    torch.save(states, folder / "states.pth")
    torch.save(targets, folder / "abs_actions.pth")
    torch.save(targets - states[..., :2], folder / "rel_actions.pth")
    (folder / "seq_lengths.pkl").write_bytes(pickle.dumps(lengths))


def _push(random: np.random.Generator) -> tuple[Array, Array]:
    """An expert gets behind the block and pushes it to the middle."""
    pusher, block = random.uniform(60, _CANVAS - 60, (2, 2))
    contact = _PUSHER_RADIUS + _BLOCK_RADIUS
    states, targets = [], []
    for _ in range(_MAX_STEPS):
        forward = _direction(_GOAL - block)
        behind = block - forward * contact
        is_behind = np.linalg.norm(behind - pusher) < _SPEED
        target = pusher + _SPEED * _direction((block if is_behind else behind) - pusher)
        states.append([*pusher, *block])
        targets.append(target)
        pusher = target + random.normal(0, 0.5, 2)
        if np.linalg.norm(block - pusher) < contact:
            block = pusher + contact * _direction(block - pusher)
        if np.linalg.norm(_GOAL - block) < _SPEED:
            break
    return np.array(states), np.array(targets)


def _direction(vector: Array) -> Array:
    direction: Array = vector / max(float(np.linalg.norm(vector)), 1e-9)
    return direction


def _render(states: Array) -> Array:
    frames = np.full((len(states), _PIXELS, _PIXELS, 3), 255, np.uint8)
    y, x = (np.mgrid[:_PIXELS, :_PIXELS] + 0.5) * _CANVAS / _PIXELS
    for centres, radius, colour in (
        (np.tile(_GOAL, (len(states), 1)), _BLOCK_RADIUS, (144, 238, 144)),
        (states[:, 2:], _BLOCK_RADIUS, (119, 136, 153)),
        (states[:, :2], _PUSHER_RADIUS, (65, 105, 225)),
    ):
        distance = np.hypot(x - centres[:, 0, None, None], y - centres[:, 1, None, None])
        frames[distance < radius] = colour
    return frames
