"""What is particular to DonkeyCar, Udacity's simulator and Unitree. Conformance tests the rest."""

import json
import re
import shutil

import numpy as np
import pytest

import epistore
from epistore.core.errors import SourceError
from tests.expected import assert_holds, assert_same
from tests.sources.builders import udacity, unitree
from tests.sources.builders.donkeycar import write_tub


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


@pytest.mark.parametrize("packed", [None, "zip"])
def test_an_old_tub_is_cut_where_a_record_is_gone_or_the_clock_starts_anew(source, path, packed):
    times = [*range(0, 450, 50), 0, 50, 100]
    frames, actions = write_tub(source, times, erased=[10], is_old=True)
    (source / "record_4.json").unlink()
    store = epistore.ingest(shutil.make_archive(source, packed, source) if packed else source, path)
    assert "timestamp" not in store.fields
    drives = [0, 1, 2], [4, 5, 6, 7, 8], [9, 10, 11]
    for episode, rows in zip(map(store.read, range(len(store))), drives, strict=True):
        assert_same(episode["frames/cam/image_array"], frames[rows])
        assert_same(episode["actions"], actions[rows])
        assert episode["masks"].tolist() == [row != 10 for row in rows]


def test_the_drivers_actions_do_not_count_while_the_autopilot_drives(source, path):
    write_tub(source, [0, 50, 100], modes=["user", "local_angle", "local"])
    assert epistore.ingest(source, path).read(0)["masks"].tolist() == [True, False, False]
    named = epistore.ingest(source, path, options={"actions": "user/throttle"}, overwrite=True)
    assert named.read(0)["masks"].all()


@pytest.mark.parametrize("lost", ["manifest.json", "catalog_1.catalog"])
def test_a_tub_that_lacks_a_file_is_refused(source, path, lost):
    write_tub(source, range(0, 300, 50))
    (source / lost).unlink()
    with pytest.raises(SourceError, match=lost):
        epistore.ingest(source, path)


def test_udacitys_own_sample_has_a_header_and_spaces(source, path):
    episodes = udacity.build(source, "IMG/", ", ")
    log = source / "driving_log.csv"
    log.write_text("center,left,right,steering,throttle,brake,speed\n" + log.read_text())
    assert_holds(epistore.ingest(source, path), episodes)


def test_decimal_commas_in_a_driving_log_are_not_taken_for_columns(source, path):
    udacity.build(source)
    log = source / "driving_log.csv"
    log.write_text(re.sub(r"([0-9])\.([0-9])", r"\1,\2", log.read_text()))
    with pytest.raises(SourceError, match="decimal commas"):
        epistore.ingest(source, path)


def test_a_step_at_which_unitrees_camera_gave_nothing_is_masked(source, path):
    episodes = unitree.build(source)
    file = source / "episode_0001/data.json"
    content = json.loads(file.read_text())
    del content["data"][1]["colors"]["color_1"]
    file.write_text(json.dumps(content))
    episode = epistore.ingest(source, path).read(0)
    assert np.flatnonzero(~episode["masks"]).tolist() == [1]
    assert_same(episode["frames/color_1"][2:], episodes[0].fields["frames/color_1"][2:])


def test_a_unitree_episode_that_was_cut_off_costs_only_itself(source, path):
    episodes = unitree.build(source)
    (source / "episode_0002/data.json").write_text('{\n"info": {},\n"data": [\n')
    with pytest.raises(SourceError, match="episode_0002/data.json: not valid JSON"):
        epistore.ingest(source, path)
    assert_holds(epistore.ingest(source, path, skip_bad=True), episodes[::2])
