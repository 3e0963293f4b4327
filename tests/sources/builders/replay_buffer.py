from itertools import pairwise

import numcodecs
import numpy as np
import zarr

from tests.expected import Expected

ENDS = (4, 13, 19)


def build(folder):
    rng = np.random.default_rng(0)
    steps = ENDS[-1]
    images = rng.integers(256, size=(steps, 12, 16, 3), dtype=np.uint8)
    action, state = rng.random((2, steps, 2), np.float32)
    data = {"img": images.astype(np.float32), "action": action, "state": state}
    write_buffer(folder / "replay.zarr", data)
    return cut({"frames/img": images, "actions": action, "observations/state": state})


def write_buffer(root, data, ends=ENDS, meta=None, chunks=None, **options):
    """A buffer as zarr-python writes it, by default in chunks of 5 rows."""
    group = zarr.open_group(root, mode="w", zarr_format=2)
    options = {
        "compressors": numcodecs.Blosc("zstd", shuffle=numcodecs.Blosc.BITSHUFFLE),
        "config": {"write_empty_chunks": True},
        **options,
    }
    for key, values in data.items():
        shape = (chunks or {}).get(key, (5, *values.shape[1:]))
        group.create_array(f"data/{key}", data=values, chunks=shape, **options)
    for key, values in {"episode_ends": np.array(ends), **(meta or {})}.items():
        group.create_array(f"meta/{key}", data=values, compressors=None)
    return root


def cut(fields, ends=ENDS):
    bounds = pairwise((0, *ends))
    return [Expected({name: rows[a:b] for name, rows in fields.items()}) for a, b in bounds]
