"""Making and damaging HDF5 files, for the tests of the formats that are stored in them."""

import io
import zlib

import h5py
import numpy as np
from PIL import Image


def write(path, arrays, attrs=None, **options):
    """`arrays` by path, and `attrs` by the path of their group. `options` apply to numbers."""
    with h5py.File(path, "w") as file:
        for name, value in arrays.items():
            is_numbers = isinstance(value, np.ndarray) and value.ndim and value.dtype.kind in "biuf"
            file.create_dataset(name, data=value, **(options if is_numbers else {}))
        for group, values in (attrs or {}).items():
            file.require_group(group).attrs.update(values)
    return path


def corrupt_chunk(path, name, number):
    with h5py.File(path) as file:
        chunk = file[name].id.get_chunk_info(number)
    with path.open("r+b") as stream:
        stream.seek(chunk.byte_offset)
        stream.write(bytes(chunk.size))


def noise(*shape, dtype="float32", seed=0):
    """Values that differ with the shape, the dtype and the seed."""
    random = np.random.default_rng(zlib.crc32(repr((shape, dtype, seed)).encode()))
    return random.uniform(0, 255, shape).astype(dtype)


def flags(length, *rows):
    values = np.zeros(length, bool)
    values[list(rows)] = True
    return values


def jpeg(pixels):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=50)
    return buffer.getvalue()


def decoded(files):
    return np.stack([np.asarray(Image.open(io.BytesIO(file))) for file in files])
