"""RLDS datasets, written by TFDS's own serialiser. Its builders, which go online, are not used."""

import json

import numpy as np

from tests.expected import Expected


def tfds_features():
    from tensorflow_datasets.core import features

    return features


def write_records(path, payloads, compression=None):
    import tensorflow as tf

    path.parent.mkdir(parents=True, exist_ok=True)
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for payload in payloads:
            writer.write(payload)
    return path


def write_dataset(folder, features, splits, template=None):
    """`splits` gives each split's shards, as lists of episodes. Returns the shards' paths."""
    template = template or "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
    paths, infos = [], []
    for split, shards in splits.items():
        for index, episodes in enumerate(shards):
            number, total = f"{index:05d}", f"{len(shards):05d}"
            name = template.format(
                DATASET="toy",
                SPLIT=split,
                FILEFORMAT="tfrecord",
                SHARD_INDEX=number,
                NUM_SHARDS=total,
                SHARD_X_OF_Y=f"{number}-of-{total}",
            )
            paths.append(write_records(folder / name, map(features.serialize_example, episodes)))
        lengths = [str(len(episodes)) for episodes in shards]
        infos.append({"name": split, "shardLengths": lengths, "filepathTemplate": template})
    info = {"name": "toy", "version": "0.1.0", "fileFormat": "tfrecord", "splits": infos}
    (folder / "dataset_info.json").write_text(json.dumps(info))
    features.save_config(str(folder))
    return paths


def language_table_features(size=(24, 32)):
    f = tfds_features()
    point = f.Tensor(shape=(2,), dtype=np.float32)
    observation = {
        "rgb": f.Image(shape=(*size, 3), encoding_format="jpeg"),
        "effector_translation": point,
        "effector_target_translation": point,
        "instruction": f.Tensor(shape=(512,), dtype=np.int32),
    }
    flags = dict.fromkeys(("is_first", "is_last", "is_terminal"), np.bool_)
    steps = {"observation": observation, "action": point, "reward": np.float32, **flags}
    return f.FeaturesDict({"episode_id": np.str_, "steps": f.Dataset(steps)})


def language_table_episode(number, length, sentence=None, size=(24, 32)):
    """An episode for TFDS to write, and what a store should hold of it."""
    import tensorflow as tf

    rng = np.random.default_rng(number)
    sentence = f"push the café cup to block {number}" if sentence is None else sentence
    codes = np.frombuffer(sentence.encode().ljust(512, b"\0"), np.uint8).astype(np.int32)
    pixels = rng.integers(0, 256, (length, *size, 3), np.uint8)
    files = [tf.io.encode_jpeg(frame).numpy() for frame in pixels]
    position, target, action = rng.random((3, length, 2), np.float32)
    reward = rng.random(length, np.float32)
    is_first, is_last = np.arange(length) == 0, np.arange(length) == length - 1
    is_terminal = is_last & (number % 2 == 0)
    observation = {
        "rgb": files,
        "effector_translation": position,
        "effector_target_translation": target,
        "instruction": [codes] * length,
    }
    flags = {"is_first": is_first, "is_last": is_last}
    steps = {"observation": observation, "action": action, "reward": reward, **flags}
    decoded = [tf.io.decode_jpeg(file, dct_method="INTEGER_ACCURATE") for file in files]
    fields = {
        "frames/rgb": np.array(decoded),
        "observations/effector_translation": position,
        "observations/effector_target_translation": target,
        "observations/instruction": [sentence] * length,
        "actions": action,
        "rewards": reward,
        "terminated": is_terminal,
        "truncated": is_last & ~is_terminal,
        **flags,
    }
    episode = {"episode_id": f"id {number}", "steps": steps | {"is_terminal": is_terminal}}
    return episode, Expected(fields, attrs={"task": sentence, "episode_id": f"id {number}"})


def build(folder):
    pairs = [language_table_episode(*each) for each in enumerate([4, 1, 7, 3, 2])]
    episodes, expected = map(list, zip(*pairs, strict=True))
    splits = {"train": [episodes[:3], episodes[3:4]], "val": [episodes[4:]]}
    write_dataset(folder / "0.1.0", language_table_features(), splits)
    for episode, split in zip(expected, ["train"] * 4 + ["val"], strict=True):
        episode.attrs["splits"] = [split]
    return expected
