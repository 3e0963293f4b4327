import json
import shutil

import gymnasium
import h5py
import minari
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces

import epistore
from epistore.core.errors import SourceError
from tests.expected import Expected, assert_holds, assert_same
from tests.sources.builders.minari import as_minari_reads, record
from tests.sources.hdf5_files import flags, noise, write

every_storage = pytest.mark.parametrize("storage", ["hdf5", "arrow", "parquet"])
VECTOR = spaces.Box(-1, 1, (2, 3))
IMAGE = spaces.Box(0, 255, (32, 32, 3), np.uint8)


def without_keys(data, *keys):
    metadata = json.loads((data / "metadata.json").read_text())
    rest = {key: value for key, value in metadata.items() if key not in keys}
    (data / "metadata.json").write_text(json.dumps(rest, indent=1), "utf-8-sig", newline="\r\n")


@every_storage
@pytest.mark.parametrize("jpeg", [True, False])
def test_images_are_told_from_how_they_are_stored_not_from_the_flag(tmp_path, path, storage, jpeg):
    data = record(tmp_path / "set-v0", storage, jpeg_encoding=jpeg)
    episodes = as_minari_reads(data)
    without_keys(data, "jpeg_encoding")
    assert_holds(epistore.ingest(data, path), episodes)


@every_storage
@pytest.mark.parametrize(
    ("observations", "actions"),
    [
        (IMAGE, spaces.Discrete(3)),
        (spaces.Text(4), spaces.Tuple([spaces.Discrete(2), VECTOR])),
        (spaces.Discrete(9), spaces.Box(-1, 1, ())),
        (spaces.Tuple([spaces.Dict({"a": VECTOR}), IMAGE]), spaces.MultiBinary(3)),
    ],
)
def test_spaces_agree_with_minari(tmp_path, path, storage, observations, actions):
    data = record(tmp_path / "set-v0", storage, observations, actions)
    assert_holds(epistore.ingest(data, path), as_minari_reads(data))


def test_an_action_that_minari_takes_for_an_image(tmp_path, path):
    data = record(tmp_path / "set-v0", "hdf5", VECTOR, spaces.Box(0, 255, (32, 32), np.uint8))
    assert_holds(epistore.ingest(data, path), as_minari_reads(data))


