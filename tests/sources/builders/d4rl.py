import numpy as np

from tests.expected import Expected
from tests.sources.hdf5_files import flags, noise, write


def table():
    """A terminal, a timeout, and a tail that was cut off."""
    observations = noise(12, 3)
    nexts = np.roll(observations, -1, axis=0)
    nexts[[3, 8, 11]] = noise(3, 3)
    return {
        "observations": observations,
        "next_observations": nexts,
        "actions": noise(12, 2),
        "rewards": noise(12, 1),
        "terminals": flags(12, 3).astype(np.float32)[:, None],
        "timeouts": flags(12, 8),
        "infos/qpos": noise(12, 2, dtype="float64"),
        "metadata/algorithm": "SAC",
        "metadata/policy/fc0/weight": noise(12, 4),
    }


def build(folder):
    arrays = table()
    write(folder / "hopper-medium-v2.hdf5", arrays, compression="gzip")
    fields = {key: arrays[key] for key in ("observations", "actions", "infos/qpos")} | {
        "rewards": arrays["rewards"][:, 0],
        "terminated": flags(12, 3),
        "truncated": flags(12, 8),
    }
    return [
        Expected(
            {name: rows[start:stop] for name, rows in fields.items()},
            {"observations": arrays["next_observations"][stop - 1]},
            {"incomplete": True if stop == 12 else None},
        )
        for start, stop in ((0, 4), (4, 9), (9, 12))
    ]
