"""Finding RLDS shards, and what their records mean. Encodings are in test_rlds_values.py."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import epistore
from epistore.core.errors import SourceError, UsageError
from epistore.io.file import File
from epistore.sources.containers.tfrecord import read_records
from tests.expected import assert_holds, assert_same
from tests.sources.builders import rlds
from tests.sources.builders.rlds import tfds_features, write_dataset, write_records


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("language_table")
    return folder / "0.1.0", rlds.build(folder)


@pytest.fixture
def folder(built, tmp_path):
    """Language Table: train shards of 3 and 1 episodes, and a val shard of 1."""
    return shutil.copytree(built[0], tmp_path / "data")


@pytest.fixture
def expected(built):
    return built[1]


def shards(folder):
    return sorted(folder.glob("*.tfrecord*"))


def ingest_steps(tmp_path, steps, **others):
    """One episode of two steps, with a schema made from its values."""

    def feature(value, per_step):
        if isinstance(value, dict):
            return {key: feature(child, per_step) for key, child in value.items()}
        value = np.asarray(value)
        dtype = np.str_ if value.dtype.kind in "US" else value.dtype
        return tfds_features().Tensor(shape=value.shape[per_step:], dtype=dtype)

    steps = {"is_first": [True, False], **steps}
    f = tfds_features()
    features = f.FeaturesDict({"steps": f.Dataset(feature(steps, 1)), **feature(others, 0)})
    write_dataset(tmp_path / "one", features, {"train": [[{"steps": steps, **others}]]})
    return epistore.ingest(tmp_path / "one", tmp_path / "one.zarr")


def test_tensorflow_is_not_imported(folder, path):
    script = (
        "import sys, epistore; epistore.ingest(*sys.argv[1:]); "
        "assert not {'tensorflow', 'torch'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script, folder, path], check=True)


def test_jpeg_files_are_stored_untouched(folder, path):
    epistore.ingest(folder, path)
    stored = b"".join(f.read_bytes() for f in path.rglob("*") if f.is_file())
    episode, _ = rlds.language_table_episode(0, 4)
    assert all(file in stored for file in episode["steps"]["observation"]["rgb"])


@pytest.mark.parametrize("name", ["features.json", "dataset_info.json"])
def test_a_json_file_stands_for_its_dataset(folder, path, expected, name):
    assert_holds(epistore.ingest(folder / name, path), expected)


def test_a_shard_that_is_named_is_taken_alone(folder, path, expected, caplog):
    assert_holds(epistore.ingest(shards(folder)[1], path), expected[3:4])
    assert "split 'train': 1 of its 2 shards" in caplog.text
    assert "split 'val': 0 of its 1 shards" in caplog.text


def test_shards_takes_the_first_of_each_split(folder, path, expected):
    store = epistore.ingest(folder, path, options={"shards": "1"})
    assert_holds(store, expected[:3] + expected[4:])
    assert_holds(epistore.ingest(folder, path, options={"shards": 9}, overwrite=True), expected)
    with pytest.raises(UsageError, match="shards cannot be 0"):
        epistore.ingest(folder, path, options={"shards": 0}, overwrite=True)


def test_a_partial_download_is_completed_by_append(folder, path, expected):
    late = shards(folder)[1]
    unfinished = late.rename(f"{late}_.gstmp")
    assert_holds(epistore.ingest(folder, path), expected[:3] + expected[4:])
    unfinished.rename(late)
    assert_holds(epistore.ingest(folder, path, append=True), [expected[i] for i in (0, 1, 2, 4, 3)])


@pytest.mark.parametrize(
    "name",
    ["language_table-train.tfrecord-00005", "language_table_sim-train.tfrecord-00000-of-01024"],
)
def test_a_bare_shard_is_read_by_inference(folder, path, tmp_path, expected, caplog, name):
    assert_holds(
        epistore.ingest(shutil.copy(shards(folder)[0], tmp_path / name), path), expected[:3]
    )
    assert "cannot be inferred, so these are flat float32 or int64: steps/action" in caplog.text


def test_any_name_will_do_once_the_format_is_named(folder, path, tmp_path):
    shard = shutil.copy(shards(folder)[0], tmp_path / "part0")
    store = epistore.ingest(shard, path, format="rlds")
    assert len(store) == 3
    assert "splits" not in store.attrs(0)


@pytest.mark.parametrize(
    "template",
    [
        "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_INDEX}",
        "{SPLIT}/data.{FILEFORMAT}-{SHARD_X_OF_Y}",
        "{SPLIT}_{SHARD_INDEX}_{NUM_SHARDS}.bin",
    ],
)
def test_path_templates_are_followed(tmp_path, path, template):
    episode, expected = rlds.language_table_episode(0, 2)
    expected.attrs["splits"] = ["seen-test"]
    splits = {"seen-test": [[episode], [], [episode]]}
    write_dataset(tmp_path / "data", rlds.language_table_features(), splits, template)
    assert_holds(epistore.ingest(tmp_path / "data", path), [expected] * 2)


@pytest.mark.parametrize(("compression", "suffix"), [("GZIP", ".gz"), ("GZIP", ""), ("ZLIB", "")])
def test_compressed_shards_are_read(folder, path, expected, compression, suffix):
    import tensorflow as tf

    for shard in shards(folder):
        payloads = list(tf.data.TFRecordDataset(str(shard)).as_numpy_iterator())
        shard.unlink()
        write_records(shard.with_name(shard.name + suffix), payloads, compression)
    assert_holds(epistore.ingest(folder, path), expected)


def test_case_and_byte_order_marks_change_nothing(folder, path, expected):
    for file in folder.glob("*.json"):
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    for file in list(folder.iterdir()):
        file.rename(file.with_name(file.name.replace("tfrec", "TFREC").replace("json", "JSON")))
    write_records(folder / "events.out.tfevents.1.host", [b"a TensorBoard log"])
    assert_holds(epistore.ingest(folder, path), expected)


def test_a_large_shard_is_read_in_pieces(folder, path, expected, monkeypatch, small_tasks):
    monkeypatch.setattr("epistore.sources.formats.rlds.format._PIECE_BYTES", 3000)
    assert_holds(epistore.ingest(folder, path, limit=2, workers=1), expected[:2])
    assert_holds(epistore.ingest(folder, path, append=True, workers=1), expected)


@pytest.mark.parametrize("container", ["riegeli", "array_record", "parquet"])
@pytest.mark.parametrize("has_info", [True, False])
def test_other_containers_are_refused_by_name(folder, path, container, has_info):
    for shard in shards(folder):
        shard.rename(shard.with_name(shard.name.replace("tfrecord", container)))
    info = folder / "dataset_info.json"
    info.write_text(info.read_text().replace("tfrecord", container))
    if not has_info:
        info.unlink()
    with pytest.raises(SourceError, match=f"file format is {container}"):
        epistore.ingest(folder, path)


def test_a_dataset_without_shards_is_refused(folder, path):
    for shard in shards(folder):
        shard.unlink()
    with pytest.raises(SourceError, match="no TFRecord shards"):
        epistore.ingest(folder, path)


@pytest.mark.parametrize("has_features", [True, False])
def test_records_that_are_not_episodes_are_refused(tmp_path, path, has_features):
    features = tfds_features().FeaturesDict({"label": np.int64})
    write_dataset(tmp_path / "data", features, {"test": [[{"label": 1}]]})
    if not has_features:
        (tmp_path / "data" / "features.json").unlink()
    with pytest.raises(SourceError, match="not an RLDS .* no steps/ .*only label"):
        epistore.ingest(tmp_path / "data", path)


def test_a_record_that_is_no_example_is_refused(tmp_path, path):
    with pytest.raises(SourceError, match="record 0: the record is not a tf.train.Example"):
        epistore.ingest(write_records(tmp_path / "x.tfrecord", [b"\xff\xff"]), path)


@pytest.mark.parametrize(
    ("damage", "message", "kept"),
    [
        (lambda data: data[:99] + b"?" + data[100:], "record 0: it fails its checksum", [1, 2]),
        (lambda data: data[:-9], "record 2: the file is cut off", [0, 1]),
        (lambda data: b"", "it is empty", []),
        (lambda data: b"<html>Not found</html>", "not a TFRecord file", []),
    ],
)
def test_damage_is_named_and_can_be_skipped(folder, path, expected, caplog, damage, message, kept):
    shard = shards(folder)[0]
    shard.write_bytes(damage(shard.read_bytes()))
    with pytest.raises(SourceError, match=f"{shard.name}.*{message}.*--skip-bad"):
        epistore.ingest(folder, path)
    store = epistore.ingest(folder, path, skip_bad=True)
    assert_holds(store, [expected[i] for i in (*kept, 3, 4)])
    assert message in caplog.text


def test_a_shard_with_fewer_episodes_than_promised_is_pointed_out(folder, path, caplog):
    shutil.copy(*shards(folder)[1::-1])
    assert len(epistore.ingest(folder, path)) == 3
    assert "has 1 episodes, and dataset_info.json says 3" in caplog.text


@pytest.mark.parametrize("name", ["features.json", "dataset_info.json"])
@pytest.mark.parametrize("content", ['{"featuresDict": {"featu', "[]", "[" * 10**5], ids=len)
def test_a_damaged_json_file_is_named(folder, path, name, content):
    (folder / name).write_text(content)
    with pytest.raises(SourceError, match=name):
        epistore.ingest(folder, path)


@pytest.mark.parametrize(
    ("file", "cause"),
    [(lambda file: b"", "step 1 is empty"), (lambda file: file[:-300], "cut off")],
)
def test_a_bad_image_is_named_unless_its_camera_is_dropped(tmp_path, path, file, cause):
    episodes = [rlds.language_table_episode(number, 3)[0] for number in range(2)]
    files = episodes[1]["steps"]["observation"]["rgb"]
    files[1] = file(files[1])
    write_dataset(tmp_path / "data", rlds.language_table_features(), {"train": [episodes]})
    with pytest.raises(epistore.EpistoreError, match=f"record 1: .*rgb.*{cause}"):
        epistore.ingest(tmp_path / "data", path)
    assert len(epistore.ingest(tmp_path / "data", path, drop="frames")) == 2
    assert len(epistore.ingest(tmp_path / "data", path, skip_bad=True, overwrite=True)) == 1


def test_an_episode_without_steps_or_sentence_is_no_obstacle(tmp_path, path, caplog):
    episode, expected = rlds.language_table_episode(0, 2, sentence="")
    episodes = [{"episode_id": "", "steps": []}, episode]
    write_dataset(tmp_path / "data", rlds.language_table_features(), {"train": [episodes]})
    (tmp_path / "data" / "features.json").unlink()
    assert_holds(epistore.ingest(tmp_path / "data", path), [expected])
    assert "episodes without steps are left out" in caplog.text


@pytest.mark.parametrize("is_last", [[False, False], [True, True]])
@pytest.mark.parametrize("ends", [False, True])
def test_the_record_is_the_episode_whatever_is_last_says(tmp_path, is_last, ends):
    store = ingest_steps(tmp_path, {"is_last": is_last, "is_terminal": [False, ends]})
    found = {name: rows.tolist() for name, rows in store.read(0).items()}
    assert found == {
        "is_first": [True, False],
        "is_last": is_last,
        "terminated": [False, ends],
        "truncated": [False, not ends],
        "masks": [True, True],
    }


def test_nothing_is_invented(tmp_path):
    store = ingest_steps(tmp_path, {"observation": [[1], [2]], "reward": np.ones((2, 1), "f4")})
    shapes = {name: field.shape for name, field in store.fields.items()}
    assert shapes == {"observations": (1,), "rewards": (), "is_first": ()}
    assert store.attrs(0).keys() == {"source", "splits"}


def test_the_task_is_the_first_instruction_and_later_ones_are_kept(tmp_path):
    store = ingest_steps(tmp_path, {"language_instruction": [b"", b"caf\xe9"]})
    assert store.attrs(0)["task"].encode(errors="surrogateescape") == b"caf\xe9"
    assert store.read(0)["language_instruction"].tolist() == ["", "caf\udce9"]


def test_token_ids_are_not_taken_for_a_sentence(tmp_path):
    tokens = np.full((2, 512), 30_000, np.int32)
    store = ingest_steps(tmp_path, {"observation": {"instruction": tokens}})
    assert_same(store.read(0)["observations/instruction"], tokens)


def test_an_image_that_is_declared_as_a_tensor_is_a_frame(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (2, 3, 8, 6), np.uint8)
    store = ingest_steps(tmp_path, {"observation": {"wrist": pixels}})
    assert_same(store.read(0)["frames/wrist"], pixels.transpose(0, 2, 3, 1))


def test_names_that_would_clash_lose_nothing(tmp_path):
    steps = {"action": [1, 2], "actions": [3, 4], "is_terminal": [0, 0], "truncated": [5, 6]}
    metadata = {"source": "lab", "id": 2, "loss": float("nan")}
    store = ingest_steps(tmp_path, steps, episode_metadata=metadata, id=1)
    found, attrs = store.read(0), store.attrs(0)
    names = ("actions", "extra/steps/actions", "extra/steps/truncated", "truncated")
    assert [found[name].tolist() for name in names] == [[1, 2], [3, 4], [5, 6], [False, True]]
    assert (attrs["id"], attrs["extra/episode_metadata/id"]) == (1, 2)
    assert attrs["extra/episode_metadata/source"] == "lab"
    assert np.isnan(attrs["loss"])


def test_a_schema_of_another_dataset_is_found_out(folder, path):
    features = json.loads((folder / "features.json").read_text())
    steps = features["featuresDict"]["features"]["steps"]["sequence"]["feature"]
    steps["featuresDict"]["features"]["action"]["tensor"]["shape"]["dimensions"] = ["1"]
    (folder / "features.json").write_text(json.dumps(features))
    with pytest.raises(SourceError, match=r"record 0: steps/action: 8 values are not 4 of .*\[1\]"):
        epistore.ingest(folder, path)


def test_the_public_set_without_episodes_is_refused(samples, path):
    with pytest.raises(SourceError, match="not an RLDS dataset"):
        epistore.ingest(samples / "rlds" / "tfds_mt_opt_sd_not_episodic", path)


def test_a_lone_shard_is_recognised_under_any_name(folder, tmp_path, path):
    assert len(epistore.ingest(shutil.copy(shards(folder)[0], tmp_path / "download"), path)) == 3


@pytest.mark.parametrize("damage", ["missing", "longer", "of another type"])
@pytest.mark.parametrize("name", ["is_first", "language_instruction", "discount"])
def test_a_dropped_key_may_be_in_any_state(tmp_path, path, name, damage):
    import tensorflow as tf

    flags = {"is_last": [False, True], "is_terminal": [False, False]}
    steps = {"reward": [1.0, 2.0], "language_instruction": ["go", "go"], "discount": [1.0, 1.0]}
    ingest_steps(tmp_path, flags | steps)
    [file] = shards(tmp_path / "one")
    [record] = read_records(File.on_disk(file))
    example = tf.train.Example.FromString(record.payload)
    features = example.features.feature
    del features[f"steps/{name}"]
    if damage != "missing":
        features[f"steps/{name}"].int64_list.value.extend([7] * (3 if damage == "longer" else 2))
    write_records(file, [example.SerializeToString()])
    assert epistore.ingest(file.parent, path, drop=name).read(0)["rewards"].tolist() == [1, 2]
