"""Small stores and sources whose every value tells where it belongs."""

import io
import json
import subprocess
import sys

import google_crc32c
import numpy as np
from PIL import Image

import epistore
from tests.expected import Expected


def episode(number, length, size=8, width=2):
    """Step t of episode n has actions (1000 n + t, ...) and frames that no other step has."""
    ids = 1000 * number + np.arange(length)
    pixels = ids[:, None, None, None] * 7 + np.arange(size * size * 3).reshape(size, size, 3) // 24
    return {
        "frames/top": (pixels % 251).astype(np.uint8),
        "observations": np.stack([ids, -ids, ids / 2], axis=1),
        "actions": (ids[:, None] + np.arange(width) / 4).astype(np.float32),
        "rewards": (np.arange(length) + 1).astype(np.float32),
    }


def write(path, episodes, codec="auto", per_part=None):
    """Takes dicts or `Expected`s, and commits after every `per_part` of them."""
    with epistore.Writer(path, codec=codec) as writer:
        for count, item in enumerate(episodes, 1):
            item = item if isinstance(item, Expected) else Expected(item)
            writer.add(item.fields, item.attrs, item.final)
            if per_part and count % per_part == 0:
                writer.commit()
    return epistore.open(path)


def steps_of(fields):
    return [dict(zip(fields, values, strict=True)) for values in zip(*fields.values(), strict=True)]


def record(writer, expected):
    """Write an `Expected` one step at a time."""
    with writer.episode(expected.attrs) as steps:
        for step in steps_of(expected.fields):
            steps.add(step)
        steps.final = expected.final


def make_store(path, lengths, codec="auto", per_part=None, **shape):
    episodes = [episode(number, length, **shape) for number, length in enumerate(lengths)]
    return write(path, episodes, codec, per_part), episodes


def npz_source(folder, numbers, length=3, width=4):
    """One file per episode. Returns what a store of them should hold."""
    folder.mkdir(exist_ok=True)
    expected = []
    for number in numbers:
        states = 1000.0 * number + np.arange(length * width).reshape(length, width)
        actions = np.full(length, number)
        np.savez(folder / f"{number}.npz", obs=states, actions=actions)
        expected.append(Expected({"observations": states, "actions": actions}))
    return expected


def encoded(pixels, kind="JPEG", **options):
    file = io.BytesIO()
    Image.fromarray(pixels.squeeze(-1) if pixels.shape[-1] == 1 else pixels).save(
        file, kind, **options
    )
    return file.getvalue()


def decoded(files):
    return np.stack([np.atleast_3d(np.asarray(Image.open(io.BytesIO(file)))) for file in files])


def record_of(path):
    return json.loads((path / "zarr.json").read_text())["attributes"]["epistore"]


def edit_record(path, change, checksum=True):
    document = json.loads((path / "zarr.json").read_text())
    record = document["attributes"]["epistore"]
    record.pop("crc32c", None)
    change(record)
    if checksum:  # as the format page says
        text = json.dumps(record, sort_keys=True, separators=(",", ":"))
        record["crc32c"] = google_crc32c.value(text.encode())
    (path / "zarr.json").write_text(json.dumps(document))


def shard_of(path, array, part=0):
    folder = path / record_of(path)["parts"][part]["path"] / array / "c"
    return next(file for file in folder.rglob("*") if file.is_file())


def flip_bit(file, at):
    data = bytearray(file.read_bytes())
    data[at] ^= 4
    file.write_bytes(data)


def cli(*arguments, **options):
    command = [sys.executable, "-m", "epistore", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def python(script, *arguments):
    """Run a script in a new interpreter and return what it prints."""
    command = [sys.executable, "-c", script, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout
