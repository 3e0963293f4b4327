"""Behaviour cloning of a chunk of actions, from a stock DataLoader."""

import time
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.data import DataLoader

from epistore.core.errors import UsageError
from epistore.core.fields import in_group, is_frames
from epistore.loading.pixels import float_frames
from epistore.sampling.normalizer import Normalizer
from epistore.store import Store

_CHUNK = 8
_BATCH_SIZE = 64
_REPORTS = 8


class SpeedAndLoss(NamedTuple):
    windows: int
    seconds: float
    loss: float


class Cloning:
    """Predicts the next actions from one frame of the first camera and the state."""

    def __init__(self, store: Store, workers: int) -> None:
        numeric = {
            name: f for name, f in store.fields.items() if f.kind == "array" and f.step_bytes
        }
        self._actions = [name for name in numeric if in_group(name, "actions")]
        self._state = [n for n in numeric if in_group(n, "observations") or n == "states"]
        self._cameras = [n for n, f in numeric.items() if is_frames(n) and f.dtype == "uint8"][:1]
        if not self._actions or not self._state + self._cameras:
            raise UsageError(f"the demo needs actions and observations, and got {list(numeric)}.")
        offsets = dict.fromkeys(self._state + self._cameras, 1) | dict.fromkeys(
            self._actions, _CHUNK
        )
        windows: Any = store.windows(offsets)
        self._normalize = Normalizer.fit(
            store, dict.fromkeys(self._state + self._actions, "zscore")
        )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")
            self._loader = DataLoader(
                windows,
                _BATCH_SIZE,
                shuffle=True,
                num_workers=workers,
                persistent_workers=workers > 0,
            )

    def serve(self, seconds: float) -> SpeedAndLoss:
        """Only load, to show what the DataLoader can do when no model holds it up."""
        batches = self._batches()
        next(batches)  # the workers' start is not the loader's speed
        start, windows = time.monotonic(), 0
        while time.monotonic() - start < seconds:
            windows += len(next(batches)["step"])
        return SpeedAndLoss(windows, time.monotonic() - start, float("nan"))

    def train(self, seconds: float) -> Iterator[SpeedAndLoss]:
        torch.manual_seed(0)
        torch.set_num_threads(1)  # the model is tiny, and the workers need the other cores
        batches = self._batches()
        inputs, targets, _ = self._tensors(next(batches))
        layers = nn.Linear(inputs.shape[1], 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()
        model = nn.Sequential(*layers, nn.Linear(256, targets[0].numel()))
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
        start, windows = time.monotonic(), 0
        for report in range(_REPORTS + 1):
            losses: list[float] = []
            while not losses or time.monotonic() - start < seconds * report / _REPORTS:
                inputs, targets, real = self._tensors(next(batches))
                errors = (model(inputs).view_as(targets) - targets).square().mean(dim=-1)
                loss = errors[real].mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
                windows += len(inputs)
            yield SpeedAndLoss(windows, time.monotonic() - start, sum(losses) / len(losses))

    def _batches(self) -> Iterator[dict[str, Any]]:
        while True:
            yield from self._loader

    def _tensors(self, batch: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        batch = self._normalize(batch)
        inputs = [batch[name].flatten(1).float() for name in self._state]
        for name in self._cameras:
            small = nn.functional.adaptive_avg_pool2d(float_frames(batch[name][:, 0]), 8)
            inputs.append((small - small.mean(dim=(2, 3), keepdim=True)).flatten(1))
        actions = [batch[name][..., None].flatten(2).float() for name in self._actions]
        real = batch[f"masks/{self._actions[0]}"]
        return torch.cat(inputs, 1).nan_to_num(), torch.cat(actions, 2).nan_to_num(), real
