import json
import tarfile
from itertools import islice

import numpy as np
import pytest

import epistore
from tests.expected import files_of
from tests.released.second import cases
from tests.released.second.make import CODECS, TRANSFORMS
from tests.released.test_released import assert_has_the_episodes, unpacked

CONTENTS = json.loads(cases.CONTENTS.read_text())
SAVED = json.loads(cases.STATES.read_text())
with tarfile.open(cases.INGESTS) as _archive:
    _names = _archive.getnames()
FINISHED = [name.split("/")[1] for name in _names if name.endswith("/finished")]
UNFINISHED = [name.split("/")[1] for name in _names if name.endswith("/unfinished")]


def unpack_stores(folder):
    with tarfile.open(cases.STORES) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    return unpack_stores(tmp_path_factory.mktemp("released"))


def assert_is_as_pinned(store, pinned):
    """A later release may serve more fields and attrs than were stored."""
    found = cases.contents(store)
    assert found["names"] == pinned["names"]
    for episode, expected in zip(found["episodes"], pinned["episodes"], strict=True):
        for group, values in expected.items():
            assert {name: episode[group].get(name) for name in values} == values


@pytest.mark.parametrize("name", CONTENTS)
def test_a_store_reads_as_it_did(name, stores):
    epistore.verify(stores / name, decode=True)
    assert_is_as_pinned(epistore.open(stores / name), CONTENTS[name])


@pytest.mark.parametrize("name", ["recorded", "jpeg", "tasks", "upside_down"])
def test_the_pinned_frames_are_those_that_were_written(name, stores):
    store = epistore.open(stores / name)
    for number, length in enumerate(store.seq_lengths):
        frames = store.read(number)["frames/top"]
        np.testing.assert_allclose(frames.astype(int), cases.pictures(number, length), atol=7)


@pytest.mark.parametrize("name", ["edited", "merged"])
def test_a_store_can_be_repaired_compacted_and_cleaned(name, tmp_path):
    path = unpack_stores(tmp_path) / name
    (path / "zarr.json").write_bytes(b"")
    epistore.repair(path)
    epistore.compact(path)
    epistore.clean(path)
    assert_is_as_pinned(epistore.open(path), CONTENTS[name])


def test_lerobot_items_have_the_task_of_their_step(stores):
    trimmed = [t[cases.TRIMS.get(i, slice(None))] for i, t in enumerate(cases.TASK_INDICES)]
    for name, episodes in (("tasks", cases.TASK_INDICES), ("tasks_trimmed", trimmed)):
        dataset = epistore.lerobot_dataset(epistore.open(stores / name))
        expected = [cases.TASKS[index] for episode in episodes for index in episode]
        assert [dataset[i]["task"] for i in range(len(dataset))] == expected


@pytest.mark.parametrize("name", SAVED)
def test_a_saved_state_resumes_with_the_same_batches(name, stores):
    loader = cases.loader(*cases.loaders(stores)[name])
    loader.load_state_dict(SAVED[name]["state"])
    assert loader.state_dict().items() >= SAVED[name]["state"].items()
    assert list(islice(loader.forever(), 12)) == SAVED[name]["batches"]


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_saved_transform_gives_the_same_values(name, stores):
    with np.load(stores / "batch.npz") as batch, np.load(stores / f"{name}.npz") as expected:
        found = TRANSFORMS[name].load(stores / f"{name}.json")(dict(batch))
        assert found.keys() == set(expected)
        for key, values in expected.items():
            np.testing.assert_allclose(found[key], values, rtol=1e-5, atol=1e-6, err_msg=key)


def ingest(format, folder, name, **options):
    codec = CODECS.get(format, "auto")
    return epistore.ingest(folder / "source", folder / name, codec=codec, workers=1, **options)


@pytest.mark.parametrize("format", FINISHED)
def test_a_finished_ingest_is_recognised_and_can_be_appended_to(format, tmp_path, small_tasks):
    folder = unpacked(format, tmp_path, cases)
    before = files_of(folder / "finished")
    released = ingest(format, folder, "finished")
    ingest(format, folder, "finished", append=True)
    assert files_of(folder / "finished") == before
    assert_has_the_episodes(ingest(format, folder, "first_episode", append=True), released)


@pytest.mark.parametrize("format", UNFINISHED)
def test_an_unfinished_ingest_resumes(format, tmp_path, small_tasks):
    folder = unpacked(format, tmp_path, cases)
    done = len(epistore.open(folder / "unfinished", partial=True))
    store = ingest(format, folder, "unfinished")
    assert 0 < done < len(store)
    assert store.attrs(done - 1)["source"].startswith(cases.INGESTED_AT)  # it was not read again
    assert_has_the_episodes(store, epistore.open(folder / "finished"))


@pytest.mark.parametrize("format", FINISHED)
def test_a_released_store_still_equals_its_source(format, tmp_path):
    folder = unpacked(format, tmp_path, cases)
    epistore.verify(folder / "finished", (folder / "source").rename(folder / "moved"))
