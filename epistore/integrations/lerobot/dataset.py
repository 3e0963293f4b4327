"""The items of a `LeRobotDataset`, gathered a batch at a time. Importing this imports torch."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch

from epistore.core.errors import UnknownFieldError, UsageError, suggest
from epistore.core.indices import as_positions
from epistore.core.rows import Array
from epistore.integrations.lerobot.features import ServedFeature
from epistore.integrations.lerobot.metadata import ServedMetadata
from epistore.integrations.lerobot.steps import TOLERANCE_SECONDS, ServedSteps
from epistore.loading.buffers import BufferPool
from epistore.loading.collate import worker_buffers
from epistore.loading.items import Item, to_items
from epistore.loading.tensors import to_tensors
from epistore.sampling.plan import Allocate, Batch

_FLOAT = np.dtype(np.float32)
# LeRobot makes its tensors from Python's numbers, whatever the files hold.
_SERVED: dict[str, np.dtype[Any]] = {"f": _FLOAT, "i": np.dtype("int64"), "u": np.dtype("int64")}


class LeRobotDataset(torch.utils.data.Dataset[dict[str, Any]]):
    """One item per step. See `epistore.lerobot_dataset`."""

    def __init__(
        self,
        steps: ServedSteps,
        episodes: Iterable[int] | None,
        image_transforms: Callable[[Any], Any] | None,
        delta_timestamps: Mapping[str, Sequence[float]] | None,
        return_uint8: bool,
        depth_output_unit: str,
        tolerance_s: float = TOLERANCE_SECONDS,
    ) -> None:
        self._steps = steps
        self.meta = ServedMetadata(steps, depth_output_unit)
        self.fps, self.features = self.meta.fps, self.meta.features
        self.image_transforms = image_transforms
        self.delta_timestamps = delta_timestamps
        self._offsets = {
            key: _offsets(steps, key, seconds, tolerance_s)
            for key, seconds in (delta_timestamps or {}).items()
        }
        self._return_uint8 = return_uint8
        self._buffers = BufferPool(spares=2)
        total = self.meta.total_episodes
        chosen = as_positions(range(total) if episodes is None else episodes, total, "episode")
        self.episodes: list[int] | None = None if episodes is None else chosen.tolist()
        self._chosen = np.unique(chosen)  # LeRobot serves them in the dataset's order
        self._bounds = np.concatenate([[0], np.cumsum(steps.episodes.lengths[self._chosen])])
        self.num_episodes, self.num_frames = len(self._chosen), int(self._bounds[-1])

    def __len__(self) -> int:
        return self.num_frames

    def __repr__(self) -> str:
        return f"<LeRobotDataset: {len(self):,} of {{{', '.join(self.features)}}}>"

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [dict(item) for item in self.__getitems__(range(len(self))[index])]
        return dict(self.__getitems__([index])[0])

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        """How a DataLoader asks for a batch."""
        if not len(indices):
            return []
        batch = self._batch(as_positions(indices, len(self), "item"))
        items = to_items(to_tensors(batch))
        cast(Item, items[0]).batch[:] = [batch]  # the default collate takes it as arrays
        if self.image_transforms is not None:
            keys = [key for key in self.meta.camera_keys if key not in self.meta.depth_keys]
            for item in items:
                item.update({key: self.image_transforms(item[key]) for key in keys})
        return items

    @property
    def absolute_to_relative_idx(self) -> dict[int, int] | None:
        """With `episodes`, the position here of each step's `index`."""
        if self.episodes is None:
            return None
        indices = (i for episode in self._chosen for i in self._steps.indices_of(episode))
        return {index: position for position, index in enumerate(indices)}

    def _batch(self, positions: Array) -> Batch:
        allocate = worker_buffers() or self._buffers.allocate
        among_chosen = np.searchsorted(self._bounds, positions, side="right") - 1
        episodes = self._chosen[among_chosen]
        anchors = (positions - self._bounds[among_chosen])[:, None]
        last = self._steps.episodes.lengths[episodes, None] - 1
        batch = {}
        for key, feature in self._steps.features.items():
            steps = anchors
            if key in self._offsets:
                wanted = anchors + self._offsets[key]
                steps = wanted.clip(0, last)
                batch[f"{key}_is_pad"] = (steps != wanted) | ~self._steps.is_valid(episodes, steps)
            values = self._values(key, feature, episodes, steps, allocate)
            # LeRobot drops the time axis of a single frame of video.
            has_time = key in self._offsets and (feature.dtype != "video" or steps.shape[1] > 1)
            batch[key] = values if has_time else values[:, 0]
        for name, table in self._steps.tables.items():
            numbers = table.numbers(self._steps.bounds[episodes] + anchors[:, 0]).tolist()
            batch[name] = np.array([table.texts[number] for number in numbers], object)
        return batch

    def _values(
        self, key: str, feature: ServedFeature, episodes: Array, steps: Array, allocate: Allocate
    ) -> Array:
        if not feature.is_camera:
            values = self._steps.read(key, episodes, steps)
            values = values.astype(_SERVED.get(values.dtype.kind, values.dtype), copy=False)
            return values.reshape(steps.shape) if feature.shape == (1,) else values
        if self._return_uint8 and not feature.is_depth:
            frames = self._steps.read(key, episodes, steps, allocate)
        else:
            stored = self._steps.read(key, episodes, steps, self._buffers.allocate)
            frames = allocate(f"float/{key}", stored.shape, _FLOAT)
            if feature.is_depth:
                np.multiply(stored, self.meta.depth_scales.get(key, 1), out=frames, dtype=_FLOAT)
            else:
                np.divide(stored, 255, out=frames, dtype=_FLOAT)
        # Only the axes move: reordering the pixels would take longer than reading them.
        return np.moveaxis(frames, -1, -3)


def _offsets(steps: ServedSteps, key: str, seconds: Sequence[float], tolerance: float) -> Array:
    if key not in steps.features:
        raise UnknownFieldError(
            f"delta_timestamps: there is no feature {key!r}. {suggest(str(key), steps.features)}"
        )
    exact = np.asarray(seconds, np.float64) * steps.fps
    offsets: Array = exact.round()
    if (
        exact.ndim != 1
        or not exact.size
        or not (abs(exact - offsets) <= tolerance * steps.fps).all()
    ):
        raise UsageError(
            f"delta_timestamps: {key!r} takes a list of multiples of 1/{steps.fps:g} s, "
            f"not {seconds!r}."
        )
    return offsets.astype(np.int64)
