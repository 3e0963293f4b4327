"""Every way in which TFDS stores a value, against its own writer and reader."""

import base64
import io
import json
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import epistore
from epistore.core.errors import SourceError
from epistore.sources.formats.rlds.example import Example
from tests.expected import assert_same
from tests.sources.builders.rlds import tfds_features, write_dataset, write_records

ALL_ENCODINGS = Path(__file__).parent / "data" / "rlds_all_encodings"
SCHEMAS = [
    "bc_z", "berkeley_autolab_ur5", "berkeley_gnm_cory_hall", "eth_agent_affordances", "kuka",
    "language_table", "maniskill_dataset_converted_externally_to_rlds",
    "rlu_dmlab_explore_object_rewards_few", "robomimic_mg", "robosuite_panda_pick_place_can",
    "tidybot",
]  # fmt: skip


def write_column(folder, feature, *episodes, **others):
    """Episodes whose steps hold `x`. `others` gives per-episode features and their value."""
    f = tfds_features()
    features = {key: pair[0] for key, pair in others.items()}
    features = f.FeaturesDict(features | {"steps": f.Dataset({"is_first": np.bool_, "x": feature})})
    records = [
        {key: pair[1] for key, pair in others.items()}
        | {"steps": [{"is_first": t == 0, "x": x} for t, x in enumerate(steps)]}
        for steps in episodes
    ]
    return write_dataset(folder, features, {"train": [records]})[0]


@pytest.fixture
def round_trip(tmp_path, path):
    def run(feature, *episodes, name="x"):
        store = epistore.ingest(write_column(tmp_path / "data", feature, *episodes), path)
        return [store.read(i)[name] for i in range(len(store))]

    return run


def replace_values(shard, key, **lists):
    """Rewrite a shard of one record with other values under a key, or without the key."""
    import tensorflow as tf

    example = tf.train.Example.FromString(shard.read_bytes()[12:-4])
    example.features.feature.pop(key, None)
    for kind, values in lists.items():
        getattr(example.features.feature[key], kind).value.extend(values)
    write_records(shard, [example.SerializeToString()])


def image_file(pixels, format):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), format)
    return buffer.getvalue()


@pytest.mark.parametrize("encoding", ["none", "bytes", "zlib"])
def test_every_dtype_keeps_its_extremes(tmp_path, path, encoding):
    columns = {"bool": np.array([[[True, False]], [[False, True]]])}
    for dtype in map(np.dtype, "bhiqBHIQefd"):
        limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
        if (dtype, encoding) == (np.float64, "none"):  # the writer keeps only a float32
            limits = np.finfo(np.float32)
        columns[dtype.name] = np.array([[[limits.min, limits.max]], [[0, 1]]], dtype)
    tensor = tfds_features().Tensor
    feature = {
        n: tensor(shape=(1, 2), dtype=c.dtype, encoding=encoding) for n, c in columns.items()
    }
    steps = [{name: column[t] for name, column in columns.items()} for t in range(2)]
    found = epistore.ingest(write_column(tmp_path / "data", feature, steps), path).read(0)
    for name, column in columns.items():
        assert_same(found[f"x/{name}"], column, name)


@pytest.mark.parametrize(
    ("shape", "encoding", "episodes"),
    [
        ((None, 2), "none", [[(3, 2), (3, 2)], [(1, 2)], [(0, 2)]]),
        ((2, None), "bytes", [[(2, 3), (2, 0)], [(2, 1)]]),
        ((None,), "zlib", [[(3,), (3,)], [(1,), (4,)]]),
        ((None, 2, None), "zlib", [[(1, 2, 6), (6, 2, 1)], [(0, 2, 3)]]),
    ],
)
def test_unknown_dimensions_make_a_ragged_field(round_trip, shape, encoding, episodes):
    rng = np.random.default_rng(0)
    values = [[rng.integers(-99, 99, s, np.int16) for s in shapes] for shapes in episodes]
    feature = tfds_features().Tensor(shape=shape, dtype=np.int16, encoding=encoding)
    assert_same(round_trip(feature, *values), values)


