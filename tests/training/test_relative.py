"""Relative actions against plain loops, and poses against SciPy."""

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import epistore
from epistore import Relative
from epistore.sampling.rotations import FORMS
from tests.stores import python, write

PAIR = {"actions": "state"}


def robot(path, actions="abc", state="abc"):
    random = np.random.default_rng(0)
    names = {"actions": list(actions), "state": list(state)}
    with epistore.Writer(path) as writer:
        for length in (6, 9):
            fields = {"actions": random.normal(size=(length, len(actions))).astype("f4")}
            fields["state"] = random.normal(size=(length, len(state)))
            writer.add(epistore.Episode(fields | {"masks": np.arange(length) != 2}, names=names))
    return epistore.open(path)


@pytest.mark.parametrize(
    ("options", "pairs"),
    [
        ({"dims": range(2)}, {0: 3, 1: 1}),
        ({"dims": range(2), "reference_dims": range(2)}, {0: 0, 1: 1}),
        ({"dims": ["c", "a"]}, {2: 0, 0: 3}),
        ({"reference_dims": [1, "x", 0]}, {0: 1, 1: 2, 2: 0}),
    ],
)
def test_joints_are_less_the_last_step_of_their_reference(path, tmp_path, options, pairs):
    store, relative = robot(path, state="cbxa"), Relative(PAIR, **options)
    plain = store.windows({"actions": 4, "state": [-1, 0]}, pad="edge")
    batch, expected = plain.map(relative)[:], plain[:]
    for row, (number, step) in enumerate(zip(batch["episode"], batch["step"], strict=True)):
        for own, other in pairs.items():
            expected["actions"][row, :, own] -= store.read(number)["state"][step, [other]]
        expected["masks/actions"][row] &= step != 2
    np.testing.assert_equal(batch, expected)

    relative.save(tmp_path / "relative.json")
    loaded, absolute = Relative.load(tmp_path / "relative.json"), plain[:]["actions"]
    chunk, state = batch["actions"], batch["state"]
    for given, wanted in [
        (batch, absolute),
        ({key: torch.from_numpy(values) for key, values in batch.items()}, absolute),
        ({"actions": chunk, "state": state[:, -1]}, absolute),
        ({"actions": chunk[7], "state": state[7]}, absolute[7]),
        ({"actions": chunk[7], "state": state[7, -1].tolist()}, absolute[7]),
    ]:
        found = loaded.invert(given)["actions"]
        assert (type(found), found.dtype) == (type(given["actions"]), given["actions"].dtype)
        np.testing.assert_allclose(found, wanted, atol=1e-6)
    with pytest.raises(epistore.EpistoreError, match="may be samples or steps"):
        loaded.invert({"actions": chunk[7, :2], "state": state[7]})


@pytest.mark.parametrize(
    ("offsets", "taken"), [(4, 0), ([0, -1], 0), ([-3, -1, 2], -1), ([[-1, 0], [1, 2]], 0)]
)
def test_the_reference_is_the_anchor_or_the_last_step_before_it(path, tmp_path, offsets, taken):
    states = np.arange(10.0)[:, None] ** 2
    store, relative = write(path, [{"state": states, "actions": states + 1}]), Relative(PAIR)
    plain = store.windows({"state": offsets, "actions": 3}, pad="edge")
    batch, absolute = plain.map(relative)[:], plain[:]
    for t in range(10):
        expected = absolute["actions"][t] - states[max(0, t + taken)]
        np.testing.assert_equal(batch["actions"][t], expected)
        is_real = absolute["masks/actions"][t] & (t + taken >= 0)
        np.testing.assert_equal(batch["masks/actions"][t], is_real)
    relative.for_fields(store.fields).save(tmp_path / "relative.json")
    loaded = Relative.load(tmp_path / "relative.json")
    np.testing.assert_equal(loaded.invert(batch)["actions"], absolute["actions"])
    one = {"actions": batch["actions"][5], "state": states[5 + taken]}
    np.testing.assert_equal(loaded.invert(one)["actions"], absolute["actions"][5])


def test_the_anchor_is_found_after_a_map_a_rename_and_a_mix(path):
    def joined(batch):
        return batch | {"both": np.concatenate([batch["arm"], -batch["arm"]], axis=-1)}

    arm = np.arange(6.0)[:, None]
    store = write(path, [{"arm": arm, "actions": np.hstack([arm + 1, 2 - arm])}])
    windows = store.windows({"arm": [-1, 0, 1], "actions": 1}).map(joined).rename({"both": "state"})
    assert windows.fields["state"].offsets == (-1, 0, 1)
    for served in (windows, epistore.mix({"a": windows, "b": windows})):
        assert (served.map(Relative(PAIR))[:]["actions"] == [1, 2]).all()


