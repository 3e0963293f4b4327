import json
import tarfile
from itertools import islice

import numpy as np
import pytest

import epistore
from tests.expected import assert_same, contents, files_of
from tests.format.every_kind import FROZEN
from tests.released import cases
from tests.released.make import FORMATS

SAVED = json.loads(cases.STATES.read_text())
with tarfile.open(cases.INGESTS) as _archive:
    UNFINISHED = [n.split("/")[1] for n in _archive.getnames() if n.endswith("/unfinished")]


@pytest.mark.parametrize("name", SAVED)
def test_a_saved_state_resumes_with_the_same_batches(name):
    loader = cases.loader(cases.datasets()[name])
    loader.load_state_dict(SAVED[name]["state"])
    assert loader.state_dict().items() >= SAVED[name]["state"].items()
    assert list(islice(loader.forever(), 12)) == SAVED[name]["batches"]


def test_a_saved_normalizer_scales_as_its_file_says_and_is_still_what_fit_finds(tmp_path):
    store, saved = epistore.open(FROZEN), json.loads(cases.NORMALIZER.read_text())["fields"]
    episode = store.read(5)
    for normalize in (
        epistore.Normalizer.load(cases.NORMALIZER),
        epistore.Normalizer.fit(store, cases.METHODS),
    ):
        for name, entry in saved.items():
            expected = (episode[name].astype(float) - entry["center"]) / entry["scale"]
            np.testing.assert_allclose(normalize(episode)[name], expected, rtol=1e-5, atol=1e-6)


def unpacked(format, folder, release=cases):
    """The source and stores of a format, with the receipts pointing to the source's new place."""
    with tarfile.open(release.INGESTS) as archive:
        members = [member for member in archive if member.name.startswith(f"./{format}/")]
        archive.extractall(folder, members, filter="data")
    for receipt in folder.glob("*/*/ingests/*/zarr.json"):
        receipt.write_text(receipt.read_text().replace(release.INGESTED_AT, str(folder)))
    return folder / format


def assert_has_the_episodes(store, released):
    """A later release may add attrs, and has fields for the tasks that attrs used to list."""
    assert store.seq_lengths.tolist() == released.seq_lengths.tolist()
    for found, expected in zip(contents(store), contents(released), strict=True):
        for group, values in (("fields", found.fields), ("final", found.final)):
            assert values.keys() - {"task", "subtask"} == getattr(expected, group).keys()
            for name, value in getattr(expected, group).items():
                assert_same(values[name], value, name)
        for key in ("source", "task_indices", "subtask_indices", "subtask_timestamps"):
            expected.attrs.pop(key, None)
        assert {key: found.attrs[key] for key in expected.attrs} == expected.attrs


@pytest.mark.parametrize("format", FORMATS.split())
def test_a_finished_ingest_is_recognised_and_can_be_appended_to(format, tmp_path, small_tasks):
    folder = unpacked(format, tmp_path)
    before = files_of(folder / "finished")
    released = epistore.ingest(folder / "source", folder / "finished")
    epistore.ingest(folder / "source", folder / "finished", append=True)
    epistore.verify(folder / "finished")
    assert files_of(folder / "finished") == before
    appended = epistore.ingest(folder / "source", folder / "first_episode", append=True, workers=1)
    assert_has_the_episodes(appended, released)


@pytest.mark.parametrize("format", UNFINISHED)
def test_an_unfinished_ingest_resumes(format, tmp_path, small_tasks):
    folder = unpacked(format, tmp_path)
    done = len(epistore.open(folder / "unfinished", partial=True))
    store = epistore.ingest(folder / "source", folder / "unfinished", workers=1)
    assert 0 < done < len(store)
    assert store.attrs(done - 1)["source"].startswith(cases.INGESTED_AT)  # it was not read again
    assert_has_the_episodes(store, epistore.open(folder / "finished"))


@pytest.mark.parametrize("format", FORMATS.split())
def test_a_released_store_still_equals_its_source(format, tmp_path):
    folder = unpacked(format, tmp_path)
    source = (folder / "source").rename(folder / "moved")  # so episodes are paired in order
    epistore.verify(folder / "finished", source)
    assert_has_the_episodes(
        epistore.ingest(source, folder / "again"), epistore.open(folder / "finished")
    )