def test_a_large_zlib_field_is_unpacked_in_blocks(round_trip):
    values = np.arange(5, dtype=np.float32).repeat(2**19).reshape(5, -1)
    feature = tfds_features().Tensor(shape=(2**19,), dtype=np.float32, encoding="zlib")
    assert_same(round_trip(feature, values)[0], values)


def test_sequences_of_any_depth_are_kept(tmp_path, path):
    f = tfds_features()
    pair = f.Tensor(shape=(2,), dtype=np.int32, encoding="zlib")
    free = f.Tensor(shape=(None, None), dtype=np.int32, encoding="bytes")
    feature = {
        "fixed": f.Sequence(f.Sequence(np.int32, length=1), length=2),
        "pairs": f.Sequence({"a": pair}),
        "deep": f.Sequence(f.Sequence(np.int32)),
        "free": f.Sequence(free),
        "words": f.Sequence(f.Text()),
        "names": f.Tensor(shape=(2,), dtype=np.str_),
    }
    plain = {
        "deep": [[[1], [], [2, 3]], []],
        "free": [[[[1, 2]], [[3], [4]]], []],
        "words": [[], ["é", ""]],
        "names": [["a", "b"], ["c", ""]],
    }
    fixed, pairs = np.int32([[[1], [2]], [[3], [4]]]), [np.empty((0, 2), "i4"), np.int32([[5, 6]])]
    steps = [
        {"fixed": fixed[t], "pairs": {"a": pairs[t]}, **{k: v[t] for k, v in plain.items()}}
        for t in range(2)
    ]
    found = epistore.ingest(write_column(tmp_path / "data", feature, steps), path).read(0)
    assert_same(found["x/fixed"], fixed)
    assert_same(found["x/pairs/a"], pairs)
    assert {name: list(map(json.loads, found[f"x/{name}"])) for name in plain} == plain


@pytest.mark.parametrize(("dtype", "channels"), [("u1", 1), ("u1", 4), ("u2", 1), ("f4", 1)])
def test_png_images_keep_every_bit(round_trip, dtype, channels):
    frames = np.frombuffer(np.random.default_rng(0).bytes(480), dtype).reshape(2, 5, -1, channels)
    feature = tfds_features().Image(shape=frames.shape[1:], dtype=frames.dtype.type)
    assert_same(round_trip(feature, frames, name="frames/x")[0], frames)


def test_image_files_are_sniffed_and_given_the_declared_channels(round_trip, caplog):
    import tensorflow as tf

    pixels = np.random.default_rng(0).integers(0, 256, (16, 16, 4), np.uint8)
    files = [
        image_file(pixels[..., :3], "JPEG"),
        image_file(pixels[..., 0], "JPEG"),
        image_file(pixels, "PNG"),
    ]
    decoded = [tf.io.decode_jpeg(file, 3, dct_method="INTEGER_ACCURATE") for file in files]
    found = round_trip(tfds_features().Image(shape=(8, 8, 3)), files, name="frames/x")
    assert_same(found[0], np.array(decoded))
    assert "declared as uint8[8, 8, 3], but its files hold uint8[16, 16, 3]" in caplog.text


@pytest.mark.parametrize("shape", [(2, 4, 5, 3), (None, 4, 5, 3), (None, None, None, 3)])
def test_a_video_in_a_step_is_decoded(round_trip, shape):
    clips = np.random.default_rng(0).integers(0, 256, (3, 2, 4, 5, 3), np.uint8)
    assert_same(round_trip(tfds_features().Video(shape=shape), clips)[0], list(clips))


def test_images_that_are_declared_as_strings_are_frames(round_trip):
    frames = np.random.default_rng(0).integers(0, 256, (2, 4, 5, 3), np.uint8)
    files = [image_file(frame, "PNG") for frame in frames]
    assert_same(round_trip(np.str_, files, name="frames/x")[0], frames)


