import zipfile
from pathlib import Path

import numpy as np
import pytest

import epistore
from epistore.core.errors import SourceError
from tests.expected import Expected, assert_holds, assert_same
from tests.sources.builders.episode_npz import build


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "episodes").mkdir()
    return tmp_path / "episodes"


def dreamer_rows(rows, terminal=False, start=0):
    numbers = np.arange(start, start + rows, dtype=np.float32)
    first, last = np.arange(rows) == 0, np.arange(rows) == rows - 1
    return {
        "image": np.broadcast_to(numbers[:, None, None, None], (rows, 8, 8, 3)).astype(np.uint8),
        "height": numbers + 0.5,
        "action": np.stack([numbers, -numbers], axis=1) * ~first[:, None],
        "reward": numbers * 10 * ~first,
        "log_hits": numbers * 2,
        "is_first": first,
        "is_last": last,
        "is_terminal": last & terminal,
    }


def dreamer_episode(rows, actions, **attrs):
    fields = {
        "frames/image": rows["image"][:-1],
        "observations/height": rows["height"][:-1],
        "actions": actions,
        "rewards": rows["reward"][1:],
        "log_hits": rows["log_hits"][1:],
        "terminated": rows["is_terminal"][1:],
        "truncated": (rows["is_last"] & ~rows["is_terminal"])[1:],
    }
    final = {"frames/image": rows["image"][-1], "observations/height": rows["height"][-1]}
    return Expected(fields, final, {"incomplete": None, **attrs})


def test_dreamer_whatever_the_number_in_the_name(folder, path):
    files = [dreamer_rows(5), dreamer_rows(3, terminal=True), dreamer_rows(4)]
    files[2]["is_last"][-1] = False
    for number, rows in enumerate(files):
        np.savez_compressed(folder / f"20220101T00000{number}-0a1b2c-999.npz", **rows)
    episodes = [dreamer_episode(rows, rows["action"][1:]) for rows in files]
    episodes[2].attrs["incomplete"] = True
    assert_holds(epistore.ingest(folder, path), episodes)


def test_exorl(folder, path):
    observation, physics, action = np.random.default_rng(0).random((3, 6, 2))
    action[0] = 0
    arrays = {"observation": observation, "action": action, "physics": physics}
    np.savez(folder / "episode_0_5.npz", **arrays, reward=action[:, :1], discount=np.ones((6, 1)))
    store = epistore.ingest(folder, path)
    assert_same(store.read(0)["actions"], action[1:])
    for name, rows in (("observations", observation), ("physics", physics)):
        assert_same(store.read(0)[name], rows[:-1])
        assert_same(store.final(0)[name], rows[-1])


def test_a_first_action_that_is_not_zero_needs_the_option(folder, tmp_path):
    rows = np.arange(1.0, 5)
    np.savez(folder / "20240514T162803_0_3.npz", observation=rows, action=rows, reward=rows)
    with pytest.raises(SourceError, match="0_3.npz.*reset_row"):
        epistore.ingest(folder, tmp_path / "a")
    for answer, actions in (("true", rows[1:]), ("false", rows)):
        store = epistore.ingest(folder, tmp_path / answer, options={"reset_row": answer})
        assert_same(store.read(0)["actions"], actions)


def write_chunks(folder, links):
    """Three episodes of 5, 8 and 3 rows, in chunks of 4. A link is (chunk, id, successor, rows)."""
    episodes = [dreamer_rows(5), dreamer_rows(8, True, start=5), dreamer_rows(3, start=13)]
    for rows in episodes:
        rows["action"] = np.roll(rows["action"], -1, axis=0)
    stream = {key: np.concatenate([rows[key] for rows in episodes]) for key in episodes[0]}
    for chunk, own, successor, length in links:
        rows = {key: values[4 * chunk :][:length] for key, values in stream.items()}
        np.savez_compressed(folder / f"20240101T000000F1-{own}-{successor}-{length}.npz", **rows)
    return episodes


def test_dreamer_v3_chunks_are_chained_by_successor(folder, path):
    links = [
        (0, "z", "b", 4),
        (1, "b", "000", 2),
        (1, "b", "y", 4),
        (2, "y", "a", 4),
        (3, "a", "000", 4),
    ]
    episodes = [dreamer_episode(rows, rows["action"][:-1]) for rows in write_chunks(folder, links)]
    assert_holds(epistore.ingest(folder, path), episodes)


def test_a_gap_between_chunks_is_never_bridged(folder, path):
    write_chunks(folder, [(0, "a", "b", 4), (2, "c", "d", 4), (3, "d", "000", 4)])
    store = epistore.ingest(folder, path)
    assert store.seq_lengths.tolist() == [3, 4, 2]
    assert [store.attrs(i).get("incomplete") for i in range(3)] == [True, True, None]


def test_il_datasets_with_flattened_actions(folder, path):
    episodes = []
    for number, length in ((2, 3), (10, 1)):
        obs, actions = np.random.default_rng(number).random((2, length, 2))
        rewards = np.ones(length)
        arrays = {"obs": obs, "actions": actions.ravel(), "rewards": rewards}
        np.savez(folder / f"{number}.npz", **arrays, episode_returns=[rewards.sum()])
        fields = {"observations": obs, "actions": actions, "rewards": rewards}
        episodes.append(Expected(fields, attrs={"episode_returns": length}))
    assert_holds(epistore.ingest(folder, path), episodes)