@every_storage
def test_episodes_and_fields_keep_their_order(tmp_path, path, storage):
    observations = spaces.Dict([("z", VECTOR), ("a", spaces.Tuple([spaces.Discrete(2)] * 11))])
    data = record(tmp_path / "set-v0", storage, observations, VECTOR, range(1, 13))
    store = epistore.ingest(data, path, keep="observations")
    assert list(store.seq_lengths) == list(range(1, 13))
    assert list(store.fields) == ["observations/z", *(f"observations/a/{i}" for i in range(11))]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_collected_dataset(tmp_path, path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    collector = minari.DataCollector(gymnasium.make("CartPole-v1", max_episode_steps=9))
    for seed in range(3):
        collector.reset(seed=seed)
        while not any(collector.step(np.int64(seed % 2))[2:4]):
            pass
    dataset = collector.create_dataset("lab/cartpole-v0")
    collector.close()
    store = epistore.ingest(tmp_path / "datasets", path)
    assert_holds(store, as_minari_reads(dataset.storage.data_path))
    assert (store.attrs(0)["dataset_id"], store.attrs(0)["env_id"]) == (
        "lab/cartpole-v0",
        "CartPole-v1",
    )


def test_the_old_layout_with_infos_of_any_length(tmp_path, path, caplog):
    seen = noise(4, 2)
    members = {
        "observations": seen,
        "actions": noise(3, 1),
        "rewards": noise(3, 1, dtype="float64"),
        "terminations": flags(3, 2)[:, None],
        "truncations": flags(3)[:, None],
        "infos/each": np.arange(3),
        "infos/odd": np.arange(2),
        "state/qpos": seen * 2,
    }
    space = '{"type": "Box", "dtype": "float32", "shape": [2], "low": [-Infinity, -Infinity]}'
    attrs = {"/": {"total_episodes": 1, "dataset_id": "old-v0", "observation_space": space}}
    write(tmp_path / "main_data.hdf5", {f"episode_0/{k}": v for k, v in members.items()}, attrs)
    fields = {
        "observations": seen[:3],
        "actions": members["actions"],
        "rewards": members["rewards"][:, 0],
        "terminated": flags(3, 2),
        "truncated": flags(3),
        "infos/each": np.arange(3),
        "state/qpos": seen[:3] * 2,
    }
    final = {"observations": seen[3], "state/qpos": seen[3] * 2}
    expected = Expected(fields, final, {"dataset_id": "old-v0", "infos/odd": [0, 1]})
    assert_holds(epistore.ingest(tmp_path, path), [expected])
    assert "infos/odd" in caplog.text


@every_storage
def test_without_spaces_no_environment_is_built(tmp_path, path, storage, caplog):
    data = record(tmp_path / "set-v0", storage, IMAGE, VECTOR)
    episodes = as_minari_reads(data)
    without_keys(data, "observation_space", "action_space")
    if storage != "hdf5":
        for episode in episodes:
            episode.fields["actions"] = episode.fields["actions"].reshape(-1, 6)
    assert_holds(epistore.ingest(data, path), episodes)
    assert ("stays flat" in caplog.text) == (storage != "hdf5")


def test_every_record_batch_is_read_and_null_infos_can_be_dropped(tmp_path, path):
    data = record(tmp_path / "set-v0", "arrow", lengths=[6])
    [episode] = as_minari_reads(data)
    part = data / "0" / "part-0.arrow"
    table = pa.ipc.open_file(part.read_bytes()).read_all()
    table = table.drop_columns("infos").append_column(
        "infos", pa.array([{"x": None}] + [{"x": 1}] * 6)
    )
    with pa.ipc.new_file(part, table.schema) as writer:
        writer.write_table(table, max_chunksize=2)
    with pytest.raises(SourceError, match="infos/x: some values are null"):
        epistore.ingest(data, path)
    found = epistore.ingest(data, path, drop="infos").read(0)
    for name in found.keys() - {"masks"}:
        assert_same(found[name], episode.fields[name], name)


@pytest.mark.parametrize(
    ("storage", "name", "chosen"),
    [
        ("hdf5", "main_data.hdf5", slice(None)),
        ("hdf5", "metadata.json", slice(None)),
        ("arrow", "metadata.json", slice(None)),
        ("parquet", "1/part-0.parquet", slice(1, 2)),
    ],
)
def test_one_file_can_be_named(tmp_path, path, storage, name, chosen):
    data = record(tmp_path / "set-v0", storage, VECTOR, VECTOR)
    assert_holds(epistore.ingest(data / name, path), as_minari_reads(data)[chosen])


@every_storage
def test_a_missing_episode_is_an_error_unless_skipped(tmp_path, path, storage):
    data = record(tmp_path / "set-v0", storage, VECTOR, VECTOR)
    episodes = as_minari_reads(data)
    if storage == "hdf5":
        with h5py.File(data / "main_data.hdf5", "a") as file:
            del file["episode_1"]
    else:
        shutil.rmtree(data / "1")
    with pytest.raises(SourceError, match="counts 3 episodes, and 2 are there"):
        epistore.ingest(data, path)
    assert_holds(epistore.ingest(data, path, skip_bad=True), episodes[::2])


@pytest.mark.parametrize(
    ("storage", "name"),
    [("hdf5", "main_data.hdf5"), ("arrow", "metadata.json"), ("parquet", "1/part-0.parquet")],
)
@pytest.mark.parametrize("damage", ["cut", "missing"])
def test_a_damaged_or_missing_file_is_named(tmp_path, path, storage, name, damage):
    victim = record(tmp_path / "set-v0", storage, VECTOR, VECTOR) / name
    victim.write_bytes(victim.read_bytes()[:30])
    if damage == "missing":
        victim.unlink()
    message = "2 are there" if (storage, damage) == ("parquet", "missing") else f"{name}: "
    with pytest.raises(SourceError, match=message):
        epistore.ingest(tmp_path / "set-v0", path)


def test_observations_without_the_final_one_are_an_error(tmp_path, path):
    data = record(tmp_path / "set-v0", "hdf5", VECTOR, VECTOR)
    with h5py.File(data / "main_data.hdf5", "a") as file:
        file["episode_2/observations"].resize(6, axis=0)
    with pytest.raises(SourceError, match="episode_2: observations .* does not fit 6 rewards"):
        epistore.ingest(data, path)


def test_jpeg_frames_of_equal_size_in_a_plain_array(tmp_path, path):
    black = spaces.Box(0, 255, (32, 32), np.uint8)
    black.sample = lambda: np.zeros(black.shape, np.uint8)
    data = record(tmp_path / "set-v0", "hdf5", black, VECTOR)
    with h5py.File(data / "main_data.hdf5") as file:
        assert file["episode_0/observations"].ndim == 2
    assert_holds(epistore.ingest(data, path), as_minari_reads(data))


@every_storage
def test_the_made_samples_frame_for_frame(samples, path, storage):
    data = samples / "made" / "minari" / f"{storage}-v0" / "data"
    assert_holds(epistore.ingest(data, path), as_minari_reads(data))


@pytest.mark.parametrize("storage", ["hdf5", "parquet"])
@pytest.mark.parametrize("damage", ["missing", "misshapen"])
def test_dropped_arrays_may_be_in_any_state(tmp_path, path, storage, damage):
    data = record(tmp_path / "set", storage)
    expected = as_minari_reads(data)[1].fields
    names = ["rewards", "actions", "truncations"]
    if storage == "hdf5":
        with h5py.File(data / "main_data.hdf5", "r+") as file:
            for name in ["rewards", "actions/move", "truncations", "observations/front"]:
                del file["episode_1"][name]
                if damage == "misshapen":
                    file["episode_1"][name] = np.zeros((9, 2))
    else:
        part = next((data / "1").glob("*.parquet"))
        table = pq.read_table(part).drop_columns(names)
        for name in names if damage == "misshapen" else []:
            table = table.append_column(name, pa.array([[None, 1.0]] * len(table)))
        pq.write_table(table, part)
    store = epistore.ingest(data, path, drop=["rewards", "actions", "truncated", "frames/front"])
    for name in ("terminated", "observations/dials", "frames/grey"):
        assert_same(store.read(1)[name], expected[name])


def test_the_pages_of_a_dropped_column_are_not_read(tmp_path, path):
    data = record(tmp_path / "set", "parquet")
    expected = as_minari_reads(data)[1].fields
    part = next((data / "1").glob("*.parquet"))
    content = bytearray(part.read_bytes())
    for chunk in pq.read_metadata(part).row_group(0).to_dict()["columns"]:
        if chunk["path_in_schema"].startswith(("observations.front", "rewards")):
            content[chunk["data_page_offset"] : chunk["data_page_offset"] + 8] = b"\xff" * 8
    part.write_bytes(content)
    with pytest.raises(SourceError, match="corrupt"):
        epistore.ingest(data, path)
    store = epistore.ingest(data, path, drop=["rewards", "frames/front"])
    assert_same(store.read(1)["frames/grey"], expected["frames/grey"])