def test_labels_boxes_audio_and_translations_are_read(tmp_path, path):
    f = tfds_features()
    feature = {
        "label": f.ClassLabel(names=["no", "yes"]),
        "box": f.BBoxFeature(),
        "sound": f.Audio(shape=(3,)),
        "said": f.Translation(["de", "en"]),
    }
    step = {
        "label": "yes",
        "box": f.BBox(0.0, 0.25, 0.5, 1.0),
        "sound": np.array([1, -2, 3]),
        "said": {"de": "ja", "en": "yes"},
    }
    found = epistore.ingest(write_column(tmp_path / "data", feature, [step]), path).read(0)
    values = [found[f"x/{name}"][0] for name in ("label", "box", "sound", "said/de")]
    assert_same(values, [np.int64(1), np.float32([0, 0.25, 0.5, 1]), step["sound"], "ja"])


def test_per_episode_values_go_to_attrs(tmp_path, path):
    f = tfds_features()
    goal = image_file(np.zeros((2, 2, 3), np.uint8), "PNG")
    plain = {
        "pose": (f.Tensor(shape=(None, 2), dtype=np.float64, encoding="zlib"), [[0.1, 0.2]]),
        "grid": (f.Sequence(f.Tensor(shape=(2,), dtype=np.int32)), [[1, 2], [3, 4]]),
        "lists": (f.Sequence(f.Sequence(f.Text())), [["a"], [], ["b", "c"]]),
        "nothing": (f.Sequence(np.float32), []),
        "success": (np.bool_, True),
        "language_instruction": (f.Text(), "stack"),
    }
    absent = f.Tensor(shape=(), dtype=np.int32, optional=True), None
    others = {**plain, "absent": absent, "goal": (f.Image(), goal)}
    shard = write_column(tmp_path / "data", np.int32, [1], **others)
    attrs = epistore.ingest(shard, path).attrs(0)
    assert {key: attrs[key] for key in plain} == {key: pair[1] for key, pair in plain.items()}
    assert (attrs["task"], base64.b64decode(attrs["goal"])) == ("stack", goal)
    assert "absent" not in attrs


def test_only_an_optional_field_may_be_absent(tmp_path, path):
    def shard(optional):
        feature = tfds_features().Tensor(shape=(), dtype=np.int32, optional=optional)
        file = write_column(tmp_path / str(optional), feature, [1])
        replace_values(file, "steps/x")
        return file

    with pytest.raises(SourceError, match="the record has no key 'steps/x'"):
        epistore.ingest(shard(False), path)
    assert list(epistore.ingest(shard(True), path).fields) == ["is_first"]


@pytest.mark.parametrize(
    ("shape", "encoding", "values", "cause"),
    [
        ((), "none", {"int64_list": [1, 2**40]}, "integers that are not int32"),
        ((), "none", {"float_list": [1, 2]}, "holds float32 values, not int64"),
        ((None, 2), "none", {"int64_list": [1] * 6}, "6 values are not 2 of the shape"),
        ((1,), "bytes", {"bytes_list": [bytes(4)]}, "1 values, not 2"),
        ((1,), "bytes", {"bytes_list": [bytes(8), b""]}, "bytes is not int32"),
        ((None,), "bytes", {"bytes_list": [bytes(5)] * 2}, "5 bytes is not int32"),
        ((1,), "zlib", {"bytes_list": [bytes(4)] * 2}, "zlib value is corrupt"),
        ((1,), "zlib", {"bytes_list": [zlib.compress(bytes(4))[:-1]] * 2}, "cut off"),
        ((None,), "zlib", {"bytes_list": [zlib.compress(bytes(2**22))] * 2}, "expansion limit"),
    ],
)
def test_values_that_do_not_fit_their_declaration_are_refused(
    tmp_path, path, monkeypatch, shape, encoding, values, cause
):
    monkeypatch.setattr("epistore.io.limits.FREE_EXPANSION_BYTES", 2**16)
    feature = tfds_features().Tensor(shape=shape, dtype=np.int32, encoding=encoding)
    shard = write_column(tmp_path / "data", feature, [np.ones([n or 1 for n in shape], "i4")] * 2)
    replace_values(shard, "steps/x", **values)
    with pytest.raises(SourceError, match=f"record 0: steps/x: .*{cause}"):
        epistore.ingest(shard, path)


