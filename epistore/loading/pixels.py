"""Frames as a network takes them."""

from typing import Any

import numpy as np

from epistore.core.errors import UsageError


def float_frames(frames: Any, dtype: Any = None) -> Any:
    """Turn uint8 frames `(..., H, W, C)` into floats from 0 to 1, `(..., C, H, W)`.

    The result stays channels last in memory, the layout that convolutions are fastest in.

    Args:
        frames: A NumPy array, or a tensor on any device.
        dtype: The type of the floats. By default float32.

    Returns:
        An array for an array, and for a tensor a tensor on the same device.

    Examples:
        >>> frames = epistore.float_frames(store.read(0)["frames/image"])
        >>> frames.shape, float(frames.max())
        ((40, 3, 64, 64), 1.0)
    """
    if str(frames.dtype).removeprefix("torch.") != "uint8" or frames.ndim < 3:
        raise UsageError(f"expected uint8 frames, not {frames.dtype} {tuple(frames.shape)}.")
    if isinstance(frames, np.ndarray):
        return np.divide(np.moveaxis(frames, -1, -3), 255, dtype=dtype or np.float32)
    frames = frames.movedim(-1, -3)
    return (frames.float() if dtype is None else frames.to(dtype)).div_(255)
