"""Random crops and changes of colour, for a whole batch on its own device."""

import math
import zlib
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from epistore.core.errors import UsageError
from epistore.core.fields import Field, is_frames
from epistore.core.hashing import key_of
from epistore.core.rows import Array
from epistore.sampling.keys import field_of, goal_names, without_mask

if TYPE_CHECKING:
    from torch import Tensor

# How much red, green and blue add to a pixel's grey, by BT.601.
_GREY = np.array([0.299, 0.587, 0.114])
_MID_GREY = 127.5
# Each core of a CPU works on so many values at a time, so that their floats stay in its cache.
_CPU_VALUES = 2**18


class Augment:
    """Random crops and changes of colour for the frames of a batch, on the batch's device.

    Give it to a `Loader` as `transform`, or call it with a batch. It draws once for each sample and
    camera, so a window's frames, next frames and goals change alike. Frames stay uint8 and channels
    last, and frames of zeros, such as padding, stay zeros. Depth is only cropped: that is any
    camera that is not uint8 RGB, or has "depth" in its name.

    Args:
        crop: The `(height, width)` of a crop at a random place.
        color: Brightness, contrast and saturation are each scaled by a factor from 1 - `color` to 1
            + `color`.

    Examples:
        >>> augment = epistore.Augment(crop=(56, 56), color=0.3)
        >>> batch = store.windows({"frames/image": 2})[:4]
        >>> augment(batch, seed=0)["frames/image"].shape
        (4, 2, 56, 56, 3)
    """

    def __init__(self, crop: tuple[int, int] | None = None, color: float = 0.0) -> None:
        sides = crop if isinstance(crop, tuple | list) and len(crop) == 2 else [0]
        if crop is not None and not all(isinstance(n, int | np.integer) and n > 0 for n in sides):
            raise UsageError(f"crop takes a height and a width, such as (216, 216), not {crop!r}.")
        if not isinstance(color, int | float | np.floating) or not 0 <= color <= 1:
            raise UsageError(f"color is a strength from 0 to 1, such as 0.3, not {color!r}.")
        self._crop = None if crop is None else (int(crop[0]), int(crop[1]))
        self._color = float(color)

    def __call__(self, batch: Mapping[str, Any], seed: int | None = None) -> dict[str, Any]:
        """A new dict with the frames changed, of tensors or NumPy arrays as the batch is.

        Args:
            batch: A batch with keys named `frames/<camera>`.
            seed: A `Loader` gives one. By default it comes from torch's global generator.
        """
        import torch

        if not isinstance(batch, Mapping) or not (cameras := _cameras_among(batch)):
            raise UsageError(
                "Augment takes a batch with keys named frames/<camera>, and found none."
            )
        if "step" in batch and not np.shape(batch["step"]):
            raise UsageError("Augment takes a batch, and this is one sample. Take windows[[i]].")
        seed = int(torch.randint(2**62, ())) if seed is None else seed
        changed = dict(batch)
        for key, camera in cameras.items():
            frames = torch.as_tensor(batch[key])
            if frames.ndim < 4:
                raise UsageError(
                    f"{key!r} has the shape {tuple(frames.shape)}, and Augment takes frames of "
                    "(samples, ..., height, width, channels)."
                )
            random = np.random.default_rng(key_of(seed, zlib.crc32(camera.encode())))
            frames = self._augmented(key, frames, random.random((len(frames), 5)))
            changed[key] = frames.numpy() if isinstance(batch[key], np.ndarray) else frames
        return changed

    def __repr__(self) -> str:
        return f"Augment(crop={self._crop}, color={self._color})"

    def _augmented(self, key: str, frames: "Tensor", draws: Array) -> "Tensor":
        """One camera's frames, cropped and recoloured.

        `draws` has five numbers from 0 to 1 for each sample: two for the crop, and three for
        colour.
        """
        size = _cropped_size(self._crop, key, frames.shape)
        room = np.subtract(frames.shape[-3:-1], size) + 1
        result = _cropped(frames, (draws[:, :2] * room).astype(np.int64), size)
        is_rgb = str(frames.dtype) == "torch.uint8" and frames.shape[-1] == 3
        if self._color and is_rgb and "depth" not in key.lower() and len(frames):
            _recolour(result, 1 + self._color * (2 * draws[:, 2:] - 1))
        return result