def test_a_reference_without_a_known_step_up_to_the_anchor_is_refused(path):
    store = robot(path)
    picked = store.windows(4).map(lambda batch: batch | {"state": batch["state"][:, 2:]})
    for windows, message in [
        (store.windows({"state": [1, 2], "actions": 2}), "comes after the anchor"),
        (store.windows(4, align="right"), "not known which of its 4 rows"),
        (picked, "not known which of its 2 rows"),
    ]:
        with pytest.raises(epistore.EpistoreError, match=message):
            windows.map(Relative(PAIR))
    store.windows(range(-3, 1), align="right").map(Relative(PAIR))


@pytest.mark.parametrize("dims", [None, [0, 1], ["a", "b"]])
def test_dimensions_of_other_names_are_paired_only_on_request(path, dims):
    windows = robot(path, state="axy").windows(1)
    with pytest.raises(epistore.EpistoreError, match=r"has the name 'b'.*reference_dims="):
        windows.map(Relative(PAIR, dims))
    count = len(dims or "abc")
    moved = windows.map(Relative(PAIR, dims, reference_dims=range(count)))[0]["actions"]
    expected = windows[0]["actions"] - windows[0]["state"]
    np.testing.assert_allclose(moved[:, :count], expected[:, :count], atol=1e-6)


def test_renamed_windows_give_the_fields_for_their_robot(path):
    store, relative = robot(path, "cab", "cab"), Relative({"actions": "joints"}, ["a"])
    with pytest.raises(epistore.EpistoreError, match="`fields` of the renamed windows"):
        relative.for_fields(store.fields)
    own = relative.for_fields(store.windows(2).rename({"state": "joints"}).fields)
    assert own({"actions": np.ones(3), "joints": np.ones(3)})["actions"].tolist() == [1, 0, 1]


def test_names_are_looked_up_for_each_source(tmp_path):
    stores = [robot(tmp_path / names, names, names) for names in ("abc", "cab")]
    relative = Relative(PAIR, dims=["a"])
    with pytest.raises(epistore.EpistoreError, match="not known yet"):
        relative(stores[0].read(0))
    for dimension, store in enumerate(stores):
        moved = store.windows(2).map(relative)[0]["actions"] != store.windows(2)[0]["actions"]
        assert np.flatnonzero(moved[0]).tolist() == [dimension]
    with pytest.raises(epistore.EpistoreError, match=r"elsewhere in each source.*for_fields"):
        relative.save(tmp_path / "relative.json")
    ones = {"actions": np.ones(3), "state": np.ones(3)}
    assert relative.for_fields(stores[1].fields)(ones)["actions"].tolist() == [1, 0, 1]


def test_each_action_of_a_transition_is_relative_to_its_own_observation(path):
    values = np.array([[1], [2], [4]], np.uint8)
    store = write(path, [{"actions": values, "observations": 3 * values}])
    relative = Relative({"actions": "observations"})
    batch = store.transitions(next_actions=True).map(relative, ["actions", "observations"])[:2]
    assert (batch["actions"].tolist(), batch["next/actions"].tolist()) == (
        [[-2], [-4]],
        [[-4], [-8]],
    )


def encoded(rotation, form):
    kind, _, order = form.partition("_")
    if kind == "euler":
        return rotation.as_euler(order)
    if kind == "quaternion":
        return np.roll(rotation.as_quat(canonical=True), order == "wxyz", axis=-1)
    return rotation.as_rotvec() if order == "vector" else rotation.as_matrix()[:, :2].reshape(-1, 6)


def decoded(values, form):
    kind, _, order = form.partition("_")
    if kind == "euler":
        return Rotation.from_euler(order, values)
    if kind == "quaternion":
        return Rotation.from_quat(np.roll(values, -(order == "wxyz"), axis=-1))
    if order == "vector":
        return Rotation.from_rotvec(values)
    rows = [values[:, :3], values[:, 3:], np.cross(values[:, :3], values[:, 3:])]
    return Rotation.from_matrix(np.stack(rows, axis=1))


@pytest.mark.parametrize("form", FORMS)
def test_poses_are_in_the_frame_of_their_reference(path, form):
    random, rotations = np.random.default_rng(0), Rotation.random(60, random_state=0)
    positions, gripper = random.normal(size=(60, 3)), random.normal(size=(60, 1))
    signs = random.choice([-1, 1], (60, 1)) if "quaternion" in form else 1
    poses = np.hstack([gripper, positions, signs * encoded(rotations, form)])
    store = write(path, [{"actions": poses[:30], "state": poses[30:]}])
    relative = Relative(PAIR, dims=range(1, poses.shape[1]), pose=form)
    batch = store.windows({"actions": 3, "state": [0]}).map(relative)[:]
    assert np.isfinite(batch["actions"]).all()  # also where zeros pad
    back = relative.invert(batch)["actions"]
    for step in range(28):
        chunk, turn = slice(step, step + 3), rotations[30 + step].inv()
        moved = turn.apply(positions[chunk] - positions[30 + step])
        expected = np.hstack([gripper[chunk], moved, encoded(turn * rotations[chunk], form)])
        np.testing.assert_allclose(batch["actions"][step], expected, atol=1e-9)
        np.testing.assert_allclose(back[step, :, :4], poses[chunk, :4], atol=1e-9)
        errors = decoded(back[step, :, 4:], form) * rotations[chunk].inv()
        assert errors.magnitude().max() < 1e-9


