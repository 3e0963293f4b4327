"""`lerobot_dataset` and the trainer's plug-in, against the source folder. They need no LeRobot."""

import json
import pickle
import sys
from types import ModuleType, SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import DataLoader, default_collate
from typer.testing import CliRunner

import epistore
from epistore.cli.app import app
from epistore.integrations.lerobot import plugin
from tests.expected import Expected
from tests.lerobot.folders import V2, V3, Folder, assert_same_item
from tests.stores import episode, python, write

CAMERA = "observation.images.cam"
DELTAS = {"action": [0, 1 / 30, 0.3], CAMERA: [-0.1, 0], "pose": [0.1], "index": [-1, 1]}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return epistore.ingest(V3, tmp_path_factory.mktemp("lerobot") / "store.zarr", codec="keep")


@pytest.fixture(scope="module")
def source():
    return Folder(V3)


@pytest.mark.parametrize("deltas", [None, DELTAS, {CAMERA: [0.1]}])
@pytest.mark.parametrize(("root", "codec"), [(V3, "keep"), (V3, "raw"), (V2, "auto")])
def test_items_are_those_of_the_source(root, codec, deltas, path):
    store, source = epistore.ingest(root, path, codec=codec), Folder(root)
    dataset = epistore.lerobot_dataset(store, delta_timestamps=deltas)
    assert len(dataset) == 30
    for index, item in enumerate(dataset[:]):
        assert_same_item(item, source.item(index, deltas))
    assert_same_item(dataset[-1], source.item(29, deltas))
    assert all(isinstance(v, torch.Tensor) for key, v in dataset[0].items() if key != "task")


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("return_uint8", [False, True])
def test_a_dataloader_gives_what_single_items_collate_to(store, workers, return_uint8):
    dataset = epistore.lerobot_dataset(store, delta_timestamps=DELTAS, return_uint8=return_uint8)
    batches = list(DataLoader(pickle.loads(pickle.dumps(dataset)), 4, num_workers=workers))
    assert batches[0][CAMERA].dtype == (torch.uint8 if return_uint8 else torch.float32)
    for batch in batches:
        indices = batch["frame_index"] + torch.tensor([0, 7, 20])[batch["episode_index"]]
        assert_same_item(batch, default_collate([dataset[index] for index in indices.tolist()]))
    assert sum(len(batch["task"]) for batch in batches) == 30


def test_a_batch_is_collated_without_a_copy(store):
    items = epistore.lerobot_dataset(store).__getitems__([3, 9])
    assert default_collate(items)[CAMERA].data_ptr() == items[0][CAMERA].data_ptr()


def test_chosen_episodes_keep_their_numbers(store, source):
    dataset = epistore.lerobot_dataset(store, episodes=[2, 0], delta_timestamps=DELTAS)
    indices = [*range(7), *range(20, 30)]
    for item, index in zip(dataset, indices, strict=True):
        assert_same_item(item, source.item(index, DELTAS))
    assert dataset.absolute_to_relative_idx == {index: at for at, index in enumerate(indices)}
    assert (dataset.num_episodes, dataset.num_frames, dataset.meta.total_frames) == (2, 17, 30)


def test_a_view_is_a_dataset_of_its_own(store):
    dataset = epistore.lerobot_dataset(store.select([1]))
    item = dataset[2]
    assert (item["episode_index"], item["index"], item["task"]) == (0, 2, "t1")
    assert dataset.meta.tasks == {1: "t1"}


def test_image_transforms_see_each_window_once(store, source):
    shapes = []

    def flip(frames):
        shapes.append(frames.shape)
        return frames.flip(-1)

    dataset = epistore.lerobot_dataset(store, image_transforms=flip, delta_timestamps=DELTAS)
    batch = next(iter(DataLoader(dataset, 2)))
    assert shapes == [(2, 3, 96, 96)] * 2
    np.testing.assert_array_equal(batch[CAMERA][1], source.item(1, DELTAS)[CAMERA][..., ::-1])


