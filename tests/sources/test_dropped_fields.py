"""Whatever is wrong with a field, the error advises `--drop`, and that gets the rest in."""

import json
import pickle
import re
import zipfile

import h5py
import numpy as np
import pytest

import epistore
from epistore.core.errors import SourceError
from tests.expected import assert_same
from tests.sources.hdf5_files import corrupt_chunk, flags, noise, write

ROWS = 6
PIXELS, VECTOR = noise(ROWS, 8, 6, 3, dtype="uint8"), noise(ROWS, 3)
ACTIONS, REWARDS = noise(ROWS, 2), noise(ROWS)
ENDS, STARTS = flags(ROWS, 2, 5), flags(ROWS, 0, 3)
STEPS = {"observations": VECTOR, "actions": ACTIONS, "rewards": REWARDS}
AFTER = {"next_observations": np.roll(VECTOR, -1, 0)}
DREAMER = {"image": PIXELS, "state": VECTOR, "action": 0 * ACTIONS, "reward": 0 * REWARDS}

# The arrays of a sound file, and the store's names for those that are spoilt in turn.
HDF5 = {
    "robomimic": (
        {
            f"data/demo_0/{key}": value
            for key, value in {
                "actions": ACTIONS,
                "states": VECTOR,
                "obs/eef": VECTOR,
                "next_obs/eef": VECTOR + 1,
                "obs/image": PIXELS,
            }.items()
        },
        {
            "data/demo_0/actions": "actions",
            "data/demo_0/states": "states",
            "data/demo_0/obs/eef": "observations/eef",
            "data/demo_0/next_obs/eef": "next/observations/eef",
            "data/demo_0/obs/image": "frames/image",
        },
    ),
    "aloha": (
        {"action": ACTIONS, "observations/qpos": VECTOR, "observations/images/top": PIXELS},
        {"action": "actions", "observations/images/top": "frames/top"},
    ),
    "d4rl": (
        STEPS | AFTER | {"terminals": ENDS},
        {"observations": "observations", "rewards": "rewards"},
    ),
    "v-d4rl": (
        {"observation": VECTOR, "action": ACTIONS, "reward": REWARDS, "discount": REWARDS}
        | {"step_type": np.array([0, 1, 2] * 2)},
        {"observation": "observations", "action": "actions"},
    ),
    "d3rlpy 1": (STEPS | {"terminals": ENDS, "episode_terminals": ENDS}, {"actions": "actions"}),
    "d3rlpy 2": (
        {f"{key}_0": value for key, value in STEPS.items()}
        | {"terminated_0": True, "num_episodes": 1, "columns": [*STEPS, "terminated"]},
        {"observations_0": "observations", "rewards_0": "rewards"},
    ),
    "stable_worldmodel": (
        {"pixels": PIXELS, "action": ACTIONS, "proprio": VECTOR}
        | {"ep_len": np.array([3, 3]), "ep_offset": np.array([0, 3])},
        {"pixels": "frames/pixels", "proprio": "observations/proprio"},
    ),
}
NPZ = {
    "flat": (STEPS | {"episode_starts": STARTS}, {key: key for key in STEPS}),
    "episode": (STEPS | AFTER, {key: key for key in STEPS}),
    "dreamer": (DREAMER, {"image": "frames/image", "reward": "rewards"}),
    "chunk": (DREAMER | {"is_first": STARTS}, {"state": "observations/state"}),
}


def cases(table):
    return [(name, key) for name, (_, spoilt) in table.items() for key in spoilt]


def assert_droppable(sound, spoilt, field, folder, advised=None):
    with pytest.raises(SourceError, match=f"--drop {re.escape(advised or field)}\\."):
        epistore.ingest(spoilt, folder / "refused")
    expected = epistore.ingest(sound, folder / "expected", drop=field)
    found = epistore.ingest(spoilt, folder / "found", drop=field)
    assert found.seq_lengths.tolist() == expected.seq_lengths.tolist()
    for index in range(len(expected)):
        assert found.read(index).keys() == expected.read(index).keys()
        for name, rows in expected.read(index).items():
            assert_same(found.read(index)[name], rows, name)


