"""Statistics of a key as it is served: after padding, masks, `map` and the weights of a mix."""

import math
from collections.abc import Iterator

import numpy as np

from epistore.core.errors import UsageError
from epistore.core.fields import MASKS
from epistore.core.indices import select_fields
from epistore.core.rows import Array
from epistore.core.stats import statistics
from epistore.sampling.keys import DIMS, camera_keys
from epistore.sampling.sampler import Draw, Sampler

_BLOCK_BYTES = 2**21
_MAX_BLOCK_SAMPLES = 2**13
# Exact quantiles take several passes. Values up to this size are gathered once and kept for all.
MAX_KEPT_BYTES = 2**28


def sample_statistics(sampler: Sampler, name: str, per_offset: bool) -> dict[str, Array]:
    keys = select_fields(name, sampler.layout)
    key, field = keys[0], sampler.layout[keys[0]]
    if len(keys) > 1 or field.dtype.kind in "cO" or not field.step_bytes:
        found = ", ".join(f"{key} ({sampler.layout[key]})" for key in keys)
        raise UsageError(f"stats takes one field of real numbers, and {name!r} is {found}.")
    if not len(sampler):
        raise UsageError("there are no statistics without windows.")
    mask = sampler.layout.get(f"{MASKS}/{key}")
    steps = () if mask is None else mask.shape
    if field.shape[: len(steps)] != steps:
        raise UsageError(
            f"{key!r} is {field}, but its mask is {mask}. "
            "A function of map that changes the steps of a field must change its mask too."
        )
    is_camera = key in camera_keys(sampler.layout)
    if is_camera and per_offset:
        raise UsageError(f"statistics of {key!r} are per channel. Leave per_offset out for frames.")
    shape = field.shape[-1:] if is_camera else field.shape[0 if per_offset else len(steps) :]
    dimensions = math.prod(shape)
    # Where whole rows cannot be left out, what is masked becomes NaN, which counts as missing.
    with_gaps = per_offset or f"{DIMS}/{key}" in sampler.layout
    dtype = field.dtype
    if with_gaps:
        dtype = np.dtype(np.float32 if dtype == np.float32 or dtype.itemsize < 4 else np.float64)
    values_in_all = len(sampler) * math.prod(field.shape)
    fits = values_in_all * dtype.itemsize <= MAX_KEPT_BYTES
    kept = list(_blocks(sampler, key, dtype, with_gaps)) if fits else None

    def blocks(chosen: slice) -> Iterator[Array]:
        for block in kept or _blocks(sampler, key, dtype, with_gaps):
            yield block.reshape(-1, dimensions)[:, chosen]

    stats = statistics(blocks, values_in_all // dimensions, dimensions, dtype, is_costly=not fits)
    return {name: values.reshape(shape) for name, values in stats.items()}


def _blocks(sampler: Sampler, key: str, dtype: np.dtype, with_gaps: bool) -> Iterator[Array]:
    """All values of a key, in blocks. Masked ones are left out, or `with_gaps` become NaN."""
    masks = [name for name in (f"{MASKS}/{key}", f"{DIMS}/{key}") if name in sampler.layout]
    size = max(1, min(_MAX_BLOCK_SAMPLES, _BLOCK_BYTES // sampler.layout[key].step_bytes))
    for start in range(0, len(sampler), size):
        draw = Draw(np.arange(start, min(start + size, len(sampler))))
        batch = sampler.gather_only(draw, [key, *masks])
        values = batch[key].astype(dtype, copy=False)
        if (dims := batch.get(f"{DIMS}/{key}")) is not None:
            np.moveaxis(values, -1, 1)[~dims] = np.nan
        if (mask := batch.get(f"{MASKS}/{key}")) is not None and not mask.all():
            if with_gaps:
                values[mask == 0] = np.nan
            else:
                values = values[mask != 0]
        yield values
