import numpy as np
import pytest

import epistore
from epistore.core.errors import SourceError
from tests.expected import assert_holds, assert_same
from tests.sources.builders.stable_worldmodel import recorded
from tests.sources.hdf5_files import noise, write


def test_a_wrapped_action_and_its_reward_are_not_served(tmp_path, path):
    arrays, episodes = recorded()
    for key in ("action", "reward"):
        arrays[key] = np.nan_to_num(arrays[key], nan=7)
    arrays["step_idx"] += 1  # the recorder that wraps the action leaves the reset out
    for episode in episodes:
        episode.fields["step_idx"] += 1
        episode.final["step_idx"] += 1
    assert_holds(epistore.ingest(write(tmp_path / "a.h5", arrays), path), episodes)


@pytest.mark.parametrize("flag_row", [-1, -2])
def test_rewards_that_are_on_their_actions_row_stay_there(tmp_path, path, caplog, flag_row):
    arrays, episodes = recorded()
    arrays["reward"] = np.nan_to_num(np.roll(arrays["reward"], -1))
    arrays["terminated"] = np.roll(arrays["terminated"], flag_row + 1)
    assert_holds(epistore.ingest(write(tmp_path / "a.h5", arrays), path), episodes)
    assert "late_rewards=true" in caplog.text


def test_the_option_says_that_rewards_are_late_where_the_file_does_not(tmp_path, path):
    arrays, episodes = recorded()
    source = write(tmp_path / "a.h5", arrays | {"reward": np.nan_to_num(arrays["reward"])})
    assert_holds(epistore.ingest(source, path, options={"late_rewards": True}), episodes)


def test_blosc_files_of_older_writers(tmp_path, path):
    hdf5plugin = pytest.importorskip("hdf5plugin")
    arrays, episodes = recorded()
    source = write(tmp_path / "a.h5", arrays, **hdf5plugin.Blosc(cname="lz4"))
    assert_holds(epistore.ingest(source, path), episodes)


def test_offsets_are_followed_and_stray_rows_noted(tmp_path, path, caplog):
    arrays, episodes = recorded()
    arrays |= {key: arrays[key][[2, 0]] for key in ("ep_len", "ep_offset")}
    arrays |= {"seeds": np.arange(2), "fps": 10}
    assert_holds(epistore.ingest(write(tmp_path / "a.h5", arrays), path), episodes[::-2])
    for words in ("in no episode", "seeds is left out", "fps is left out"):
        assert words in caplog.text


def test_any_picture_is_a_camera_and_without_actions_every_row_is_a_step(tmp_path, path):
    arrays, _ = recorded()
    goal = noise(15, 3, 8, 6, dtype="uint8")
    arrays = {key: arrays[key] for key in ("ep_len", "ep_offset")} | {"goal": goal}
    episode = epistore.ingest(write(tmp_path / "a.h5", arrays), path).read(0)
    assert_same(episode["frames/goal"], np.moveaxis(goal[:5], 1, -1))


def test_an_episode_of_only_its_reset_has_no_step(tmp_path, path):
    arrays, episodes = recorded((2, 1))
    arrays = {key: np.concatenate([values, values[:1]]) for key, values in arrays.items()}
    arrays |= {"ep_len": np.array([3, 2, 1, 0]), "ep_offset": np.array([0, 3, 5, 6])}
    assert_holds(epistore.ingest(write(tmp_path / "a.h5", arrays), path), episodes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ep_len": np.array([5, 3, 8])}, "it has 15 rows, but the episodes need 16"),
        ({"ep_len": np.array([6, 3, 7])}, "overlap"),
        ({"ep_len": np.array([5, -3, 7])}, "negative"),
        ({"ep_len": np.array([5, 3])}, "one integer per episode"),
        ({"proprio": noise(14, 3)}, "proprio: it has 14 rows"),
    ],
)
def test_an_index_that_does_not_fit_is_named(tmp_path, path, changes, message):
    with pytest.raises(SourceError, match=message):
        epistore.ingest(write(tmp_path / "a.h5", recorded()[0] | changes), path)
