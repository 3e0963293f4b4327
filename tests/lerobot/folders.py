"""Reading a LeRobot folder by LeRobot's rules, with plain pyarrow, PyAV and Pillow."""

import io
import json
from pathlib import Path

import av
import numpy as np
import pyarrow.parquet as pq
from PIL import Image

DATA = Path(__file__).parent.parent / "sources/data"
V3, V2 = DATA / "lerobot_0.4.4_video", DATA / "lerobot_0.3.3_video"


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


class Folder:
    def __init__(self, root):
        self.root = root
        self.info = json.loads((root / "meta/info.json").read_text())
        if self.info["codebase_version"] == "v3.0":
            self.episodes = self._rows("meta/episodes/*/*.parquet")
            self.tasks = [list(row.values())[1] for row in self._rows("meta/tasks.parquet")]
        else:
            self.episodes = lines(root / "meta/episodes.jsonl")
            self.tasks = [row["task"] for row in lines(root / "meta/tasks.jsonl")]
        self.rows = self._rows("data/*/*.parquet")
        self._videos = {}
        for row in self.rows:
            for key, feature in self.info["features"].items():
                if feature["dtype"] == "video":
                    row[key] = self._frame(key, row)
                elif feature["dtype"] == "image":
                    row[key] = np.atleast_3d(Image.open(io.BytesIO(row[key]["bytes"])))

    def column(self, key):
        return np.array([row[key] for row in self.rows])

    def item(self, index, deltas=None):
        row = self.rows[index]
        item = {key: self._served(key, value) for key, value in row.items()}
        same = [each for each in self.rows if each["episode_index"] == row["episode_index"]]
        for key, seconds in (deltas or {}).items():
            steps = [row["frame_index"] + round(each * self.info["fps"]) for each in seconds]
            rows = [same[min(max(step, 0), len(same) - 1)] for step in steps]
            item[key] = np.stack([self._served(key, each[key]) for each in rows])
            item[f"{key}_is_pad"] = np.array([not 0 <= step < len(same) for step in steps])
            if len(steps) == 1 and self.info["features"][key]["dtype"] == "video":
                item[key] = item[key][0]
        return item | {"task": self.tasks[row["task_index"]]}

    def _served(self, key, value):
        if self.info["features"].get(key, {}).get("dtype") in ("video", "image"):
            return value.transpose(2, 0, 1).astype(np.float32) / np.float32(255)
        value = np.array(value)
        return value.astype(np.float32) if value.dtype == np.float64 else value

    def _rows(self, pattern):
        return [
            row for f in sorted(self.root.glob(pattern)) for row in pq.read_table(f).to_pylist()
        ]

    def _frame(self, key, row):
        number = row["episode_index"]
        place = {k.removeprefix(f"videos/{key}/"): v for k, v in self.episodes[number].items()}
        name = self.info["video_path"].format(video_key=key, episode_chunk=number // 1000, **place)
        if name not in self._videos:
            with av.open(str(self.root / name)) as container:
                frames = container.decode(video=0)
                self._videos[name] = [(f.time, f.to_ndarray(format="rgb24")) for f in frames]
        wanted = place.get("from_timestamp", 0) + row["timestamp"]
        time, pixels = self._videos[name][round(wanted * self.info["fps"])]
        assert abs(time - wanted) < 1e-4
        return pixels


def assert_same_item(found, expected):
    assert sorted(found) == sorted(expected)
    for key, value in expected.items():
        np.testing.assert_array_equal(np.asarray(found[key]), np.asarray(value), key, strict=True)