@pytest.mark.parametrize("lengths", [[-1, 3], [2**62, 2**62], [1, 2], [2]])
def test_wrong_row_lengths_are_refused(tmp_path, path, lengths):
    shard = write_column(tmp_path / "data", tfds_features().Sequence(np.int32), [[1], [2]])
    replace_values(shard, "steps/x/ragged_row_lengths_0", int64_list=lengths)
    with pytest.raises(SourceError, match="record 0: steps/x: "):
        epistore.ingest(shard, path)


def test_unpacked_and_split_runs_and_unset_lists_are_accepted():
    def sized(number, content):
        return bytes([number << 3 | 2, len(content)]) + content

    floats = b"\x0d" + struct.pack("<f", 1) + sized(1, struct.pack("<2f", 2, 3)) + b"\x10\x07"
    integers = sized(1, b"\x01") + b"\x08" + b"\xff" * 9 + b"\x01" + sized(1, b"\x80\x01")
    features = {b"i": sized(3, integers), b"f": sized(2, floats), b"unset": b""}
    entries = (sized(1, sized(2, value) + sized(1, key)) for key, value in features.items())
    example = Example(sized(1, b"".join(entries)))
    found = {key: values.tolist() for key, values in example.items()}
    assert found == {"f": [1, 2, 3], "i": [1, -1, 128], "unset": []}


def older_dialect(node, wrap=None):
    """A node of features.json as earlier TFDS wrote it. With `wrap`, around a message."""
    kind = next(key for key in node if key not in ("pythonClassName", "description"))
    content = dict(node[kind])
    if wrap is not None:
        return {"type": node["pythonClassName"], "content": wrap(content), "proto_cls": "a.Message"}
    if kind == "featuresDict":
        content = {name: older_dialect(child) for name, child in content["features"].items()}
    elif kind == "sequence":
        length = None if content["length"] == "-1" else int(content["length"])
        content = {"feature": older_dialect(content["feature"]), "length": length}
    elif "shape" in content:
        sizes = content["shape"].get("dimensions", [])
        content["shape"] = [None if size == "-1" else int(size) for size in sizes]
    return {"type": node["pythonClassName"], "content": content}


def leaves(tree, prefix=""):
    if not isinstance(tree, dict):
        return {prefix[:-1]: tree}
    return {k: v for name in tree for k, v in leaves(tree[name], f"{prefix}{name}/").items()}


def assert_agrees_with_tfds(store, features, shard):
    import tensorflow as tf
    from tensorflow_datasets.core import decode

    declared = leaves(features["steps"].feature.shape)
    # TensorFlow's default JPEG decoder is not exact, so those files are decoded here.
    observed = dict(features["steps"].feature.items()).get("observation", {})
    jpegs = [name for name in observed if getattr(observed[name], "encoding_format", "") == "jpeg"]
    skipped = {"steps": {"observation": dict.fromkeys(jpegs, decode.SkipDecoding())}}
    records = list(tf.data.TFRecordDataset(str(shard)))
    assert len(store) == len(records)
    for index, record in enumerate(records):
        episode = features.deserialize_example(record, decoders=skipped if jpegs else None)
        steps = [leaves(step) for step in episode.pop("steps")]
        found = store.read(index)
        assert len(found.keys() - {"masks", "truncated"}) == len(declared)
        for key in declared:
            values = [step[key].numpy() for step in steps]
            if key.removeprefix("observation/") in jpegs:
                values = [tf.io.decode_jpeg(v, dct_method="INTEGER_ACCURATE") for v in values]
            assert_same(found[stored_name(key, found)], [stored(key, v) for v in values], key)
        for key, value in leaves(episode).items():
            value = value.numpy()
            value = value.decode() if isinstance(value, bytes) else value.tolist()
            assert store.attrs(index)[key.removeprefix("episode_metadata/")] == value


