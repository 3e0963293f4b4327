import h5py
import numpy as np
import pytest

import epistore
from epistore.core.rows import object_rows
from tests.expected import assert_holds, assert_same
from tests.sources.builders.aloha import padded, recorded
from tests.sources.hdf5_files import jpeg, noise, write

CAMERA = "observations/images/cam_high"


def variable_length(files):
    cells = object_rows([np.frombuffer(file, np.uint8) for file in files])
    return cells.astype(h5py.vlen_dtype(np.uint8))


@pytest.mark.parametrize("pack", [padded, variable_length, np.array])
def test_every_packing_of_jpegs_is_read_without_the_compress_flag(tmp_path, path, pack):
    arrays, episode = recorded(3, pack)
    assert_holds(epistore.ingest(write(tmp_path / "episode_0.hdf5", arrays), path), [episode])


def test_red_is_red_by_default_and_the_switch_keeps_the_files(tmp_path, path, caplog):
    blue_to_a_standard_decoder = jpeg(np.full((64, 64, 3), (0, 0, 255), np.uint8))
    arrays = recorded(2)[0] | {CAMERA: padded([blue_to_a_standard_decoder] * 2)}
    source = write(tmp_path / "episode_0.hdf5", arrays)
    assert epistore.ingest(source, path).read(0)["frames/cam_high"][0, 0, 0].argmax() == 0
    assert "-o jpeg_order=rgb" in caplog.text
    store = epistore.ingest(source, tmp_path / "rgb", options={"jpeg_order": "rgb"})
    assert store.read(0)["frames/cam_high"][0, 0, 0].argmax() == 2
    stored = [file.read_bytes() for file in (tmp_path / "rgb").rglob("*") if file.is_file()]
    assert any(blue_to_a_standard_decoder * 2 in data for data in stored)


def test_raw_frames_and_depth_are_untouched(tmp_path, path):
    top, depth = noise(3, 8, 6, 3, dtype="uint8"), noise(3, 8, 6, dtype="uint16")
    arrays = {
        "observations/qpos": noise(3, 14),
        "observations/images/top": top,
        "observations/images_depth/top": depth,
        "action": noise(3, 14),
        "calibration": np.eye(2),
    }
    store = epistore.ingest(write(tmp_path / "episode_0.hdf5", arrays, {"/": {"sim": True}}), path)
    assert_same(store.read(0)["frames/top"], top)
    assert_same(store.read(0)["frames/images_depth/top"], depth[..., None])
    assert store.attrs(0)["calibration"] == [[1, 0], [0, 1]]
    assert not {"rewards", "terminated", "truncated"} & store.fields.keys()


@pytest.mark.parametrize("order", ["bgr", "rgb"])
@pytest.mark.parametrize("step", [0, 2])
def test_a_bad_frame_is_named_unless_its_camera_is_dropped(tmp_path, path, step, order):
    arrays, _ = recorded(3)
    arrays[CAMERA][step] = 0
    source = write(tmp_path / "episode_0.hdf5", arrays)
    with pytest.raises(epistore.EpistoreError, match=f"episode_0.hdf5.*cam_high.*step {step}"):
        epistore.ingest(source, path, options={"jpeg_order": order})
    assert len(epistore.ingest(source, path, drop="frames/cam_high")) == 1


def test_a_camera_with_too_few_frames_is_an_error(tmp_path, path):
    arrays, _ = recorded(3)
    source = write(tmp_path / "episode_0.hdf5", arrays | {CAMERA: arrays[CAMERA][:2]})
    with pytest.raises(epistore.EpistoreError, match="cam_high: expected 3 rows"):
        epistore.ingest(source, path)


def test_a_tiny_camera_is_still_a_camera(tmp_path, path):
    top = noise(3, 2, 2, 3, dtype="uint8")
    arrays = {"action": noise(3, 2), "observations/qpos": noise(3, 2)}
    source = write(tmp_path / "episode_0.hdf5", arrays | {"observations/images/top": top})
    assert_same(epistore.ingest(source, path).read(0)["frames/top"], top)
