"""Frames as a network takes them."""

from typing import Any

import numpy as np

from epistore.core.errors import UsageError


def float_frames(frames: Any, dtype: Any = None) -> Any:
    """uint8 frames (..., H, W, C) as floats from 0 to 1 (..., C, H, W), wherever they are.

    Takes a tensor on any device, or a NumPy array. `dtype` defaults to float32. The result is
    channels last in memory, the layout that convolutions are fastest in.
    """
    if str(frames.dtype).removeprefix("torch.") != "uint8" or frames.ndim < 3:
        raise UsageError(f"expected uint8 frames, not {frames.dtype} {tuple(frames.shape)}.")
    if isinstance(frames, np.ndarray):
        return np.divide(np.moveaxis(frames, -1, -3), 255, dtype=dtype or np.float32)
    frames = frames.movedim(-1, -3)
    return (frames.float() if dtype is None else frames.to(dtype)).div_(255)
