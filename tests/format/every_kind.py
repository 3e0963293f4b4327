"""The episodes of the frozen store in `format1.zarr`. Neither may ever change."""

from pathlib import Path

import ml_dtypes
import numpy as np

from epistore.core.rows import object_rows
from tests.expected import Expected

CODECS = ("raw", "zstd", "lz4", "jpeg")

FROZEN = Path(__file__).with_name("format1.zarr")


def episode(number):
    length = number % 3 + 1
    steps = np.arange(length) + 10 * number
    # Flat grey survives JPEG exactly, with any version of the library.
    grey = np.broadcast_to(steps[:, None, None, None] + 64, (length, 8, 8, 3)).astype(np.uint8)
    fields = {
        "frames/top": grey,
        "frames/depth": (steps[:, None, None, None] * np.arange(6).reshape(2, 3, 1)).astype("u2"),
        "actions/arm": np.stack([steps, -steps], axis=1).astype(np.float32),
        "observations": (steps / 2).astype(ml_dtypes.bfloat16),
        "terminated": steps == steps[-1],
        "nothing": np.zeros((length, 0), np.int8),
        "words": [f"schritt {step} ✓" for step in steps],
        "blobs": [bytes(range(step % 10)) for step in steps],
        "points": object_rows([np.full((step % 10, 2), step, np.int16) for step in steps]),
        "masks": steps != 11,
    }
    final = {"frames/top": grey[0], "words": "ende"} if number % 2 else {}
    return Expected(fields, final, {"task": f"task {number}", "splits": ["train"]})


def added(fields):
    return fields["actions/arm"][:, :1].astype(np.float64) * 2


EPISODES = [episode(number) for number in range(2 * len(CODECS))]