def stored_name(key, names):
    head, slash, rest = key.partition("/")
    plural = {"action": "actions", "reward": "rewards", "observation": "observations"}
    name = "terminated" if key == "is_terminal" else plural.get(head, head) + slash + rest
    return name if name in names else f"frames/{rest or head}"


def stored(key, value):
    if isinstance(value, bytes):
        return value.decode()
    if key == "observation/instruction":
        return bytes(value.tolist()).decode().replace("\0", "")
    if np.asarray(value).dtype == object:
        return json.dumps([string.decode() for string in value])
    return np.asarray(value)


def test_a_shard_of_all_encodings_agrees_with_tfds(path):
    f = tfds_features()
    features = dict(f.FeatureConnector.from_config(str(ALL_ENCODINGS)).items())
    # TFDS writes a sequence of fixed length within a step, but cannot read it back.
    steps = dict(features["steps"].feature.items(), fixseq=f.Sequence(np.int32))
    features = f.FeaturesDict(features | {"steps": f.Dataset(steps)})
    store = epistore.ingest(ALL_ENCODINGS, path)
    assert_agrees_with_tfds(store, features, next(ALL_ENCODINGS.glob("*.tfrecord*")))


@pytest.mark.parametrize("wrap", [None, dict, json.dumps])
def test_older_dialects_mean_the_same(tmp_path, path, wrap):
    folder = shutil.copytree(ALL_ENCODINGS, tmp_path / "old")
    root = json.loads((folder / "features.json").read_text())
    (folder / "features.json").write_text(json.dumps(older_dialect(root, wrap)))
    old, new = epistore.ingest(folder, path), epistore.ingest(ALL_ENCODINGS, tmp_path / "new.zarr")
    assert old.fields == new.fields
    assert_same(list(old.read(2).values()), list(new.read(2).values()))


def test_inference_names_what_it_cannot_know(tmp_path, path, caplog):
    shard = shutil.copy(next(ALL_ENCODINGS.glob("*.tfrecord*")), tmp_path)
    store = epistore.ingest(shard, path)
    kinds = {name: str(store.fields[name]) for name in ("u8", "f64z", "seq", "frames/d16")}
    assert kinds == {
        "u8": "int64[4]",
        "f64z": "bytes",
        "seq": "float32[-1, -1]",
        "frames/d16": "uint16[4, 5, 1]",
    }
    assert "may be encoded tensors, and are kept as bytes: steps/boolb, steps/dyn1" in caplog.text
    assert store.attrs(0).keys() >= {"label", "name"}


def random_value(feature, rng, steps):
    f = tfds_features()
    if isinstance(feature, f.FeaturesDict):
        return {name: random_value(child, rng, steps) for name, child in feature.items()}
    if isinstance(feature, f.Sequence):
        count = steps if isinstance(feature, f.Dataset) else rng.integers(3)
        return [random_value(feature.feature, rng, steps) for _ in range(count)]
    dtype, shape = np.dtype(feature.np_dtype), [size or 8 for size in feature.shape]
    if dtype.kind in "OU":
        return f"text {rng.integers(99)}"
    if isinstance(feature, f.Image):  # stripes, which are quick to compress
        return np.broadcast_to(rng.random(shape[1:]) * 255, shape).astype(dtype, order="C")
    values = rng.normal(size=shape) if dtype.kind == "f" else rng.integers(0, 3, shape) * 50
    return np.asarray(values, dtype)


@pytest.mark.parametrize("name", SCHEMAS)
def test_records_of_a_public_schema_agree_with_tfds(samples, tmp_path, path, name):
    folder = tmp_path / name
    folder.mkdir()
    for file in (samples / "rlds" / "schemas_only" / name).iterdir():
        (folder / file.name).symlink_to(file)
    features = tfds_features().FeatureConnector.from_config(str(folder))
    rng = np.random.default_rng(0)
    records = [features.serialize_example(random_value(features, rng, steps)) for steps in (2, 1)]
    shard = write_records(folder / f"{name}-train.tfrecord-00000-of-00001", records)
    assert_agrees_with_tfds(epistore.ingest(folder, path), features, shard)
