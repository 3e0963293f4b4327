import numpy as np

from tests.expected import Expected
from tests.sources.hdf5_files import decoded, jpeg, noise, write


def padded(files):
    width = max(map(len, files)) + 3
    return np.array([np.frombuffer(file.ljust(width, b"\0"), np.uint8) for file in files])


def recorded(length, pack=padded):
    """One compressed episode's arrays, and what they stand for."""
    arrays = {
        "observations/qpos": noise(length, 14, seed=1),
        "observations/qvel": noise(length, 14, seed=2),
        "action": noise(length, 14, seed=3),
        "base_action": noise(length, 2),
    }
    fields = {"actions" if key == "action" else key: rows for key, rows in arrays.items()}
    for camera in ("cam_high", "cam_left_wrist"):
        # OpenCV's encoder takes the first channel for blue.
        files = [
            jpeg(rgb[..., ::-1]) for rgb in noise(length, 16, 24, 3, dtype="uint8", seed=camera)
        ]
        arrays[f"observations/images/{camera}"] = pack(files)
        fields[f"frames/{camera}"] = decoded(files)[..., ::-1]
    # Too short on purpose: it must not be used.
    return arrays | {"compress_len": np.ones((2, length), np.float32)}, Expected(fields)


def build(folder):
    episodes = []
    for number, length in ((0, 5), (2, 2), (10, 4)):
        arrays, episode = recorded(length)
        write(folder / f"episode_{number}.hdf5", arrays, {"/": {"sim": False, "compress": True}})
        episode.attrs = {"sim": False}
        episodes.append(episode)
    return episodes
