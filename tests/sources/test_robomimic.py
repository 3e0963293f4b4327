import json

import h5py
import numpy as np
import pytest

import epistore
from epistore.core.errors import SourceError
from tests.expected import Expected, assert_holds, assert_same
from tests.sources.builders.robomimic import recorded
from tests.sources.hdf5_files import corrupt_chunk, flags, noise, write


def test_next_obs_that_differs_anywhere_is_kept_everywhere(tmp_path, path):
    odd, _ = recorded()
    odd["data/demo_10/next_obs/eef_pos"] = odd["data/demo_10/next_obs/eef_pos"] + 1
    write(tmp_path / "a.hdf5", recorded()[0])
    write(tmp_path / "b.hdf5", odd)
    store = epistore.ingest(tmp_path, path)
    for index, demo in ((0, "demo_0"), (7, "demo_10")):
        found = store.read(index)["next/observations/eef_pos"]
        assert_same(found, odd[f"data/{demo}/next_obs/eef_pos"])
        assert list(store.final(index)) == ["frames/agentview_image"]


def test_a_dropped_camera_takes_its_next_frames_along_unread(tmp_path, path):
    source = write(tmp_path / "a.hdf5", recorded()[0], compression="gzip")
    for group in ("obs", "next_obs"):
        corrupt_chunk(source, f"data/demo_1/{group}/agentview_image", 0)
    with pytest.raises(SourceError, match="demo_1/obs/agentview_image: .* corrupt"):
        epistore.ingest(source, path)
    store = epistore.ingest(source, path, drop="frames/*")
    assert len(store) == 4
    assert not any("frames" in name for name in store.fields)


@pytest.mark.parametrize("damage", ["short", "corrupt"])
def test_a_bad_demo_is_named_or_skipped(tmp_path, path, damage):
    arrays, episodes = recorded()
    key = "data/demo_1/obs/eef_pos"
    arrays[key] = arrays[key][:-1] if damage == "short" else arrays[key]
    source = write(tmp_path / "a.hdf5", arrays, compression="gzip")
    if damage == "corrupt":
        corrupt_chunk(source, key, 0)
    with pytest.raises(SourceError, match=f"a.hdf5, {key}: "):
        epistore.ingest(source, path)
    assert_holds(epistore.ingest(source, path, skip_bad=True), episodes[:1] + episodes[2:])


def test_masks_may_be_empty_leave_demos_out_or_name_absent_ones(tmp_path, path, caplog):
    masks = {"mask/train": np.array([b"demo_2", b"demo_7"]), "mask/valid": np.array([])}
    store = epistore.ingest(write(tmp_path / "a.hdf5", recorded()[0] | masks), path)
    assert [store.attrs(i).get("splits") for i in range(4)] == [None, None, ["train"], None]
    assert "mask/train names demos that the file does not have" in caplog.text


def test_libero_is_neither_flipped_nor_shifted_unless_asked(tmp_path, path, caplog):
    own = {
        "actions": noise(4, 7),
        "robot_states": noise(4, 9),
        "rewards": flags(4, -1).astype(np.uint8),
        "dones": flags(4, -1).astype(np.uint8),
    }
    frames = noise(4, 8, 8, 3, dtype="uint8")
    arrays = {f"data/demo_0/{k}": v for k, v in (own | {"obs/agentview_rgb": frames}).items()}
    attrs = {
        "data": {
            "problem_info": json.dumps({"language_instruction": '"open the drawer"'}),
            "macros_image_convention": "opengl",
        },
        "data/demo_0": {"model_file": "<body/>" * 5000, "init_state": np.ones(2)},
    }
    source = write(tmp_path / "open_the_drawer_demo.hdf5", arrays, attrs)
    known = {"task": "open the drawer", "init_state": [1, 1], "model_file": None}
    expected = Expected(own | {"frames/agentview_rgb": frames}, attrs=known)
    assert_holds(epistore.ingest(source, path), [expected])
    for words in ("-o flip=true", "after each action", "model_file is left out"):
        assert words in caplog.text
    expected.fields["frames/agentview_rgb"] = frames[:, ::-1]
    assert_holds(epistore.ingest(source, tmp_path / "up", options={"flip": True}), [expected])


def test_isaac_lab(tmp_path, path):
    arrays, episodes = {}, []
    for i, length in enumerate((1, 3)):
        own = {"actions": noise(length, 7), "states/articulation/robot/pose": noise(length, 2)}
        seen = {"actions": noise(length, 7, seed=1), "policy/eef": noise(length, 3)}
        members = own | {f"obs/{key}": rows for key, rows in seen.items()}
        members["initial_state/cube/pose"] = np.array([[i, 5.0]])
        arrays |= {f"data/demo_{i}/{key}": rows for key, rows in members.items()}
        fields = own | {f"observations/{key}": rows for key, rows in seen.items()}
        attrs = {"success": True, "initial_state/cube/pose": [i, 5]}
        episodes.append(Expected(fields, attrs=attrs))
    attrs = {f"data/demo_{i}": {"success": True} for i in range(3)}  # the last has no steps
    assert_holds(epistore.ingest(write(tmp_path / "a.hdf5", arrays, attrs), path), episodes)


def test_raw_robosuite_without_actions_and_with_empty_columns(tmp_path, path):
    fields = {"states": noise(5, 4), "left_dpos": noise(5, 0), "joint_velocities": noise(5, 7)}
    arrays = {f"data/demo_1/{key}": rows for key, rows in fields.items()}
    attrs = {"data/demo_1": {"model_file": "model_1.xml", "ep_meta": '{"lang": "lift"}'}}
    expected = Expected(fields, attrs={"model_file": "model_1.xml", "task": "lift"})
    assert_holds(epistore.ingest(write(tmp_path / "demo.hdf5", arrays, attrs), path), [expected])


def test_the_oldest_public_robosuite_file(samples, path):
    folder = samples / "robomimic" / "robosuite_sawyerlift_v0"
    with h5py.File(folder / "demo.hdf5") as file:
        demos = [Expected({k: v[:] for k, v in demo.items()}) for demo in file["data"].values()]
    assert_holds(epistore.ingest(folder, path), demos)


def test_scenes_whose_states_differ_in_size_share_a_store(tmp_path, path):
    states = [noise(3, 5), noise(3, 7)]
    for name, values in zip("ab", states, strict=True):
        arrays = {"data/demo_0/actions": noise(3, 2), "data/demo_0/states": values}
        write(tmp_path / f"{name}_demo.hdf5", arrays)
    store = epistore.ingest(tmp_path, path)
    assert_holds(store, [Expected({"actions": noise(3, 2), "states": list(s)}) for s in states])
    assert_same(store.windows(2)[0]["actions"], noise(3, 2)[:2])
