import io
import json
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from tests.expected import Expected
from tests.sources.videos import numbered_frames, write_video

FPS = 10
CAMERA = "observation.images.top"
LENGTHS = (5, 9, 4, 7)
BOUNDS = np.cumsum((0, *LENGTHS)).tolist()
TASKS = ("lift the café cup", "put it down")


def build(folder):
    return write_dataset(folder, version=3)


def write_dataset(folder, version, **video_options):
    """In v3 the data rolls over after three episodes, and the video after two."""
    rng = np.random.default_rng(0)
    episodes, tables, records = [], [], []
    for number, (start, stop) in enumerate(pairwise(BOUNDS)):
        length = stop - start
        wrist = rng.integers(256, size=(length, 24, 24, 3), dtype=np.uint8)
        action, state = rng.random((2, length, 2), np.float32)
        reward = rng.random(length, np.float32)
        same = {
            "next.done": np.arange(length) == length - 1,
            "timestamp": (np.arange(length) / FPS).astype(np.float32),
            "frame_index": np.arange(length),
            "index": np.arange(start, stop),
            "task_index": np.full(length, number % 2),
        }
        columns = {
            "observation.images.wrist": [{"bytes": png(image), "path": "f.png"} for image in wrist],
            "observation.state": list(state),
            "action": pa.FixedSizeListArray.from_arrays(action.ravel(), 2),
            "next.reward": reward,
            "episode_index": np.full(length, number),
        }
        tables.append(pa.table(columns | same))
        records.append({"episode_index": number, "tasks": [TASKS[number % 2]], "length": length})
        fields = {"frames/wrist": wrist, "observations/state": state, "actions": action}
        splits = ["train" if number < 3 else "val"]
        attrs = {"task": TASKS[number % 2], "splits": splits, "episode_index": number, "fps": FPS}
        episodes.append(Expected(fields | {"rewards": reward} | same, attrs=attrs))
    (folder / "meta").mkdir(parents=True)
    write = _write_v3 if version == 3 else _write_v2
    info, frames = write(folder, tables, records, video_options)
    for episode, (start, stop) in zip(episodes, pairwise(BOUNDS), strict=True):
        episode.fields["frames/top"] = frames[start:stop]
    info |= {"fps": FPS, "total_episodes": 4, "splits": {"train": "0:3", "val": "3:4"}}
    info["features"] = {
        CAMERA: {"dtype": "video", "shape": [3, 32, 48], "names": None},
        "observation.images.wrist": {"dtype": "image", "shape": [24, 24, 3]},
        "observation.state": {"dtype": "float32", "shape": [2]},
        "action": {"dtype": "float32", "shape": [2]},
    }
    (folder / "meta/info.json").write_text(json.dumps(info))
    return episodes


def png(image):
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, "PNG")
    return buffer.getvalue()


def write_table(path, table, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, **options)


def _write_v2(folder, tables, records, video_options):
    data = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
    video = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
    frames = []
    for number, table in enumerate(tables):
        slots = {"episode_chunk": number // 3, "episode_index": number, "video_key": CAMERA}
        write_table(folder / data.format(**slots), table)
        pictures = numbered_frames(len(table), BOUNDS[number])
        frames.append(write_video(folder / video.format(**slots), pictures, FPS, **video_options))
    tasks = [{"task_index": index, "task": task} for index, task in enumerate(TASKS)]
    for name, lines in (("episodes", records), ("tasks", tasks)):
        (folder / f"meta/{name}.jsonl").write_text("".join(json.dumps(x) + "\n" for x in lines))
    info = {"codebase_version": "v2.1", "chunks_size": 3, "data_path": data, "video_path": video}
    return info, np.concatenate(frames)


def _write_v3(folder, tables, records, video_options):
    data = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
    video = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
    for index, held in enumerate((tables[:3], tables[3:])):
        path = folder / data.format(chunk_index=0, file_index=index)
        write_table(path, pa.concat_tables(held), row_group_size=4)
    frames = []
    for index, (start, stop) in enumerate(pairwise(BOUNDS[::2])):
        path = folder / video.format(chunk_index=0, file_index=index, video_key=CAMERA)
        frames.append(write_video(path, numbered_frames(stop - start, start), FPS, **video_options))
    for number, record in enumerate(records):
        first = BOUNDS[number] - BOUNDS[number // 2 * 2]
        record |= {
            "data/chunk_index": 0,
            "data/file_index": number // 3,
            f"videos/{CAMERA}/chunk_index": 0,
            f"videos/{CAMERA}/file_index": number // 2,
            f"videos/{CAMERA}/from_timestamp": first / FPS,
            f"videos/{CAMERA}/to_timestamp": (first + LENGTHS[number]) / FPS,
        }
    write_table(folder / "meta/episodes/chunk-000/file-000.parquet", pa.Table.from_pylist(records))
    tasks = pa.table({"task_index": [1, 0], "__index_level_0__": TASKS[::-1]})
    write_table(folder / "meta/tasks.parquet", tasks)
    info = {"codebase_version": "v3.0", "data_path": data, "video_path": video}
    return info, np.concatenate(frames)
