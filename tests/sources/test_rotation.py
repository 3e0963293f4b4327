"""Rotation tags, held to the meaning of MP4's display matrix."""

import av
import numpy as np
import pytest
import zarr

import epistore
from tests.expected import assert_same
from tests.sources.videos import beside_a_table, decode_video, moving_frames, tag_rotation
from tests.stores import record_of

SIGNS = [(1, 1), (1, -1), (-1, 1), (-1, -1)]
MATRICES = [*((p, 0, 0, q) for p, q in SIGNS), *((0, p, q, 0) for p, q in SIGNS)]
CLOCKWISE = (0, 1, -1, 0)


def tagged_source(folder, matrix):
    """Returns the frames as they are shown, with each pixel moved as the matrix says."""
    coded = beside_a_table(folder, moving_frames(6, (64, 96)), g="3")
    tag_rotation(folder / "top.mp4", *matrix)
    (a, b, c, d), (y, x) = matrix, np.indices(coded.shape[1:3])
    columns, rows = (each - each.min() for each in (a * x + c * y, b * x + d * y))
    shown = np.empty((len(coded), rows.max() + 1, columns.max() + 1, 3), np.uint8)
    shown[:, rows, columns] = coded
    return shown


@pytest.mark.parametrize("codec", ["raw", "keep"])
@pytest.mark.parametrize("matrix", MATRICES)
def test_frames_are_stored_as_they_are_shown(tmp_path, path, matrix, codec):
    shown = tagged_source(tmp_path / "set", matrix)
    store = epistore.ingest(tmp_path / "set", path, codec=codec)
    assert_same(store.read(0)["frames/top"], shown)
    epistore.verify(path, tmp_path / "set")
    if codec == "keep":
        assert record_of(path)["format"] == 3
        part = record_of(path)["parts"][0]["path"]
        assert_same(zarr.open_array(path / part / "frames/top")[2:5], shown[2:5])


@pytest.mark.parametrize("fit", ["stretch", "pad", "crop"])
def test_kept_frames_are_resized_after_the_turn(tmp_path, fit):
    tagged_source(tmp_path / "set", CLOCKWISE)
    raw, kept = (
        epistore.ingest(tmp_path / "set", tmp_path / codec, codec=codec)
        .windows({"frames/top": 1}, resize=(48, 64), fit=fit)[2]["frames/top"]
        .astype(int)
        for codec in ("raw", "keep")
    )
    assert np.abs(raw - kept).mean() < 15  # a wrong turn gives over 30


@pytest.mark.parametrize("size", [(64, 64), (64, 63), (64, 62), (64, 32)])
@pytest.mark.parametrize("matrix", MATRICES)
def test_a_crop_of_kept_frames_takes_the_same_pixels_as_one_of_raw_frames(tmp_path, matrix, size):
    shown = tagged_source(tmp_path / "set", matrix)
    size = size if shown.shape[1] == 64 else size[::-1]  # so that nothing is scaled
    top, left = ((whole - part) // 2 for whole, part in zip(shown.shape[1:3], size, strict=True))
    store = epistore.ingest(tmp_path / "set", tmp_path / "kept", codec="keep", workers=0)
    found = store.windows({"frames/top": 6}, resize=size, fit="crop")[0]["frames/top"]
    assert_same(found, shown[:, top : top + size[0], left : left + size[1]])


def test_turned_video_stays_format_3_through_upkeep(tmp_path, path):
    shown = tagged_source(tmp_path / "set", CLOCKWISE)
    epistore.ingest(tmp_path / "set", path, codec="keep")
    (path / "zarr.json").unlink()
    (path / "backup/zarr.json").unlink(missing_ok=True)
    for change in (
        lambda: epistore.repair(path),
        lambda: epistore.edit(path, rename={"actions": "commands"}),
        lambda: epistore.edit(path, trim={0: slice(1, None)}),
    ):
        change()
        assert [part["format"] for part in record_of(path)["parts"]] == [3]
    assert_same(epistore.open(path).read(0)["frames/top"], shown[1:])


def test_an_export_is_upright_also_for_a_decoder_that_ignores_tags(tmp_path, path):
    shown = tagged_source(tmp_path / "set", CLOCKWISE)
    store = epistore.ingest(tmp_path / "set", path, codec="keep", fps=10)
    [file] = epistore.export(store, tmp_path / "out").rglob("*.mp4")
    assert np.abs(decode_video(file).astype(int) - shown).mean() < 20
    with av.open(str(file)) as container:
        assert next(container.decode(video=0)).rotation == 0
