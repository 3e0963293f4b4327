"""Tubs as `donkeycar.parts.tub_v2.Tub` and the older `datastore.Tub` write them."""

import json

import numpy as np
import simplejpeg

from tests.expected import Expected
from tests.sources.hdf5_files import noise

INPUTS = ["cam/image_array", "user/angle", "user/throttle", "user/mode"]
TYPES = ["image_array", "float", "float", "str"]


def save_jpeg(file):
    """Returns its pixels."""
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(simplejpeg.encode_jpeg(noise(48, 64, 3, dtype="uint8"), quality=95))
    return simplejpeg.decode_jpeg(file.read_bytes())


def write_tub(folder, times, erased=(), modes=None, is_old=False):
    """Returns the frames and the actions."""
    frames, actions, records = [], noise(len(times), 2, dtype="float64"), []
    for number, time in enumerate(times):
        image = f"{number + 1}_cam-image_array_.jpg" if is_old else f"{number}_cam_image_array_.jpg"
        frames.append(save_jpeg(folder / ("" if is_old else "images") / image))
        values = [image, *actions[number], modes[number] if modes else "user"]
        new = {"_index": number, "_session_id": "24-01-31_0", "_timestamp_ms": time}
        own = {"milliseconds": time, "timestamp": None} if is_old else new
        records.append(json.dumps(dict(zip(INPUTS, values, strict=True)) | own, sort_keys=True))
    if is_old:
        (folder / "meta.json").write_text(json.dumps({"inputs": INPUTS, "types": TYPES}))
        (folder / "exclude.json").write_text(json.dumps([number + 1 for number in erased]))
        for number, record in enumerate(records):
            (folder / f"record_{number + 1}.json").write_text(record)
    else:
        paths = [f"catalog_{number}.catalog" for number in range((len(records) + 1) // 2)]
        for number, name in enumerate(paths):
            (folder / name).write_text("\n".join([*records[2 * number : 2 * number + 2], ""]))
            (folder / f"{name}_manifest").write_text(json.dumps({"start_index": 2 * number}))
        index = {"paths": paths, "current_index": len(records), "deleted_indexes": list(erased)}
        lines = [INPUTS, TYPES, {}, {"created_at": 1.5}, index | {"max_len": 2}]
        (folder / "manifest.json").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    return np.stack(frames), actions


def build(folder):
    episodes = []
    for tub, drives in (("tub_1", (range(5), range(5, 23))), ("tub_2", (range(4),))):
        times = [9000 * drive + 50 * row for drive, rows in enumerate(drives) for row in rows]
        frames, actions = write_tub(folder / tub, times, erased=[2])
        for rows in map(np.array, drives):
            fields = {
                "frames/cam/image_array": frames[rows],
                "cam/image_array": [f"{row}_cam_image_array_.jpg" for row in rows],
                "actions": actions[rows],
                "user/mode": ["user"] * len(rows),
                "_index": rows,
                "_session_id": ["24-01-31_0"] * len(rows),
                "_timestamp_ms": np.array(times)[rows],
                "masks": rows != 2,
            }
            episodes.append(Expected(fields))
    return episodes
