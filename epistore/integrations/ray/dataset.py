"""What a row of a `ray.data.Dataset` holds: an episode, a window or a transition."""

import json
from functools import partial
from typing import Any

import numpy as np

from epistore.core.errors import UsageError
from epistore.core.extras import require
from epistore.core.fields import FINAL, MASKS
from epistore.core.rows import object_rows
from epistore.integrations.ray.blocks import Blocks, bytes_of
from epistore.integrations.ray.rllib_rows import RllibRows, holds_transitions
from epistore.loading.datasets import Dataset, has_own_getitem, sampler_of
from epistore.reading.view import View, episodes_of
from epistore.sampling.sampler import Draw, Sampler


def ray_dataset(source: View | Dataset) -> Any:
    """A store, or its windows or transitions, as a lazy `ray.data.Dataset`.

    It needs the extra `epistore[ray]`, and every node must see the store under the same path.

    Args:
        source: A store or view, for a row per episode. Or windows, transitions or a mix, for a row
            per sample. Transitions come under RLlib's column names.

    Examples:
        >>> rows = epistore.ray_dataset(store.windows(8, fields="actions"))
        >>> rows.count(), rows.take_batch(16)["actions"].shape
        (2400, (16, 8, 2))
    """
    require("ray.data", "ray", "ray_dataset")
    from epistore.integrations.ray.datasource import read_blocks

    return read_blocks(blocks_of(source))


def blocks_of(source: View | Dataset) -> Blocks:
    if isinstance(source, View):
        finals = [
            name for name in source.fields if episodes_of(source).snapshot.has_final(name).any()
        ]
        sizes = (source.seq_lengths + 1) * bytes_of(source.fields.values())
        return Blocks.by_size(partial(_episodes, source, finals), sizes)
    if not isinstance(source, Dataset):
        raise UsageError(
            "ray_dataset takes a store, or its windows, transitions or mix, "
            f"not a {type(source).__name__}."
        )
    if has_own_getitem(source):
        raise UsageError("a subclass's `__getitem__` would be skipped. Use the dataset's `map`.")
    sampler = sampler_of(source)
    row_bytes = bytes_of(sampler.layout.values())
    if holds_transitions(sampler):
        rows = RllibRows(sampler)
        return Blocks.even(rows.gather, len(source), row_bytes, rows.left_out())
    return Blocks.even(partial(_windows, sampler), len(source), row_bytes)


def _windows(windows: Sampler, start: int, stop: int) -> dict[str, Any]:
    return windows.gather(Draw(np.arange(start, stop)))  # fresh arrays, since Arrow keeps them


def _episodes(store: View, finals: list[str], start: int, stop: int) -> dict[str, Any]:
    indices = range(start, stop)
    episodes, lasts = [store.read(i) for i in indices], [store.final(i) for i in indices]
    columns: dict[str, Any] = {key: object_rows([e[key] for e in episodes]) for key in episodes[0]}
    for name in finals:
        blank = store.fields[name].padding
        columns[f"{FINAL}/{name}"] = object_rows([last.get(name, blank) for last in lasts])
        columns[f"{MASKS}/{FINAL}/{name}"] = np.array([name in last for last in lasts])
    # As text, since a column has one type and the attrs of two episodes need not.
    columns["attrs"] = object_rows([json.dumps(store.attrs(i)) for i in indices])
    return columns | {"episode": np.array(indices)}
