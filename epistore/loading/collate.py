"""Making torch's own DataLoader fast. Importing this teaches its default collate about `Item`.

torch has no public hooks for this. If a private one moves, items are treated as the plain dicts
that they are, which is slower and gives the same batches.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch.multiprocessing.reductions import reduce_tensor
from torch.utils.data import default_collate, get_worker_info

from epistore.core.rows import Array
from epistore.loading.items import Item, WholeBatch, whole_batch
from epistore.loading.shared_buffers import worker_pool
from epistore.loading.tensors import to_array, to_tensor, to_tensors
from epistore.sampling.plan import Allocate, fresh

_HOOKS: dict[Any, Any] = {}


def worker_buffers() -> Allocate | None:
    """In a DataLoader worker, the allocator of memory that its parent shares. Elsewhere None."""
    if get_worker_info() is None:
        return None
    _send_tensors_without_copies()
    return worker_pool().allocate


def takes_whole_batches(collate_fn: object) -> bool:
    """Whether this is torch's default collate, and our hook in it is in place."""
    return collate_fn is default_collate and _HOOKS.get(Item) is collate_items


def collate_items(items: Sequence[Any], *, collate_fn_map: Any = None) -> dict[str, Any]:
    if (whole := whole_batch(items)) is not None:
        return to_tensors(whole)
    return {key: _collate(key, [item[key] for item in items]) for key in items[0]}


def _collate(key: str, values: list[Any]) -> Any:
    first = values[0]
    if isinstance(first, np.ndarray | np.generic) and all(
        type(value) is type(first) and (value.shape, value.dtype) == (first.shape, first.dtype)
        for value in values
    ):
        out = (worker_buffers() or fresh)(key, (len(values), *first.shape), first.dtype)
        return to_tensors({key: np.stack(values, out=out)})[key]
    return default_collate(values)


@cache
def _send_tensors_without_copies() -> None:
    """Change how this worker pickles tensors. That works whatever a `collate_fn` puts them in."""
    ForkingPickler.register(torch.Tensor, _pickle_tensor)


def _pickle_tensor(tensor: torch.Tensor) -> Any:
    """Pickle a tensor in a shared buffer as a reference to it, and other NumPy memory by value.

    torch would copy each tensor into fresh shared memory, and pass a descriptor for it.
    """
    is_plain = tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested
    if not is_plain or tensor.requires_grad or tensor.untyped_storage().resizable():
        return reduce_tensor(tensor)  # type: ignore[no-untyped-call]
    buffer = worker_pool().buffer_at.get(tensor.untyped_storage().data_ptr())
    if buffer is not None and not buffer.is_with_parent:
        layout = tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
        return _from_buffer, (buffer.send(), *layout)
    if tensor.is_shared():  # type: ignore[no-untyped-call]
        return reduce_tensor(tensor)  # type: ignore[no-untyped-call]
    return _from_copy, (to_array(tensor),)


def _from_copy(array: Array) -> torch.Tensor:
    return to_tensor(array if array.flags.writeable else array.copy())


def _from_buffer(memory: Array, dtype: torch.dtype, *layout: Any) -> torch.Tensor:
    whole_values = len(memory) - len(memory) % dtype.itemsize
    return torch.from_numpy(memory[:whole_values]).view(dtype).as_strided(*layout)


with suppress(ImportError):
    from torch.utils.data._utils.collate import default_collate_fn_map

    _HOOKS = default_collate_fn_map
    _HOOKS[Item] = collate_items
    _HOOKS[WholeBatch] = lambda items, collate_fn_map: to_tensors(items[0].batch)

with suppress(ImportError):
    from torch.utils._pytree import register_pytree_node

    # `tree_map` takes any subclass of dict for a leaf, and would pass over an item's arrays.
    register_pytree_node(
        Item,
        lambda item: (list(item.values()), list(item)),
        lambda values, keys: dict(zip(keys, values, strict=True)),
    )
