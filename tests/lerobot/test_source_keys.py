import numpy as np
import pytest

import epistore
from tests.expected import Expected
from tests.lerobot.folders import Folder, assert_same_item
from tests.stores import episode, write


def test_unusual_keys_go_back_as_they_came(tmp_path):
    keys = {"frames/top": "observation.image", "observations": "state", "actions": "actions"}
    store = write(tmp_path / "a.zarr", [Expected(episode(0, 3), attrs={"lerobot_keys": keys})])
    source = epistore.export(store, tmp_path / "source", fps=10)
    again = epistore.ingest(source, tmp_path / "b.zarr", codec="keep")
    folder = Folder(epistore.export(again, tmp_path / "out"))
    assert set(keys.values()) < folder.info["features"].keys()
    assert_same_item(folder.item(1), Folder(source).item(1))
    assert_same_item(epistore.lerobot_dataset(again)[1], Folder(source).item(1))


@pytest.mark.parametrize("by", ["edit", "ingest"])
def test_keys_and_units_follow_their_fields_through_renaming(path, tmp_path, by):
    fields = {f"frames/{n}": np.full((2, 8, 8, 1), 3, np.uint16) for n in ("a", "b", "gone")}
    attrs = {"lerobot_keys": {"frames/a": "range", "frames/gone": "old"}, "fps": 10}
    attrs["depth_units"] = {"frames/a": "m", "frames/b": "mm", "frames/gone": "m"}
    store = write(path, [Expected(fields | {"actions": np.ones((2, 1))}, attrs=attrs)])
    rename = {"frames/a": "frames/b", "frames/b": "frames/gone"}
    if by == "edit":
        store = epistore.edit(store, rename=rename, drop_fields="frames/gone")
    else:
        store = epistore.ingest(store, tmp_path / "b.zarr", rename=rename, drop="frames/gone")
    item = epistore.lerobot_dataset(store)[0]
    assert (item["range"].max(), item["observation.images.gone"].max()) == (3000, 3)


def test_episodes_with_depth_in_two_units_are_not_served_as_one(path):
    fields = {"frames/depth": np.ones((2, 8, 8, 1), np.uint16), "actions": np.ones((2, 1))}
    attrs = [{"depth_units": {"frames/depth": unit}, "fps": 10} for unit in ("mm", "m")]
    store = write(path, [Expected(fields, attrs=each) for each in attrs])
    with pytest.raises(epistore.EpistoreError, match="one unit"):
        epistore.lerobot_dataset(store)
    assert epistore.lerobot_dataset(store.select([1]))[0]["observation.images.depth"].max() == 1000
