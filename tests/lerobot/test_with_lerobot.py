"""Against LeRobot itself. `tools/test-lerobot` installs it, and runs these with no network."""

import os
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import epistore
from tests.expected import Expected
from tests.lerobot.folders import V3, assert_same_item
from tests.lerobot.test_export import ENCODINGS, cut_from_one_video
from tests.sources.videos import moving_frames
from tests.stores import episode, write

if os.environ.get("HF_HUB_OFFLINE") != "1" or "EPISTORE_OLD_LEROBOT" not in os.environ:
    pytest.skip("these run through tools/test-lerobot", allow_module_level=True)

from lerobot.datasets.language_render import active_at
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.datasets.scores import add_scores, load_scores

# The other samples are partial, or in forms that neither LeRobot opens.
SOURCES = [V3, "made/lerobot_0.4.4_image", "lerobot/v30_cosmos_fractal", "lerobot/v21_agilex"]
TRAINING = """--policy.type=act --policy.device=cpu --policy.pretrained_backbone_weights=null
--policy.chunk_size=4 --policy.n_action_steps=4 --policy.dim_model=64 --policy.dim_feedforward=64
--steps=6 --batch_size=4 --log_freq=1 --seed=1 --save_checkpoint=false
--trackio.enable=false --policy.push_to_hub=false"""
OLD_ITEMS = """
import pickle, sys
from lerobot.datasets.lerobot_dataset import CODEBASE_VERSION, LeRobotDataset
assert CODEBASE_VERSION == "v2.1"
root, deltas, indices = pickle.load(sys.stdin.buffer)
datasets = [LeRobotDataset("local/set", root, delta_timestamps=each) for each in deltas]
items = [[dataset[index] for index in indices] for dataset in datasets]
pickle.dump((items, datasets[0].meta.stats), sys.stdout.buffer)
"""


