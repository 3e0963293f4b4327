"""DynaMo's and DINO-WM's folders, against torch and a plain statement of their loaders."""

import pickle
import shutil
import subprocess
import sys

import av
import numpy as np
import pytest
import torch
import zarr

import epistore
from epistore.core.errors import SourceError, UsageError
from tests.expected import Expected, assert_holds, assert_same
from tests.sources.builders.pusht import padded, random_episodes, save, save_dynamo

LENGTHS = [4, 1, 6]


@pytest.fixture
def episodes():
    return random_episodes(LENGTHS)


@pytest.fixture
def folder(tmp_path, episodes):
    save_dynamo(tmp_path / "pusht_dataset", episodes)
    return tmp_path / "pusht_dataset"


def assert_has(store, episodes):
    assert_holds(store, list(map(Expected, episodes)))


def assert_is_dynamo(store, folder, actions_file="abs_actions.pth"):
    """Bit for bit what DynaMo's dataset gives, for whole episodes and for steps in any order."""
    actions, states = torch.load(folder / actions_file), torch.load(folder / "states.pth")
    lengths = pickle.loads((folder / "seq_lengths.pkl").read_bytes())
    assert len(store) == len(lengths)
    for idx, length in enumerate(lengths):
        pixels = torch.load(folder / "obses" / f"episode_{idx:03d}.pth")
        for frames in (range(length), [length - 1, 0, length // 2, 0]):
            obs = pixels[list(frames)].permute(0, 3, 1, 2)[:, None] / 255.0
            wanted = obs, actions[idx, list(frames)], torch.ones(len(frames), dtype=torch.bool)
            for found, expected in zip(store.get_frames(idx, frames), wanted, strict=True):
                assert found.dtype == expected.dtype
                assert torch.equal(found, expected)
        assert store.get_seq_length(idx) == length
        assert_same(store.read(idx, fields=["states"])["states"], states[idx, :length].numpy())
    joined = torch.cat([actions[idx, :length] for idx, length in enumerate(lengths)])
    assert torch.equal(store.get_all_actions(), joined)


def save_video(frames, path):
    """Returns the frames as a plain decoding loop sees them."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 10, height=frames.shape[1], width=frames.shape[2])
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())
    with av.open(path) as container:
        return np.array([frame.to_ndarray(format="rgb24") for frame in container.decode()])


def test_the_real_episodes_come_back_as_dynamo_gives_them(samples, tmp_path, path):
    buffer = zarr.open_group(next((samples / "dp_zarr" / "pusht_cchi_v7").glob("*.zarr")), mode="r")
    ends = buffer["meta/episode_ends"][:]
    states, actions = buffer["data/state"][:], buffer["data/action"][:]
    episodes = [
        {
            "frames/obses": buffer["data/img"][a:b].astype(np.uint8),
            "states": states[a:b],
            "actions": actions[a:b],
        }
        for a, b in zip([0, *ends[:-1]], ends, strict=True)
    ]
    save_dynamo(tmp_path / "real", episodes)
    assert len(episodes) == 206
    assert_is_dynamo(epistore.ingest(tmp_path / "real", path), tmp_path / "real")
    shutil.rmtree(tmp_path / "real")  # 700 MB, which pytest would keep


def test_more_than_a_thousand_episodes_keep_their_order(tmp_path, path):
    save_dynamo(tmp_path / "many", random_episodes([1, 2, 3] * 337, size=(4, 4)))
    assert_is_dynamo(epistore.ingest(tmp_path / "many", path), tmp_path / "many")


def test_relative_actions_come_from_their_own_file(folder, path, caplog):
    store = epistore.ingest(folder, path, options={"relative": "true"})
    assert_is_dynamo(store, folder, "rel_actions.pth")
    assert "-o relative=false takes abs_actions.pth" in caplog.text


def test_torch_is_not_imported(folder, path):
    script = (
        "import sys, epistore; epistore.ingest(*sys.argv[1:]); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, folder, path], check=True)


@pytest.mark.parametrize("name", ["states.pth", "seq_lengths.pkl"])
def test_a_main_file_stands_for_its_folder(folder, path, episodes, name):
    assert_has(epistore.ingest(folder / name, path), episodes)


def test_upper_case_and_stray_files_change_nothing(folder, path, episodes, caplog):
    for file in list(folder.rglob("*.p*")):
        file.rename(file.with_suffix(file.suffix.upper()))
    (folder / "tokens.pth").write_bytes(b"never opened")
    shutil.copy(folder / "obses" / "episode_000.PTH", folder / "obses" / "episode_003.pth")
    assert_has(epistore.ingest(folder, path), episodes)
    assert "obses/episode_003.pth, tokens.pth" in caplog.text


def test_one_file_with_a_known_name_is_not_a_dataset(tmp_path, path):
    save(np.zeros(3), tmp_path / "run" / "states.pth")
    with pytest.raises(SourceError, match="not in any known format"):
        epistore.ingest(tmp_path / "run", path)


@pytest.mark.parametrize(
    "lengths", [np.int32(LENGTHS), list(np.int64(LENGTHS)), tuple(LENGTHS), np.float32(LENGTHS)]
)
def test_lengths_may_be_any_sequence_of_whole_numbers(folder, path, episodes, lengths):
    (folder / "seq_lengths.pkl").write_bytes(pickle.dumps(lengths))
    assert_has(epistore.ingest(folder, path), episodes)


def test_views_and_the_legacy_form_are_read(folder, path, episodes):
    frames = torch.from_numpy(padded([episode["frames/obses"] for episode in episodes]))
    channels_first = frames.permute(0, 1, 4, 2, 3).contiguous()
    for index in range(len(episodes)):  # each file holds all episodes' storage, and spare frames
        save(channels_first[index].permute(0, 2, 3, 1), folder / f"obses/episode_{index:03d}.pth")
    states = torch.load(folder / "states.pth").transpose(0, 2).contiguous().transpose(0, 2)
    save(states, folder / "states.pth", _use_new_zipfile_serialization=False)
    assert_has(epistore.ingest(folder, path), episodes)


def test_an_episode_of_length_zero_is_left_out(folder, path, episodes):
    (folder / "seq_lengths.pkl").write_bytes(pickle.dumps([4, 0, 6]))
    (folder / "obses" / "episode_001.pth").unlink()
    assert_has(epistore.ingest(folder, path), episodes[::2])


def test_dino_wm_has_splits_videos_velocities_and_shapes(tmp_path, path):
    expected = []
    for split, lengths, shapes in (("train", [5, 3], ["T", "L"]), ("val", [2], None)):
        folder, episodes = tmp_path / "pusht_noise" / split, random_episodes(lengths, (32, 48))
        save_dynamo(folder, episodes)
        shutil.rmtree(folder / "obses")
        for index, episode in enumerate(episodes):
            spare = np.concatenate([episode["frames/obses"]] * 2)
            decoded = save_video(spare, folder / "obses" / f"episode_{index:03d}.mp4")
            episode["frames/obses"] = decoded[: lengths[index]]
            episode["velocities"] = episode["actions"] * 3
            attrs = {"splits": [split], "shape": shapes and shapes[index]}
            expected.append(Expected(episode, attrs=attrs))
        save(padded([episode["velocities"] for episode in episodes]), folder / "velocities.pth")
        if shapes:
            (folder / "shapes.pkl").write_bytes(pickle.dumps(shapes))
    assert_holds(epistore.ingest(tmp_path / "pusht_noise", path), expected)

    save_video(spare[:1], folder / "obses" / "episode_000.mp4")
    with pytest.raises(SourceError, match="episode_000.mp4: it has 1 frames, .* has 2 steps"):
        epistore.ingest(tmp_path / "pusht_noise", path, overwrite=True)


def test_point_maze_has_its_lengths_as_a_tensor(folder, path, episodes):
    (folder / "abs_actions.pth").rename(folder / "actions.pth")
    (folder / "rel_actions.pth").unlink()
    (folder / "seq_lengths.pkl").unlink()
    save(np.array(LENGTHS), folder / "seq_lengths.pth")
    with pytest.raises(UsageError, match="only actions.pth"):
        epistore.ingest(folder, path, options={"relative": True})
    assert_has(epistore.ingest(folder, path), episodes)


def save_full_length(folder, episodes, frames_name, convert):
    for name in episodes[0].keys() - {"frames/obses"}:
        save(np.array([episode[name] for episode in episodes]), folder / f"{name}.pth")
    for index, episode in enumerate(episodes):
        save(convert(episode["frames/obses"]), folder / frames_name.format(index))


def test_wall_has_no_lengths_and_channels_first(tmp_path, path):
    folder, episodes = tmp_path / "wall_single", random_episodes([3] * 3)
    for episode in episodes:
        episode["door_locations"] = episode["actions"][:, :1] + 1
    name = "obses/episode_{:03d}.pth"
    save_full_length(folder, episodes, name, lambda x: x.transpose(0, 3, 1, 2).astype("f4", "C"))
    save(np.array([30, 31, 32]), folder / "wall_locations.pth")
    expected = [Expected(e, attrs={"wall_locations": 30 + i}) for i, e in enumerate(episodes)]
    assert_holds(epistore.ingest(folder, path), expected)


def test_deformable_has_particles_and_a_folder_per_episode(tmp_path, path, caplog):
    folder, episodes = tmp_path / "deformable" / "rope", random_episodes([2] * 3)
    for episode in episodes:
        episode["states"] = episode["states"][:, :, None] * np.arange(4)
    save_full_length(folder, episodes, "{:06d}/obses.pth", np.float32)
    (folder / "000000" / "property_params.pkl").write_bytes(pickle.dumps({"stiffness": 1}))
    assert_has(epistore.ingest(folder.parent, path), episodes)
    assert "000000/property_params.pkl" in caplog.text
    assert "float32 that holds 0..255; it is stored as uint8" in caplog.text


@pytest.mark.parametrize("odd", [0, 1])
@pytest.mark.parametrize("pixel", [0.5, 256, np.nan])
def test_float_frames_are_never_rounded(tmp_path, path, odd, pixel):
    folder, episodes = tmp_path / "data", random_episodes([2, 2])
    for episode in episodes:
        episode["frames/obses"] = np.float32(episode["frames/obses"])
    episodes[odd]["frames/obses"][1, 0, 0, 0] = pixel
    save_dynamo(folder, episodes)
    if odd:
        with pytest.raises(SourceError, match="episode_001.pth: .*-o uint8=false"):
            epistore.ingest(folder, path)
    assert_has(epistore.ingest(folder, path, options={"uint8": not odd}), episodes)


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("states.pth", "--drop states"),
        ("abs_actions.pth", "-o relative=true"),
        ("seq_lengths.pkl", "Fetch it"),
        ("obses/episode_001.pth", "--skip-bad"),
    ],
)
def test_a_missing_file_is_named(folder, path, name, remedy):
    (folder / name).unlink()
    with pytest.raises(SourceError, match=f"{name}: .*missing.*{remedy}"):
        epistore.ingest(folder, path)


def test_what_is_dropped_need_not_be_there(folder, path, episodes):
    shutil.rmtree(folder / "obses")
    with pytest.raises(SourceError, match="episode_000.pth: .*--drop frames"):
        epistore.ingest(folder, path)
    (folder / "states.pth").unlink()
    store = epistore.ingest(folder, path, drop=["frames", "states"])
    assert_has(store, [{"actions": episode["actions"]} for episode in episodes])


@pytest.mark.parametrize(
    ("frames", "cause"),
    [
        (np.zeros((3, 12, 16, 3), np.uint8), "it has 3 frames, and episode 0 has 4 steps"),
        (np.zeros((4, 9), np.uint8), "not one image per step"),
        ({"frames": 1}, "it holds a dict"),
    ],
)
def test_bad_frames_are_named_and_can_be_skipped(folder, path, episodes, frames, cause):
    save(frames, folder / "obses" / "episode_000.pth")
    with pytest.raises(SourceError, match=f"episode_000.pth: .*{cause}"):
        epistore.ingest(folder, path)
    assert_has(epistore.ingest(folder, path, skip_bad=True), episodes[1:])


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("seq_lengths.pkl", [4, 1], r"actions.pth: its shape is \[3, 6, 2\], .* 2 episodes"),
        ("seq_lengths.pkl", [4, 1, 7], "up to 7 steps"),
        ("seq_lengths.pkl", [4, -1, 6], "not a list of lengths"),
        ("seq_lengths.pkl", [4, 1.5, 6], "not a list of lengths"),
        ("seq_lengths.pkl", {"n": 3}, "it holds a dict"),
        ("seq_lengths.pkl", print, "not allowed"),
        ("shapes.pkl", ["T"], "shapes.pkl: it has 1 entries for 3 episodes"),
    ],
)
def test_files_that_disagree_are_refused(folder, path, name, value, cause):
    (folder / name).write_bytes(pickle.dumps(value))
    with pytest.raises(SourceError, match=cause):
        epistore.ingest(folder, path)


@pytest.mark.parametrize("size", [(2, 2), (6, 4)])
def test_tiny_frames_with_channels_first(folder, path, size):
    frames = torch.randint(256, (6, 3, *size), dtype=torch.uint8)
    for file in (folder / "obses").iterdir():
        torch.save(frames, file)
    found = epistore.ingest(folder, path).read(2)["frames/obses"]
    assert_same(found, frames.permute(0, 2, 3, 1).numpy())


def test_lengths_as_a_column(folder, path, episodes):
    (folder / "seq_lengths.pkl").write_bytes(pickle.dumps(np.array(LENGTHS)[:, None]))
    assert_has(epistore.ingest(folder, path), episodes)


@pytest.mark.parametrize("damage", ["missing", "junk", "short"])
def test_dropped_files_may_be_in_any_state(folder, path, episodes, damage):
    for name in ("abs_actions.pth", "obses/episode_000.pth"):
        (folder / name).unlink()
        if damage == "junk":
            (folder / name).write_bytes(b"junk")
        if damage == "short":
            save(np.zeros(2), folder / name)
    store = epistore.ingest(folder, path, drop=["actions", "frames"])
    assert_has(store, [{"states": episode["states"]} for episode in episodes])
