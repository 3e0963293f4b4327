"""What every format must do. A format without a module in `builders` fails here."""

import importlib
import shutil

import numpy as np
import pytest

import epistore
from epistore.sources.registry import formats
from tests.expected import Expected, assert_holds, files_of


@pytest.fixture(scope="module", params=list(formats()))
def sample(request, tmp_path_factory):
    """The format's name, a folder with a dataset of at least 3 episodes, and those episodes."""
    builder = importlib.import_module(f"tests.sources.builders.{request.param}")
    folder = tmp_path_factory.mktemp("sample") / "mes données" / "data set"
    folder.mkdir(parents=True)
    episodes = builder.build(folder)
    assert len(episodes) >= 3
    return request.param, folder, episodes


def test_is_detected_and_read_without_touching_the_source(sample, path):
    _, folder, episodes = sample
    before = files_of(folder.parent)
    store = epistore.ingest(folder, path)
    assert_holds(store, episodes)
    assert all(store.attrs(i)["source"].startswith(str(folder)) for i in range(len(store)))
    assert len({store.attrs(i)["source"] for i in range(len(store))}) == len(store)
    assert files_of(folder.parent) == before


def test_can_be_named_and_found_two_folders_down(sample, path):
    name, folder, episodes = sample
    assert_holds(epistore.ingest(folder.parent.parent, path, format=name), episodes)


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_reads_from_an_archive(sample, path, tmp_path, kind):
    _, folder, episodes = sample
    archive = shutil.make_archive(tmp_path / "packed", kind, folder.parent)
    assert_holds(epistore.ingest(archive, path), episodes)


def test_clutter_changes_nothing(sample, path, tmp_path):
    _, folder, episodes = sample
    copy = shutil.copytree(folder, tmp_path / "copy")
    shutil.copytree(folder, copy / "__MACOSX")
    for file in [file for file in copy.rglob("*") if file.is_file()]:
        file.with_name(f"._{file.name}").write_bytes(b"\0\5\26\7")
    for subfolder in [copy, *(each for each in copy.rglob("*") if each.is_dir())]:
        (subfolder / "README.md").write_text("# About")
        (subfolder / ".DS_Store").write_bytes(b"\0\0\0\1Bud1")
        (subfolder / "config.json").write_text('{"seed": 1}\n')
    assert_holds(epistore.ingest(copy, path), episodes)


def test_workers_do_not_change_the_result(sample, path, small_tasks):
    _, folder, episodes = sample
    assert_holds(epistore.ingest(folder, path, workers=2), episodes)


def test_limit_takes_the_first_and_append_the_rest(sample, path):
    _, folder, episodes = sample
    assert_holds(epistore.ingest(folder, path, limit=2), episodes[:2])
    assert_holds(epistore.ingest(folder, path, append=True), episodes)
    assert_holds(epistore.ingest(folder, path, append=True), episodes)
    half = epistore.ingest(folder, path, limit="50%", overwrite=True)
    assert_holds(half, episodes[: len(episodes) // 2])


def test_any_one_field_can_be_kept_and_renamed(sample, tmp_path):
    _, folder, episodes = sample
    for number, name in enumerate(sorted(episodes[0].fields.keys() - {"masks"})):
        store = epistore.ingest(folder, tmp_path / str(number), keep=name, rename={name: "x"})
        expected = [
            Expected(
                {"x": e.fields[name]} | {k: v for k, v in e.fields.items() if k == "masks"},
                {"x": e.final[name]} if name in e.final else {},
            )
            for e in episodes
        ]
        assert_holds(store, expected)


def test_resize_reaches_every_frame(sample, path):
    _, folder, episodes = sample
    store = epistore.ingest(folder, path, resize="5x7")
    for name, values in episodes[0].fields.items():
        shape = np.shape(values[0])
        expected = (5, 7, shape[2]) if name.startswith("frames/") else shape
        assert np.shape(store.read(0)[name][0]) == expected


def test_a_split_can_be_chosen(sample, path):
    _, folder, episodes = sample
    split = episodes[-1].attrs.get("splits", ["none such"])[0]
    chosen = [episode for episode in episodes if split in episode.attrs.get("splits", [])]
    if chosen:
        assert_holds(epistore.ingest(folder, path, split=split), chosen)
    else:
        with pytest.raises(epistore.EpistoreError, match="no split 'none such'"):
            epistore.ingest(folder, path, split=split)


@pytest.mark.parametrize("damage", ["cut", "pointer"])
def test_damage_to_the_largest_file_is_named(sample, path, tmp_path, damage):
    _, folder, _ = sample
    copy = shutil.copytree(folder, tmp_path / "copy")
    victim = max((f for f in copy.rglob("*") if f.is_file()), key=lambda f: f.stat().st_size)
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
    victim.write_bytes(pointer if damage == "pointer" else victim.read_bytes()[:-40])
    with pytest.raises(epistore.EpistoreError) as caught:
        epistore.ingest(copy, path)
    assert victim.name in str(caught.value)
    assert damage == "cut" or "LFS" in str(caught.value)
    assert not path.exists()
