"""One dataset as flat files. Every reader converts it to its own form, so all get the same data."""

import json
import os
from pathlib import Path

import numpy as np


class Data:
    def __init__(self, folder):
        self.folder = Path(folder)
        about = json.loads((self.folder / "flat" / "about.json").read_text())
        self.fields = about["fields"]
        self.bounds = np.cumsum([0, *about["lengths"]])

    @classmethod
    def write(cls, folder, episodes):
        """Does nothing if the data is there already."""
        flat = Path(folder, "flat")
        if not (flat / "about.json").exists():
            flat.mkdir(parents=True, exist_ok=True)
            files, fields, lengths = {}, {}, []
            for episode in episodes:
                lengths.append(len(episode["actions"]))
                for name, values in episode.items():
                    if name not in files:
                        files[name] = (flat / short(name)).open("wb")
                        fields[name] = values.dtype.name, values.shape[1:]
                    files[name].write(values.tobytes())
            for file in files.values():
                file.close()
            (flat / "about.json").write_text(json.dumps({"fields": fields, "lengths": lengths}))
        return cls(folder)

    def arrays(self):
        return {
            name: np.memmap(self.folder / "flat" / short(name), dtype, "r").reshape(-1, *shape)
            for name, (dtype, shape) in self.fields.items()
        }

    def episodes(self):
        arrays = self.arrays()
        for start, stop in zip(self.bounds[:-1], self.bounds[1:], strict=True):
            yield {name: np.array(array[start:stop]) for name, array in arrays.items()}

    def starts(self, window):
        """The first row of every window that lies inside an episode."""
        pairs = zip(self.bounds[:-1], self.bounds[1:], strict=True)
        return np.concatenate([np.arange(start, stop - window + 1) for start, stop in pairs])


def short(name):
    return name.replace("/", "_")


def files_in(folder):
    return [path for path in Path(folder).rglob("*") if path.is_file()]


def size_of(folder):
    return sum(path.stat().st_size for path in files_in(folder))


def evict(folder):
    """Drop a folder's files from the page cache. Linux only."""
    for path in files_in(folder):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def warm(folder):
    buffer = bytearray(2**23)
    for path in files_in(folder):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