def test_meta_is_that_of_the_source(store, source):
    meta = epistore.lerobot_dataset(store).meta
    assert (meta.fps, meta.tasks, meta.camera_keys) == (30, {0: "t0", 1: "t1"}, [CAMERA])
    assert list(meta.features) == list(source.info["features"])
    for key, feature in source.info["features"].items():
        expected = {name: feature[name] for name in ("dtype", "shape", "names")}
        assert json.loads(json.dumps(meta.features[key])) == expected
    for row, theirs in zip(meta.episodes, source.episodes, strict=True):
        assert row == {key: theirs[key] for key in row}
    assert meta.episodes["dataset_from_index"] == [0, 7, 20]
    for key in meta.features:
        values = source.column(key).astype(float).reshape(-1, meta.shapes[key][-1])
        values = values[..., None, None] / 255 if key == CAMERA else values
        expected = {"mean": values.mean(0), "std": values.std(0), "max": values.max(0)}
        for name, wanted in (expected | {"q10": np.quantile(values, 0.1, 0)}).items():
            assert np.shape(meta.stats[key][name]) == np.shape(wanted)
            np.testing.assert_allclose(meta.stats[key][name], wanted, atol=1e-9)
        assert meta.stats[key]["count"].tolist() == [30]


def test_any_store_gets_lerobots_names_and_types(path, caplog):
    fields = episode(0, 3) | {
        "frames/depth": np.full((3, 8, 8, 1), 900, np.uint16),
        "index": np.array([5, 5, 5], np.uint8),
        "said": ["a", "b", "c"],
        "blob": [b"x", b"y", b"z"],
        "masks": np.array([True, True, False]),
    }
    store = write(path, [Expected(fields, attrs={"task": "push"})])
    dataset = epistore.lerobot_dataset(store, fps=10, delta_timestamps={"action": [0, 0.1, 0.2]})
    assert "blob is left out" in caplog.text
    expected = {
        "observation.images.top": fields["frames/top"][1].transpose(2, 0, 1) / np.float32(255),
        "observation.images.depth": np.full((1, 8, 8), 900, np.float32),
        "observation.state": np.float32([1, -1, 0.5]),
        "action": fields["actions"][[1, 2, 2]],
        "action_is_pad": [False, True, True],
        "next.reward": np.float32(2),
        "timestamp": np.float32(0.1),
    }
    expected |= {"extra.index": 5, "said": "b", "masks": True, "task": "push"}
    expected |= {"frame_index": 1, "episode_index": 0, "index": 1, "task_index": 0}
    assert_same_item(dataset[1], expected)
    assert dataset.meta.stats["next.reward"]["max"].tolist() == [2]
    assert dataset.meta.depth_keys == ["observation.images.depth"]


def test_tasks_may_change_midway_and_clash_between_merged_sources(path):
    def recorded(numbers, **attrs):
        fields = {"actions": np.zeros((len(numbers), 2)), "task_index": np.array(numbers)}
        return Expected(fields, attrs={"episode_index": 0, "fps": 5, **attrs})

    changing = recorded([4, 4, 0], task="reach", tasks=["reach", "lift"], task_indices=[4, 0])
    store = write(path, [changing, recorded([0, 0], task="pour")])
    for view, numbers in [(store.select([0]), [4, 4, 0]), (store, [0, 0, 1, 2, 2])]:
        dataset = epistore.lerobot_dataset(view)
        assert [int(item["task_index"]) for item in dataset] == numbers
        texts = ["reach", "reach", "lift", "pour", "pour"][: len(numbers)]
        assert [item["task"] for item in dataset] == texts
        assert [dataset.meta.tasks[number] for number in numbers] == texts


def test_keys_that_the_source_had_are_used(path):
    attrs = {"fps": 5, "lerobot_keys": {"frames/top": "image", "actions": "actions"}}
    item = epistore.lerobot_dataset(write(path, [Expected(episode(0, 2), attrs=attrs)]))[0]
    assert {"image", "actions", "observation.state"} < item.keys()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"delta_timestamps": {"actions": [0]}}, "no feature 'actions'. Did you mean 'action'"),
        ({"delta_timestamps": {"action": [0.05]}}, "multiples of 1/30 s"),
        ({"delta_timestamps": {"action": []}}, "takes a list"),
        ({"episodes": [3]}, "there is no episode 3"),
        ({"fps": 0}, "a number above 0"),
    ],
)
def test_wrong_arguments_are_refused(store, arguments, message):
    with pytest.raises(epistore.EpistoreError, match=message):
        epistore.lerobot_dataset(store, **arguments)


