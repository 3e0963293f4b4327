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
