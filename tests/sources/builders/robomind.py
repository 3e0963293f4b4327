import h5py
import numpy as np

from tests.expected import Expected
from tests.sources.builders.robotwin import swapped_jpegs
from tests.sources.hdf5_files import noise, write


def build(folder):
    episodes = []
    for number, length in enumerate((5, 8, 4)):
        path = folder / f"h5_agilex_3rgb/lift/train/1017_16312{number}/data/trajectory.hdf5"
        path.parent.mkdir(parents=True)
        files, frames = swapped_jpegs(length)
        master, puppet = noise(2, length, 8)
        write(path, {"master/joint_position": master, "puppet/joint_position": puppet})
        with h5py.File(path, "a") as file:
            name, dtype = "observations/rgb_images/camera_top", h5py.vlen_dtype(np.uint8)
            camera = file.create_dataset(name, (length,), dtype)
            for step, data in enumerate(files):
                camera[step] = np.frombuffer(data, np.uint8)
        fields = {"actions": master, "observations/puppet/joint_position": puppet}
        episodes.append(Expected(fields | {"frames/rgb_images/camera_top": frames}))
    return episodes