def test_the_fps_is_never_guessed(tmp_path):
    with pytest.raises(epistore.EpistoreError, match="fps=N or --fps N"):
        epistore.lerobot_dataset(write(tmp_path / "none.zarr", [episode(0, 2)]))
    mixed = write(
        tmp_path / "two.zarr", [Expected(episode(n, 2), attrs={"fps": n}) for n in (5, 9)]
    )
    with pytest.raises(epistore.EpistoreError, match="has one fps"):
        epistore.lerobot_dataset(mixed)
    assert epistore.lerobot_dataset(mixed.select(fps=9)).fps == 9


def test_importing_epistore_imports_neither_torch_nor_lerobot():
    script = "import sys, epistore.cli.app; print({'torch', 'lerobot', 'av'} & set(sys.modules))"
    assert python(script) == "set()\n"


def reader_of(root):
    arguments = {"episodes": None, "image_transforms": None, "tolerance_s": 1e-4, "token": None}
    meta = SimpleNamespace(root=root)
    return plugin.DATASET_READER(
        meta=meta, delta_timestamps=DELTAS, return_uint8=False, **arguments
    )


@pytest.mark.parametrize(
    ("given", "added"),
    [
        ("--trackio.project=mine", "--dataset.episodes=[0, 2]"),
        ("--dataset.episodes=[1]", "--trackio.enable=false"),
    ],
)
def test_the_trainer_reports_nowhere_and_skips_the_rejected_unless_told(
    path, monkeypatch, given, added
):
    write(path, [Expected(episode(n, 2), attrs={"fps": 10, "rejected": n == 1}) for n in range(3)])
    monkeypatch.setattr("epistore.cli.lerobot.require", Mock())
    monkeypatch.setattr(sys, "argv", [])
    CliRunner().invoke(app, ["lerobot-train", str(path), given])
    assert sys.argv[3:] == [added, given]


def test_the_command_hands_the_trainer_a_folder_that_the_plugin_reads(store, source, monkeypatch):
    calls = []
    storage, trainer = ModuleType("storage"), ModuleType("trainer")
    storage.register_dataset_reader = lambda *names: calls.append(names)
    trainer.main = lambda: calls.append(sys.argv)
    monkeypatch.setitem(sys.modules, "lerobot.datasets.storage", storage)
    monkeypatch.setitem(sys.modules, "lerobot.scripts.lerobot_train", trainer)
    monkeypatch.setattr(sys, "argv", [])
    theirs = ["--policy.type=act", "--steps", "6", "--dataset.episodes=[0, 1]"]
    result = CliRunner().invoke(app, ["lerobot-train", str(store.path), *theirs])
    assert result.exit_code == 0, result.exception
    registered, (_, root, name, quiet, *rest) = calls
    assert registered == ("epistore", plugin.__name__)
    assert (name, rest) == ("--dataset.repo_id=local/store", theirs)
    assert quiet == "--trackio.enable=false"
    root = root.removeprefix("--dataset.root=")
    assert pq.read_table(f"{root}/meta/episodes")["dataset_to_index"].to_pylist() == [7, 20, 30]
    reader = pickle.loads(pickle.dumps(reader_of(root)))
    assert_same_item(reader.get_items([4, 8])[1], source.item(8, DELTAS))


def test_the_plugin_serves_a_url_and_refuses_what_is_no_store(
    store, source, web, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    root = plugin.localize_root("any/name", web.upload(store.path), None, token=None)
    assert json.loads((root / "meta/info.json").read_text())["storage_format"] == "epistore"
    assert_same_item(reader_of(root).get_item(8), source.item(8, DELTAS))
    with pytest.raises(FileNotFoundError):
        plugin.localize_root("any/name", V3.as_uri())
    with pytest.raises(epistore.EpistoreError, match="holds no data"):
        reader_of(tmp_path)
