"""Findings, on simulated demonstrations with one fault of each kind, and acting on them."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import epistore
from epistore.cli.app import app
from epistore.inspection.checks import cohort
from epistore.inspection.finding import KINDS
from epistore.inspection.of_store import StoreInspection
from tests.inspection.demos import TASK, demo, late, spoilt_demos


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def kinds_of(data):
    return {(found["episode"], found["kind"]) for found in epistore.info(data)["findings"]}


def without_cameras(episodes):
    for episode in episodes:
        del episode["frames/top"], episode["frames/side"]
    return episodes


@pytest.fixture(scope="module")
def spoilt(tmp_path_factory):
    """The episodes, their faults, their store and its findings."""
    episodes, faults = spoilt_demos()
    store = epistore.ingest(episodes, tmp_path_factory.mktemp("demos") / "s.zarr", codec="raw")
    return episodes, faults, store, epistore.info(store)["findings"]


@pytest.fixture
def copy(spoilt, path):
    return shutil.copytree(spoilt[2].path, path)


def assert_all_found(findings, faults, slack):
    assert {found["episode"] for found in findings} == set(faults)
    for episode, (kind, start, stop, field, names) in faults.items():
        (found,) = (
            f for f in findings if (f["episode"], f["kind"], f["field"]) == (episode, kind, field)
        )
        # A state settles gradually, so the edges of a rest are not sharp.
        near = pytest.approx((start, stop), abs=2 if kind == "idle" else slack)
        assert (kind, (found["start"], found["stop"])) == (kind, near)
        assert names is None or found["names"] == names


def test_each_fault_is_found_at_its_steps_and_sound_episodes_have_none(spoilt):
    _, faults, store, findings = spoilt
    assert_all_found(findings, faults, slack=0)
    assert [found["id"] for found in findings] == [store.ids[f["episode"]] for f in findings]
    severities = [found["severity"] for found in findings]
    assert severities == sorted(severities, reverse=True)
    assert set(KINDS) - {f["kind"] for f in findings} == {"incomplete", "duplicate", "split_leak"}


def test_faults_are_found_through_lossy_video(spoilt, path):
    episodes, faults, *_ = spoilt
    store = epistore.ingest(episodes, path, codec="h264", workers=1)
    assert_all_found(epistore.info(store)["findings"], faults, slack=1)


def test_a_source_has_the_findings_of_its_store(spoilt):
    episodes, _, _, findings = spoilt
    assert epistore.info(episodes)["findings"] == [found | {"id": None} for found in findings]


def test_python_gives_the_document_of_the_command(spoilt):
    store = spoilt[2]
    document = json.loads(run("info", store.path, "--json", "--episodes"))
    assert epistore.info(store.path, episodes=True) == document


def test_a_view_is_checked_by_itself(spoilt):
    view = spoilt[2].select([*range(30, 50), 3, 30])
    found = [(f["episode"], f["id"], f["kind"]) for f in epistore.info(view)["findings"]]
    assert found == [(20, spoilt[2].ids[3], "spike"), (21, spoilt[2].ids[30], "duplicate")]


def test_findings_come_as_they_are_made(spoilt):
    _, _, store, findings = spoilt
    updates = list(StoreInspection(store, everything=True).run())
    shares = [share for share, _ in updates]
    assert (shares, shares[-1]) == (sorted(shares), 1)
    assert len(updates) > 2 * len(store)
    assert "spike" in {found.kind for share, new in updates if share < 0.1 for found in new}
    assert sum(len(new) for _, new in updates) == len(findings)


def test_many_cohorts_find_what_one_does(path, monkeypatch):
    episodes = without_cameras([demo(number) for number in range(61)])
    for number in (0, 33, 60):
        episodes[number]["actions"][50, 0] += 2
    monkeypatch.setattr(cohort, "_MAX_EPISODES", 15)
    for data in (episodes, epistore.ingest(episodes, path)):
        assert kinds_of(data) == {(0, "spike"), (33, "spike"), (60, "spike")}


@pytest.mark.parametrize("attrs", [{"task": "stack all five"}, {"robot_type": "slow"}])
def test_peers_are_those_of_one_task_and_robot(attrs):
    episodes = without_cameras([demo(n, 300 if n >= 30 else None) for n in range(39)])
    for episode in episodes[31:]:
        episode.attrs.update(attrs)
    assert kinds_of(episodes) == {(30, "long")}


def test_one_episode_is_held_against_itself():
    episode = demo(0, 200, np.r_[[0] * 60, :200])
    episode["actions"][150, 0] += 1.5
    episode["frames/top"][200:220] = episode["frames/top"][199]
    assert kinds_of([episode]) == {(0, "idle"), (0, "spike"), (0, "frozen")}


@pytest.mark.parametrize(("wait", "is_long"), [(12, False), (30, True), (150, True)])
def test_a_long_wait_is_masked_though_every_episode_has_it(path, wait, is_long):
    steps = np.r_[[0] * wait, :100, [99] * wait]
    epistore.ingest(without_cameras([demo(n, 100, steps) for n in range(12)]), path)
    run("edit", path, "--mask", "idle")
    store = epistore.open(path)
    assert len(store) == 12
    for number in range(12):
        kept = np.flatnonzero(store.read(number)["masks"])
        ends = (wait, wait + 101) if is_long else (0, len(steps) - 1)
        assert (kept[0], kept[-1]) == pytest.approx(ends, abs=4)
        assert len(kept) == kept[-1] + 1 - kept[0]


def test_a_steady_action_without_a_state_may_be_a_velocity():
    steps = np.r_[[0] * 30, :100]
    assert kinds_of([{"actions": demo(n, 100, steps)["actions"]} for n in range(12)]) == set()


def test_a_camera_that_lags_velocities_is_found_without_a_state():
    episodes = []
    for number in range(10):
        whole = demo(number)
        velocities = np.diff(whole["observations/state"][:, :2], axis=0)
        frames = late(whole["frames/top"][:-1], 2 * (number == 4))
        episodes.append({"actions": velocities, "frames/top": frames})
    assert kinds_of(episodes) == {(4, "camera_lag")}


def test_an_action_may_glide_to_its_limit_and_stay_a_little():
    episodes = [{"actions": demo(n, 100)["actions"]} for n in range(12)]
    for episode in episodes:
        episode["actions"][:, 0] = np.linspace(0, 1, 100)
    episodes[2]["actions"][:, 0] = np.linspace(0, 1.1, 100).clip(0, 1)
    episodes[5]["actions"][:, 0] = np.linspace(0, 1.5, 100).clip(0, 1)
    assert kinds_of(episodes) == {(5, "stuck")}


def test_wrapping_angles_a_trembling_arm_and_a_clock_in_nanoseconds_are_no_faults():
    episodes, random = without_cameras([demo(n) for n in range(20)]), np.random.default_rng(0)
    for number, episode in enumerate(episodes):
        steps = np.arange(len(episode["actions"]))
        heading = (2.5 if number == 3 else 0) + np.sin(steps / 9 + number)
        episode["observations/heading"] = (heading + np.pi) % (2 * np.pi) - np.pi
        unused = random.normal(0, 1e-5, len(steps)) + 1e-3 * (steps == 50) * (number == 4)
        episode["observations/arms"] = np.c_[episode["observations/state"][:, 0], unused]
        episode["timestamp"] = 1_700_000_000 * 10**9 + steps * 100
    assert kinds_of(episodes) == set()


@pytest.mark.parametrize(
    ("tasks", "expected"),
    [
        ([TASK] * 9 + [None], "missing_task"),
        ([TASK] * 5 + ["Put the block in the bowl. "], "odd_task"),
        ([f"fetch box {letter}" for letter in "abcde"] + ["test2"], "odd_task"),
        ([f"fetch box {letter}" for letter in "abcde"] + ["fetch the cafÃ©"], "odd_task"),
        ([f"fetch box {letter}" for letter in "abcde"] + ["把方块放进碗里"], None),
        ([TASK] * 6 + ["put the block on the plate"] * 3, None),
        ([None] * 9 + [TASK], None),
        (["task 1"] * 5 + ["task 2"], None),
    ],
)
def test_task_texts(tasks, expected):
    episodes = [epistore.Episode({"x": np.full(2, n)}, {"task": t}) for n, t in enumerate(tasks)]
    assert kinds_of(episodes) == ({(len(tasks) - 1, expected)} if expected else set())


def test_odd_shapes_of_data_are_checked_without_an_error():
    random = np.random.default_rng(0)
    for _ in range(40):
        episodes, longest = [], random.choice([1, 2, 6, 40])
        scale, dtype = random.choice([0, 1e-40, 1, 1e300]), random.choice(["f2", "f8"])
        for _ in range(random.choice([1, 9])):
            length = random.integers(1, longest + 1)
            with np.errstate(over="ignore"):
                values = (random.normal(size=(length, 5)).cumsum(0) * scale).astype(dtype)
            values[random.random(values.shape) < random.choice([0, 0.01, 1])] = np.nan
            frames = random.integers(0, random.choice([1, 256]), (length, 32, 33, 3), np.uint8)
            fields = {"actions": values[:, :2], "observations": values[:, 2:4]}
            fields |= {"frames/a": frames, "frames/b": frames, "timestamp": values[:, 4]}
            episodes.append(fields | {"masks": random.random(length) < random.choice([0, 0.8, 1])})
        report = json.loads(json.dumps(epistore.info(episodes), allow_nan=False))
        for found in report["findings"]:
            assert 0 <= found["start"] < found["stop"] <= len(episodes[found["episode"]]["masks"])
            assert 0 < found["severity"] <= 1


def test_masking_by_kind_masks_those_steps_and_can_be_undone(spoilt, copy):
    _, _, before, findings = spoilt
    expected = [np.ones(length, bool) for length in before.seq_lengths]
    for found in findings:
        if found["kind"] in ("idle", "spike", "frozen"):
            expected[found["episode"]][found["start"] : found["stop"]] = False
    count = sum(np.count_nonzero(~masks) for masks in expected)
    changed = sum(not masks.all() for masks in expected)
    plan = run("edit", copy, "--mask", "idle,spike", "--mask", "frozen", "--dry-run")
    assert re.search(r"mask +episode 3 +steps 40:41 +actions \(y\) leaps", plan)
    assert f"{count} of {before.seq_lengths.sum():,} steps in {changed} episodes" in plan
    assert epistore.open(copy).fingerprint == before.fingerprint
    said = run("edit", copy, "--mask", "idle,spike", "--mask", "frozen")
    assert said.startswith(plan.removesuffix("Nothing was changed.\n"))
    store = epistore.open(copy)
    for number, masks in enumerate(expected):
        np.testing.assert_array_equal(store.read(number, fields=())["masks"], masks)
    assert not {episode for episode, _ in kinds_of(store)} & {0, 1, 2, 3, 9}
    run("edit", copy, "--label", "3:masks:40:41=true")
    assert (3, "spike") in kinds_of(copy)


def test_rejecting_by_kind(copy):
    said = run("edit", copy, "--reject", "short,cameras_swapped")
    assert "To reject as short, cameras_swapped: 2 of 80 episodes." in said
    assert epistore.open(copy).select(rejected=True).indices.tolist() == [12, 15]
    assert run("edit", copy, "--reject", "short").endswith("Nothing was changed.\n")


def test_rejecting_duplicates_keeps_one_copy(path):
    epistore.ingest(without_cameras([demo(number) for number in (0, 1, 0, 0, 1)]), path)
    epistore.edit(path, attrs={1: {"rejected": True}})
    run("edit", path, "--reject", "duplicate")
    assert epistore.open(path).select(rejected=False).indices.tolist() == [0, 4]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--mask", "idel"], "Did you mean 'idle'"),
        (["--mask", "short"], "Use --reject short"),
        (["--mask", "black"], "nothing to train on.*--drop-field"),
        (["--reject", "black"], "nothing to train on"),
        (["--dry-run", "--fps", "5"], "for --mask and --reject alone"),
    ],
)
def test_remedies_that_are_refused(path, arguments, message):
    episodes = [demo(number, 20) for number in range(2)]
    for episode in episodes:
        episode["frames/side"][:] = 0
    before = epistore.ingest(episodes, path).fingerprint
    with pytest.raises(epistore.EpistoreError, match=message):
        run("edit", path, *arguments)
    assert epistore.open(path).fingerprint == before


def test_the_manual_has_every_kind_and_key(spoilt):
    page = (Path(__file__).parents[2] / "docs" / "checks.md").read_text()
    assert [word for word in (*KINDS, *spoilt[3][0]) if f"`{word}`" not in page] == []


def test_few_real_demonstrations_get_a_finding(samples, path):
    store = epistore.ingest(samples / "dp_zarr" / "pusht_cchi_v7", path, drop="frames", workers=1)
    found = kinds_of(store)
    assert {kind for _, kind in found} == {"jump", "short"}  # flicks of the mouse, and 49 steps
    assert len(found) <= 0.05 * len(store)


def reaching(seed, level=None):
    """A hand goes to a random target, and its unnamed gripper closes. `level` is its way in y."""
    hand, target = np.random.default_rng(seed).uniform(6, 58, (2, 2))
    target[1] = target[1] if level is None else hand[1] + level
    steps = np.arange(41)
    places = np.c_[target + (hand - target) * 0.9 ** steps[:, None], (steps - 15).clip(0, 10) * 3]
    return {"observations": np.float32(places[:-1, :2]), "actions": np.float32(places[1:])}


@pytest.mark.parametrize("count", [20, 60, 600])
def test_a_hand_that_starts_level_with_its_target_is_no_fault_but_a_weak_gripper_is(count):
    episodes = [reaching(0, level=0.1), *map(reaching, range(1, count))]
    episodes[3]["actions"][:, 2] /= 100
    episodes[5]["actions"][:, 0] = episodes[5]["actions"][0, 0]  # a dead axis of the controller
    findings = epistore.info(episodes)["findings"]
    unmoved = [(f["episode"], f["dimensions"]) for f in findings if f["kind"] == "never_moves"]
    assert unmoved == [(3, [2]), (5, [0])]


def test_a_spike_that_is_only_partly_undone_is_not_also_a_jump():
    episodes = [reaching(seed) for seed in range(20)]
    episodes[7]["actions"][20:, 0] += 18 * 0.9 ** np.arange(20)
    episodes[7]["actions"][20, 0] += 22
    [found] = (f for f in epistore.info(episodes)["findings"] if f["kind"] in ("spike", "jump"))
    assert (found["episode"], found["kind"], found["start"], found["stop"]) == (7, "spike", 20, 21)
    assert float(re.search(r"leaps by (\S+)", found["message"])[1]) == pytest.approx(40, abs=1)
