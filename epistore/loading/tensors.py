"""NumPy to torch. Importing this imports torch, so other modules do so only on use."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from epistore.core.fields import dtype_named, is_bfloat16
from epistore.core.rows import Array


def to_tensor(array: Array) -> torch.Tensor:
    """Shares the array's memory."""
    if is_bfloat16(array.dtype):
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_array(tensor: torch.Tensor) -> Array:
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(dtype_named("bfloat16"))
    return tensor.numpy()


def to_tensors(batch: Mapping[str, Array]) -> dict[str, Any]:
    """Text and ragged fields, which torch cannot hold, become nested lists."""
    tensors: dict[str, Any] = {}
    for key, array in batch.items():
        if array.dtype.kind in "biufc":  # first, since a call for each key slows small batches
            tensors[key] = torch.from_numpy(array)
        else:
            tensors[key] = array.tolist() if array.dtype.hasobject else to_tensor(array)
    return tensors