def read_by_lerobot(root, deltas, indices):
    """The items for each of `deltas`, and the statistics. LeRobot 0.3.3 reads v2.1."""
    if not (root / "meta/episodes.jsonl").exists():
        datasets = [LeRobotDataset("local/set", root, delta_timestamps=each) for each in deltas]
        return [[each[index] for index in indices] for each in datasets], datasets[0].meta.stats
    done = subprocess.run(
        [sys.executable, "-c", OLD_ITEMS],
        input=pickle.dumps((root, deltas, indices)),
        env=os.environ | {"PYTHONPATH": os.environ["EPISTORE_OLD_LEROBOT"]},
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr.decode()
    return pickle.loads(done.stdout)


def compare(store, root, is_lossy=False):
    """Our items of a store, and LeRobot's of a folder, without and with `delta_timestamps`."""
    meta = epistore.lerobot_dataset(store).meta
    offsets = dict.fromkeys(meta.camera_keys[:1], (-2, 0)) | {"action": (-1, 0, 1, 5)}
    deltas = [None, {key: [n / meta.fps for n in steps] for key, steps in offsets.items()}]
    count = meta.total_frames
    indices = list(range(count)) if count < 40 else [0, 1, 9, 10, count // 2, count - 2, count - 1]
    theirs, stats = read_by_lerobot(root, deltas, indices)
    for each, items in zip(deltas, theirs, strict=True):
        dataset = epistore.lerobot_dataset(store, delta_timestamps=each)
        for index, expected in zip(indices, items, strict=True):
            found = dataset[index]
            for key in meta.video_keys if is_lossy else ():
                assert (found.pop(key) - expected.pop(key)).abs().mean() < 0.1
            assert_same_item(found, expected)
    return meta.stats, stats


@pytest.fixture
def root(request):
    """The folder that the test is parametrised with, which may be among the public samples."""
    is_sample = not isinstance(request.param, Path)
    return request.getfixturevalue("samples") / request.param if is_sample else request.param


@pytest.mark.parametrize("root", SOURCES, indirect=True, ids=lambda each: Path(each).name)
def test_our_items_are_lerobots(root, path):
    compare(epistore.ingest(root, path, codec="keep", workers=1), root)


def test_chosen_episodes_single_frames_and_bytes_are_as_lerobots(path):
    deltas = {"observation.images.cam": [0.1], "action": [0.1]}
    options = {"episodes": [2, 0], "delta_timestamps": deltas, "return_uint8": True}
    ours = epistore.lerobot_dataset(epistore.ingest(V3, path), **options)
    theirs = LeRobotDataset("local/set", V3, **options)
    assert ours.absolute_to_relative_idx == theirs.absolute_to_relative_idx
    for found, expected in zip(ours[:], theirs[:], strict=True):
        assert_same_item(found, expected)
    for key, stats in theirs.meta.stats.items():
        assert ours.meta.stats[key].keys() == stats.keys()
        for name in ("mean", "min", "max"):  # LeRobot's are of the frames before encoding
            np.testing.assert_allclose(ours.meta.stats[key][name], stats[name], atol=0.01)


@pytest.mark.parametrize("version", ["3.0", "2.1"])
@pytest.mark.parametrize(
    "root", [V3, "dp_zarr/pusht_cchi_v7", "rlds/octo_bridge_debug"], indirect=True
)
def test_lerobot_reads_what_we_export(root, version, path, tmp_path):
    is_kept = root == V3
    options = {"codec": "keep"} if is_kept else {"fps": 10, "limit": 4}
    store = epistore.ingest(root, path, workers=1, **options)
    folder = epistore.export(store, tmp_path / "out", version=version)
    ours, theirs = compare(store, folder, is_lossy=not is_kept)
    for key, stats in ours.items():
        error = 0.02 if "images" in key else 1e-4
        for name in ("mean", "std") if "images" in key else ("mean", "std", "min", "max"):
            np.testing.assert_allclose(theirs[key][name], stats[name], rtol=1e-4, atol=error)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_lerobot_finds_the_steps_of_video_that_was_cut_within_groups(encoding, tmp_path):
    store, _ = cut_from_one_video(tmp_path, encoding)
    folder = epistore.export(store, tmp_path / "out", workers=1)
    compare(store, folder, is_lossy=True)  # the cut groups are encoded anew
    compare(epistore.ingest(folder, tmp_path / "again.zarr", codec="keep", workers=1), folder)


def test_lerobot_reads_our_own_h264_at_a_fractional_fps(path, tmp_path):
    fields = [{"frames/top": moving_frames(n), "actions": np.ones((n, 2))} for n in (14, 1, 7)]
    store = write(path, [Expected(each, attrs={"fps": 29.97}) for each in fields], codec="h264")
    compare(store, epistore.export(store, tmp_path / "out", workers=1))


@pytest.mark.parametrize("version", ["3.0", "2.1"])
def test_lerobot_reads_images_and_every_type(version, path, tmp_path):
    fields = episode(1, 6) | {
        "frames/grey": np.arange(6 * 64, dtype=np.uint8).reshape(6, 8, 8, 1),
        "frames/range": np.full((6, 8, 8, 1), 0.3, np.float32),
        "grid": np.arange(72, dtype=np.int16).reshape(6, 2, 3, 2),
        "half": np.ones((6, 1), np.float16),
        "said": list("abcdef"),
        "masks": np.ones(6, bool),
    }
    if version == "3.0":  # LeRobot 0.3 takes 16 bits for signed
        fields["frames/depth"] = np.full((6, 8, 8, 1), 40_000, np.uint16)
    store = write(path, [Expected(fields, attrs={"fps": 10, "task": "push", "success": True})])
    compare(store, epistore.export(store, tmp_path / "out", version=version, videos=False))


def test_lerobot_reads_trimmed_episodes_with_their_subtasks_and_scores(path, tmp_path):
    source = LeRobotDataset("lab/set", shutil.copytree(V3, tmp_path / "source"))
    add_scores(source, "sarm", lambda n: ([0, 2, 3], {"progress": [n, n + 0.2, n + 0.3]}), info={})
    epistore.ingest(source.root, path, codec="keep", workers=1)
    labels = {1: {"subtask": [(0, 2, "reach"), (2, None, "lift")]}}
    store = epistore.edit(path, labels=labels, trim={1: slice(1, 4)}).select([1, 0])
    exported = LeRobotDataset("lab/set", epistore.export(store, tmp_path / "out", workers=1))

    first = int(store.seq_lengths[1]) + 1
    for step, subtask in enumerate(["reach", "lift", "lift"]):
        item, original = exported[step], source[first + step]
        held = active_at(
            float(item["timestamp"]), persistent=item["language_persistent"], style="subtask"
        )
        assert held["content"] == subtask
        assert item["action"].equal(original["action"])
        for camera in source.meta.camera_keys:
            assert (item[camera] - original[camera]).abs().mean() < 0.01
    assert not exported[3]["language_persistent"]
    scores = load_scores(exported, "sarm", download=False).with_format(None)[:]
    assert scores["index"] == [1, 2, 3, 5, 6]
    assert scores["progress"] == pytest.approx([1.2, 1.3, 0, 0.2, 0.3])


def losses(folder, *command):
    arguments = [sys.executable, "-m", *map(str, command), f"--output_dir={folder}"]
    done = subprocess.run([*arguments, *TRAINING.split()], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = re.findall(r"\bloss:([0-9.]+) grdn:([0-9.]+)", done.stdout + done.stderr)
    assert len(found) == 6
    print(found)
    return np.array(found, float)


def test_the_trainer_has_the_same_losses_from_a_store_at_a_url(path, tmp_path, web, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    epistore.ingest(V3, path, codec="keep")
    both = ["--num_workers=1", "--dataset.episodes=[1,2]"]
    folder = ["--dataset.repo_id=local/set", f"--dataset.root={V3}"]
    theirs = losses(tmp_path / "a", "lerobot.scripts.lerobot_train", *folder, *both)
    ours = losses(tmp_path / "b", "epistore", "lerobot-train", web.upload(path), *both)
    np.testing.assert_array_equal(ours[:, 0], theirs[:, 0])
    np.testing.assert_allclose(ours[:, 1], theirs[:, 1], rtol=1e-4)


def test_the_trainer_learns_from_rlds_and_leaves_the_store_as_it_is(samples, path, tmp_path):
    epistore.ingest(samples / "rlds/octo_bridge_debug", path, workers=1)
    before = {file: file.stat().st_mtime_ns for file in (path, *path.rglob("*"))}
    found = losses(tmp_path / "a", "epistore", "lerobot-train", path, "--fps=5", "--num_workers=0")
    assert found[-1, 0] < found[0, 0]
    assert {file: file.stat().st_mtime_ns for file in (path, *path.rglob("*"))} == before