def test_one_more_observation_text_and_other_memory_layouts(folder, path):
    states = np.arange(8.0).reshape(4, 2)
    odd = np.asfortranarray(states.astype(">f8"))
    np.savez(folder / "0.npz", states=odd, actions=[1, 2, 3], said=["a", "b", "é"], task="push")
    fields = {"observations": states[:3], "actions": np.array([1, 2, 3]), "said": ["a", "b", "é"]}
    expected = Expected(fields, {"observations": states[3]}, {"task": "push"})
    assert_holds(epistore.ingest(folder, path), [expected])


@pytest.mark.parametrize(("key", "flags"), [("dones", [0, 1, 0, 1]), ("is_first", [1, 0, 1, 0])])
def test_several_episodes_are_not_taken_for_one(folder, path, key, flags):
    np.savez(folder / "0.npz", obs=np.ones(2), actions=np.ones(2), **{key: flags[:2]})
    np.savez(folder / "1.npz", obs=np.ones(4), actions=np.ones(4), **{key: flags})
    assert epistore.ingest(folder, path).seq_lengths.tolist() == [2, 2, 2]


def test_plain_files_get_one_note_on_episodes_and_one_on_names(folder, path, caplog):
    for number in range(2):
        np.savez(folder / f"{number}.npz", state=np.eye(4), action=np.eye(4), reward=np.ones(4))
    assert epistore.ingest(folder, path).seq_lengths.tolist() == [4, 4]
    assert caplog.text.count("each file is one episode") == 1
    assert caplog.text.count("stored under other names") == 1
    assert "action as actions, state as observations, reward as rewards" in caplog.text


def test_stray_files_change_nothing(folder, path):
    episodes = build(folder)
    np.savez(folder / "stats.npz", mean=np.ones(3), action=np.ones(3))
    (folder / "junk.npz").write_text("not a zip")
    assert_holds(epistore.ingest(folder, path), episodes)


@pytest.mark.parametrize("damage", ["empty", "flipped bit", "short action"])
def test_a_bad_file_is_named_and_can_be_skipped(folder, path, damage):
    episodes = build(folder)
    victim = next(folder.glob("*_9_*"))
    data = bytearray(victim.read_bytes())
    data[5000] ^= 1
    if damage == "short action":
        arrays = dict(np.load(victim))
        np.savez(victim, **arrays | {"action": arrays["action"][1:]})
    else:
        victim.write_bytes(b"" if damage == "empty" else data)
    with pytest.raises(SourceError, match=f"{victim.name}.*--skip-bad"):
        epistore.ingest(folder, path)
    assert_holds(epistore.ingest(folder, path, skip_bad=True), episodes[::2])


class Trap:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return Path.touch, (self.marker,)


def test_pickles_never_run(folder, path):
    trap = Trap(folder / "ran")
    np.savez(folder / "0.npz", obs=[1.0, 2], actions=[1, 2], infos=[trap, trap], config=trap)
    with pytest.raises(SourceError, match="infos: the pickle asks for .*not allowed.*--drop"):
        epistore.ingest(folder, path)
    assert len(epistore.ingest(folder, path, drop="infos")) == 1
    assert not (folder / "ran").exists()


def test_a_header_that_claims_more_than_there_is(folder, path):
    with zipfile.ZipFile(folder / "0.npz", "w") as archive:
        for key in ("obs", "actions"):
            with archive.open(f"{key}.npy", "w") as member:
                header = {"descr": "<f8", "fortran_order": False, "shape": (2**40,)}
                np.lib.format.write_array_header_1_0(member, header)
    with pytest.raises(SourceError, match="0.npz, obs.*do not hold"):
        epistore.ingest(folder, path)


def test_a_first_action_of_zero_that_was_rewarded_is_no_reset(folder, path):
    file = folder / "20240514T162803_0_2.npz"
    np.savez(file, observation=np.ones((3, 4)), action=[0, 1, 0], reward=np.ones(3))
    with pytest.raises(SourceError, match="the reward in row 0 is not zero.*reset_row"):
        epistore.ingest(folder, path)


@pytest.mark.parametrize("error", [0, 1])
def test_next_observations_are_final_only_if_all_files_repeat(folder, path, error):
    rows, episodes = np.arange(8.0).reshape(4, 2), []
    for number, nexts in enumerate((rows[1:], rows[1:] + error)):
        np.savez(folder / f"{number}.npz", obs=rows[:-1], actions=-rows[1:], next_obs=nexts)
        fields = {"observations": rows[:-1], "actions": -rows[1:]}
        whole = Expected(fields | {"next/observations": nexts})
        episodes.append(whole if error else Expected(fields, {"observations": rows[-1]}))
    assert_holds(epistore.ingest(folder, path), episodes)


def test_the_unwritten_rows_of_an_unfinished_chunk_are_no_steps(folder, path):
    rows = dreamer_rows(3)
    padded = {key: np.concatenate([values, np.zeros_like(values)]) for key, values in rows.items()}
    np.savez_compressed(folder / "20230101T000000F1-a-0000-3.npz", **padded)
    assert_holds(epistore.ingest(folder, path), [dreamer_episode(rows, rows["action"][:-1])])
