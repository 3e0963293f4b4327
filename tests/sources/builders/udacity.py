"""A log as the simulator's `CarController` appends to it, on Windows."""

import numpy as np

from tests.expected import Expected
from tests.sources.builders.donkeycar import save_jpeg
from tests.sources.hdf5_files import noise


def build(folder, images="C:\\Users\\A B\\IMG\\", delimiter=","):
    episodes, rows = [], []
    for minute, length in enumerate((4, 3, 2)):
        numbers = noise(length, 4, dtype="float64")
        fields = {"actions": numbers[:, :3], "observations": numbers[:, 3]}
        times = [divmod(10_900 + 67 * step, 1000) for step in range(length)]
        for camera in ("center", "left", "right"):
            names = [f"{camera}_2016_12_01_13_{minute:02}_{s}_{ms:03}.jpg" for s, ms in times]
            fields[f"frames/{camera}"] = np.stack([save_jpeg(folder / "IMG" / n) for n in names])
            fields[camera] = [images + name for name in names]
        cells = zip(fields["center"], fields["left"], fields["right"], *numbers.T, strict=True)
        rows += [delimiter.join(map(str, row)) for row in cells]
        episodes.append(Expected(fields))
    (folder / "driving_log.csv").write_text("\n".join([*rows, ""]))
    return episodes
