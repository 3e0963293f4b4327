"""The rim that makes a stock DataLoader fast. Importing it teaches torch about `Item`."""

from collections.abc import Mapping, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from epistore.core.rows import Array
from epistore.loading.buffers import Empty, fresh
from epistore.loading.items import Item, uncut
from epistore.loading.shared_buffers import Parcel, worker_pool
from epistore.loading.tensors import to_array, to_tensor, to_tensors


def worker_buffers() -> Empty | None:
    """Where a batch should be gathered, if this is a DataLoader worker."""
    return None if get_worker_info() is None else worker_pool().empty


def collate_items(items: Sequence[Any], *, collate_fn_map: Any = None) -> dict[str, Any]:
    if (whole := uncut(items)) is not None:
        batch = to_tensors(whole)
    else:
        batch = {
            key: _collate(key, [item[key] for item in items], collate_fn_map) for key in items[0]
        }
    return batch if get_worker_info() is None else _Outgoing(batch)


def _collate(key: str, values: list[Any], collate_fn_map: Any) -> Any:
    first = values[0]
    if isinstance(first, np.ndarray | np.generic) and all(
        type(value) is type(first) and (value.shape, value.dtype) == (first.shape, first.dtype)
        for value in values
    ):
        out = (worker_buffers() or fresh)(key, (len(values), *first.shape), first.dtype)
        return to_tensors({key: np.stack(values, out=out)})[key]
    return collate(values, collate_fn_map=collate_fn_map)


class _Outgoing(dict[str, Any]):
    """A collated batch in a worker. It reaches the parent as a plain dict."""


class _Call:
    """Unpickles as the result of a call."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _send(batch: Mapping[str, Any]) -> tuple[Any, ...]:
    parcels: dict[int, Parcel] = {}
    return dict, ([(key, _packed(value, parcels)) for key, value in batch.items()],)


def _packed(value: Any, parcels: dict[int, Parcel]) -> Any:
    """torch would copy each tensor into fresh shared memory and pass a descriptor for it."""
    is_plain = type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided
    if not is_plain or value.requires_grad or value.untyped_storage().resizable():
        return value  # the user's own, made by torch and not from one of our arrays
    address = value.untyped_storage().data_ptr()
    slot = worker_pool().slot_at.get(address) if get_worker_info() else None
    if slot is not None and not slot.is_away:
        parcels[address] = slot.send()
    if address not in parcels:
        return _Call(_from_copy, to_array(value))
    layout = value.dtype, tuple(value.shape), value.stride(), value.storage_offset()
    return _Call(_from_slot, parcels[address], *layout)


def _from_copy(array: Array) -> torch.Tensor:
    return to_tensor(array if array.flags.writeable else array.copy())


def _from_slot(memory: Array, dtype: torch.dtype, *layout: Any) -> torch.Tensor:
    whole_values = len(memory) - len(memory) % dtype.itemsize
    return torch.from_numpy(memory[:whole_values]).view(dtype).as_strided(*layout)


default_collate_fn_map[Item] = collate_items
ForkingPickler.register(_Outgoing, _send)