@pytest.mark.parametrize("form", FORMS)
def test_half_turns_and_gimbal_lock_keep_their_rotation(form):
    special = Rotation.create_group("O")
    values = FORMS[form].from_quaternion(special.as_quat())
    assert (decoded(values, form) * special.inv()).magnitude().max() < 1e-7
    again = Rotation.from_quat(FORMS[form].to_quaternion(values))
    assert (again * special.inv()).magnitude().max() < 1e-7


def test_two_arms_and_a_reference_that_is_relative_itself(path):
    poses = np.random.default_rng(0).uniform(-1, 1, (2, 8, 12))
    windows = write(path, [{"actions": poses[0], "state": poses[1]}]).windows([-1, 0], pad=None)
    both = Relative(PAIR | {"state": "state"}, pose="rotation_vector")
    batch, expected = windows.map(both)[:], windows[:]
    for arm in (range(6), range(6, 12)):
        expected = Relative(PAIR, arm, pose="rotation_vector")(expected)
    np.testing.assert_allclose(batch["actions"], expected["actions"])
    np.testing.assert_allclose(batch["state"][:, -1], 0, atol=1e-12)
    back = both.invert(batch)
    assert back.keys() == windows[0].keys()
    for key in ("actions", "state"):
        np.testing.assert_allclose(back[key], windows[:][key])


def test_the_robot_needs_only_two_json_files_and_numpy(path, tmp_path):
    plain, relative = robot(path).windows({"actions": 4, "state": [0]}), Relative(PAIR, ["a", "b"])
    windows = plain.map(relative)
    normalize = epistore.Normalizer.fit(windows, dict.fromkeys(["actions", "state"], "quantile"))
    relative.save(tmp_path / "relative.json")
    normalize.save(tmp_path / "normalizer.json")
    script = f"""
import sys, epistore
predicted = {{"actions": {windows.map(normalize)[0]["actions"].tolist()}}}
actions = epistore.Normalizer.load(sys.argv[1] + "/normalizer.json").invert(predicted)
relative = epistore.Relative.load(sys.argv[1] + "/relative.json")
print(*relative.invert(actions | {{"state": {plain[0]["state"][0].tolist()}}})["actions"].flat)
assert not {{"torch", "scipy"}} & set(sys.modules)
"""
    found = np.array(python(script, tmp_path).split(), float)
    np.testing.assert_allclose(found, plain[0]["actions"].reshape(-1), atol=1e-6)


def test_what_would_be_silently_wrong_is_refused(tmp_path):
    narrow, wide = robot(tmp_path / "a", state="cab"), robot(tmp_path / "b", "abcdefg", "abcdefgh")
    normalize = epistore.Normalizer.fit(wide, {"state": "zscore"})
    mixed = epistore.mix({"a": narrow.windows(2), "b": robot(tmp_path / "c", "a").windows(2)})
    scalars = write(tmp_path / "d", [{"actions": np.ones(4), "state": np.ones(4)}]).windows(2)
    flipped = wide.windows(2).map(lambda batch: batch | {"actions": batch["actions"][..., ::-1]})
    for windows, options, message in [
        (narrow.windows(2), {}, "in another order"),
        (wide.windows(2), {}, "7 dimensions of 'actions' do not pair with 8"),
        (wide.windows(2), {"dims": [7]}, "'actions' has 7 dimensions"),
        (wide.windows(2), {"dims": ["h"]}, "no dimensions called 'h'"),
        (wide.windows(2), {"dims": [True, False]}, "dims is a list"),
        (wide.windows(2), {"dims": range(7), "pose": "quaternion"}, "quaternion_"),
        (wide.windows(2), {"dims": range(7), "pose": "euler_xyz"}, "whole poses"),
        (wide.windows(2), {"dims": range(7), "pose": "quaternion_xyzw"}, "quaternion of length"),
        (wide.windows(2).map(normalize), {"dims": [0]}, "normalised already"),
        (wide.windows(2, "actions"), {}, "no field 'state'"),
        (flipped, {"dims": ["a"]}, "Give numbers"),
        (mixed, {"dims": [1]}, "before the mix"),
        (scalars, {}, "must be vectors"),
    ]:
        with pytest.raises(epistore.EpistoreError, match=message):
            windows.map(Relative(PAIR, **options))
    normalize.save(tmp_path / "normalizer.json")
    with pytest.raises(epistore.EpistoreError, match="not a saved Relative"):
        Relative.load(tmp_path / "normalizer.json")
