import json

import numpy as np
import simplejpeg

from tests.expected import Expected
from tests.sources.hdf5_files import noise, write


def swapped_jpegs(length):
    """What `cv2.imencode` makes of RGB, and the RGB that `cv2.imdecode` gives back."""
    pixels = noise(length, 16, 24, 3, dtype="uint8")
    files = [simplejpeg.encode_jpeg(frame, colorspace="BGR") for frame in pixels]
    return files, np.stack([simplejpeg.decode_jpeg(file, colorspace="BGR") for file in files])


def build(folder):
    episodes = []
    for name in ("data", "instructions"):
        (folder / name).mkdir()
    for number, length in enumerate((5, 8, 4)):
        files, frames = swapped_jpegs(length)
        own = {"joint_action/left_arm": noise(length, 6), "endpose/left_endpose": noise(length, 7)}
        vector, matrix = noise(length, 14), noise(length, 3, 3)
        camera = {"observation/head/rgb": np.array(files), "observation/head/intrinsic_cv": matrix}
        write(folder / f"data/episode{number}.hdf5", own | camera | {"joint_action/vector": vector})
        words = {"seen": [f"lift {number}"], "unseen": []}
        (folder / f"instructions/episode{number}.json").write_text(json.dumps(words))
        fields = {"frames/head/rgb": frames, "observations/head/intrinsic_cv": matrix}
        episodes.append(
            Expected(own | fields | {"actions": vector}, {}, {"task": f"lift {number}"})
        )
    return episodes