@pytest.mark.parametrize("fault", ["short", "damaged", "external"])
@pytest.mark.parametrize(("format", "key"), cases(HDF5))
def test_in_hdf5(tmp_path, format, key, fault):
    arrays, fields = HDF5[format]
    changed = arrays | {key: arrays[key][:-2]} if fault == "short" else arrays
    spoilt = write(tmp_path / "spoilt.h5", changed, compression="gzip")
    if fault == "damaged":
        corrupt_chunk(spoilt, key, 0)
    elif fault == "external":
        with h5py.File(spoilt, "a") as file:
            del file[key]
            file[key] = h5py.ExternalLink("sound.h5", key)
    assert_droppable(write(tmp_path / "sound.h5", arrays), spoilt, fields[key], tmp_path)


@pytest.mark.parametrize("fault", ["long", "no header", "cut off"])
@pytest.mark.parametrize(("format", "key"), cases(NPZ))
def test_in_npz(tmp_path, format, key, fault):
    arrays, fields = NPZ[format]
    sound, spoilt = (tmp_path / f"{stem}-a-0-{ROWS}.npz" for stem in ("sound", "spoilt"))
    np.savez(sound, **arrays)
    if fault == "long":
        np.savez(spoilt, **arrays | {key: np.resize(arrays[key], (1000, *arrays[key].shape[1:]))})
    else:
        with zipfile.ZipFile(sound) as old, zipfile.ZipFile(spoilt, "w") as new:
            for name in old.namelist():
                part = slice(4, None) if fault == "no header" else slice(-4)
                new.writestr(name, old.read(name)[part] if name == f"{key}.npy" else old.read(name))
    assert_droppable(sound, spoilt, fields[key], tmp_path)


def as_trajectories(path, steps):
    path.with_suffix(".pkl").write_bytes(pickle.dumps([steps]))
    return path.with_suffix(".pkl")


def as_sample_batch(path, steps):
    row = {"obs" if key == "observations" else key: value for key, value in steps.items()}
    path.write_text(json.dumps(row | {"type": "SampleBatch", "dones": ENDS.tolist()}))
    return path


def as_lines(path, steps, flag="dones"):
    steps = {"obs" if key == "observations" else key: value for key, value in steps.items()}
    steps[flag] = (ENDS if flag == "dones" else STARTS).tolist()
    rows = ({key: cells[t] for key, cells in steps.items() if t < len(cells)} for t in range(ROWS))
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def as_maze(path, steps):
    return as_lines(path, steps, "episode_starts")


@pytest.mark.parametrize("field", STEPS)
@pytest.mark.parametrize(
    ("save", "fault"),
    [(save, "text") for save in (as_trajectories, as_sample_batch, as_lines, as_maze)]
    + [(save, "short") for save in (as_trajectories, as_sample_batch)],
)
def test_in_lists(tmp_path, save, fault, field):
    steps = {key: values.tolist() for key, values in STEPS.items()}
    cells = steps[field][:-2] if fault == "short" else [*steps[field][:-1], {"x": 1}]
    spoilt = save(tmp_path / "spoilt.jsonl", steps | {field: cells})
    # Where the list that gives the length is short, the others look long.
    is_measure = save is as_sample_batch and field == "rewards"
    advised = "observations" if is_measure and fault == "short" else field
    assert_droppable(save(tmp_path / "sound.jsonl", steps), spoilt, field, tmp_path, advised)


def test_a_packed_value_of_rllib(tmp_path):
    steps = {key: values.tolist() for key, values in STEPS.items()}
    spoilt = as_sample_batch(tmp_path / "spoilt.json", steps | {"observations": "BCJNGAAA"})
    sound = as_sample_batch(tmp_path / "sound.json", steps)
    assert_droppable(sound, spoilt, "observations", tmp_path)