def crop_sizes(augment: Augment, layout: Mapping[str, Field]) -> dict[str, tuple[int, int]]:
    """For each key whose frames `augment` makes smaller, their height and width afterwards."""
    if not isinstance(augment, Augment):
        raise UsageError(f"augment takes the epistore.Augment that training used, not {augment!r}.")
    shapes = {key: layout[key].shape for key in _cameras_among(layout)}
    sizes = {key: _cropped_size(augment._crop, key, shape) for key, shape in shapes.items()}  # noqa: SLF001
    return {key: size for key, size in sizes.items() if size != shapes[key][-3:-1]}


def _cropped_size(
    crop: tuple[int, int] | None, key: str, shape: tuple[int, ...]
) -> tuple[int, int]:
    """The height and width of frames of this shape after the crop. Raises if it does not fit."""
    crop = crop or (shape[-3], shape[-2])
    if crop[0] > shape[-3] or crop[1] > shape[-2]:
        raise UsageError(
            f"{key!r} has frames of {shape[-3]}x{shape[-2]}, which hold no crop of {crop[0]}x"
            f"{crop[1]}. Crop less, or serve larger frames. They must be channels last."
        )
    return crop


def _cropped(frames: "Tensor", corners: Array, size: tuple[int, int]) -> "Tensor":
    """A copy of each sample's crop, whose top left is at `corners`.

    Each row of a crop is contiguous in the batch's memory, so one `index_select` takes them all.
    """
    import torch

    *leading, height, width, channels = frames.shape
    if not frames.numel():
        return frames[..., : size[0], : size[1], :]
    numbers = np.arange(np.prod(leading)).reshape(len(frames), -1, 1)
    top, left = corners.T[:, :, None, None]
    starts = (numbers * height + top + np.arange(size[0])) * width + left
    # As bytes, since torch cannot index every dtype that depth comes in.
    pixel = channels * frames.element_size()
    runs = frames.reshape(-1).view(torch.uint8).unfold(0, size[1] * pixel, pixel)
    rows = runs.index_select(0, torch.from_numpy(starts.reshape(-1)).to(frames.device))
    return rows.view(frames.dtype).reshape(*leading, *size, channels)


def _recolour(frames: "Tensor", factors: Array) -> None:
    """Scale each sample's brightness, contrast and saturation by its three factors, in place.

    The three changes are linear, so they are one matrix and one offset for each sample.
    """
    import torch

    brightness, contrast, saturation = factors.T[:, :, None, None]
    saturated = saturation * np.eye(3) + (1 - saturation) * _GREY[:, None]
    pictures = frames.view(len(frames), -1, frames.shape[-3:].numel())
    # BLAS is slow on three columns. With four pixels to a row it takes a third of the time.
    columns = 3 * math.gcd(4, pictures[0].numel() // 3)
    repeated = np.kron(np.eye(columns // 3), brightness * contrast * saturated)
    matrices, offsets = (
        torch.tensor(values, dtype=torch.float32, device=frames.device)
        for values in (repeated, (1 - contrast) * _MID_GREY)
    )
    # Padding and a mix's absent cameras stay black, as on the robot. Adding 0.5 rounds.
    offsets = offsets * (pictures.amax(dim=2, keepdim=True) > 0) + 0.5
    per_core = max(1, _CPU_VALUES // pictures[0].numel())
    count = per_core * torch.get_num_threads() if frames.is_cpu else len(frames)
    floats = matrices.new_empty(2, *pictures[:count].shape)
    integers = torch.empty_like(floats[0], dtype=torch.int16)
    chunks = (torch.split(tensor, count) for tensor in (pictures, matrices, offsets))
    for some, matrix, offset in zip(*chunks, strict=True):
        (before, after), rows = floats[:, : len(some)], (len(some), -1, columns)
        torch.bmm(before.copy_(some).view(rows), matrix, out=after.view(rows))
        # By way of int16, since torch converts floats to uint8 one at a time.
        some.copy_(integers[: len(some)].copy_(after.add_(offset).clamp_(0, 255)))


def _cameras_among(keys: Collection[str]) -> dict[str, str]:
    """The keys that hold frames, each with its camera: also next frames and goals."""
    goals = goal_names(keys)
    fields = {key: field_of(key, goals) for key in keys if key == without_mask(key)}
    return {key: name for key, name in fields.items() if is_frames(name)}
