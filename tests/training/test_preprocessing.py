"""Stored episodes, replayed through a Preprocessing, give the windows that training had."""

import copy
import json
import shutil
import subprocess
import venv
from pathlib import Path

import numpy as np
import PIL
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import epistore
from epistore import Normalizer, Preprocessing, Relative
from tests.expected import assert_same
from tests.sources.videos import decode_video
from tests.stores import steps_of, write

ARM, SMALL_ARM = ["x", "y", "z", "grip"], ["grip", "y", "x"]
HISTORY = {"frames/top": [-1, 0], "state": [-1, 0], "actions": 4}


def recording(number, length, names, cameras, fps=10):
    """An episode as the robot gave it, with frames at the camera's own size."""
    random = np.random.default_rng(number)
    fields = {name: random.integers(0, 256, (length, 18, 26, 3), np.uint8) for name in cameras}
    fields["frames/depth"] = random.integers(0, 5000, (length, 18, 26, 1), np.uint16)
    fields["state"] = random.normal(3, 2, (length, len(names))).astype("f4")
    fields["actions"] = random.normal(3, 2, (length, len(names))).astype("f4")
    fields["observations/words"] = np.array([f"step {t}" for t in range(length)], object)
    fields["masks"] = np.arange(length) != 3 + 9 * number
    attrs = {"task": f"task {number}", "fps": fps}
    return epistore.Episode(fields, attrs, names={"state": names, "actions": names})


@pytest.fixture(scope="module")
def robots(tmp_path_factory):
    """By name, a store and its recordings. Each ingest fitted the frames in another way."""
    folder, robots = tmp_path_factory.mktemp("robots"), {}
    for name, names, cameras, fps, options in [
        ("arm", ARM, ["frames/top", "frames/wrist"], 10, {"resize": (12, 12), "fit": "pad"}),
        ("small", SMALL_ARM, ["frames/top"], 30, {"resize": (10, 16), "fit": "crop"}),
        ("plain", ARM[:3], ["frames/top"], 15, {}),
    ]:
        episodes = [recording(n, length, names, cameras, fps) for n, length in enumerate((7, 2))]
        robots[name] = epistore.ingest(episodes, folder / name, **options), episodes
    return robots


@pytest.fixture
def plain(robots):
    return robots["plain"][0]


def first_step(robots, name="plain"):
    return steps_of({key: robots[name][1][0][key] for key in ("frames/top", "state")})[0]


def with_speed(batch):
    """It makes one key from what a robot has, and one from what it lacks."""
    state = next(batch[key] for key in ("state", "joints") if key in batch)
    return batch | {"speed": abs(state).sum(-1), "effort": batch["actions"].sum(-1)}


def brighter(batch):
    return batch | {"frames/top": batch["frames/top"] | 128}


PAST = st.lists(st.integers(-5, 0), min_size=1, max_size=3)
PADS = st.sampled_from(["zeros", "edge", 7, {"state": -1.5, "frames": "edge"}, None])


@st.composite
def changes(draw, windows):
    """Some of what can be done to windows, in any order that makes sense."""
    state, steps = "state", draw(st.permutations(["rename", "speed", "brighter", "relative"]))
    for step in steps[: draw(st.integers(0, 4))]:
        if step == "rename":
            windows, state = windows.rename({"state": "joints", "actions": "moves"}), "joints"
            windows = windows.rename({"moves": "actions"})
        elif step == "relative":
            windows = windows.map(Relative({"actions": state}, dims=["x", "y"]))
        else:
            windows = windows.map(*((with_speed,) if step == "speed" else (brighter, "frames/top")))
    if draw(st.booleans()):
        methods = {"actions": draw(st.sampled_from(["zscore", "quantile"])), state: "minmax"}
        windows = windows.map(Normalizer.fit(windows, methods, per_offset=draw(st.booleans())))
    return windows.rename({state: "state"})


@settings(max_examples=120, phases=[Phase.generate])
@given(st.data())
def test_observe_gives_the_window_and_act_the_stored_actions(robots, tmp_path_factory, data):
    name, is_mixed = data.draw(st.sampled_from(list(robots))), data.draw(st.booleans())
    (store, episodes), pad = robots[name], data.draw(PADS)
    offsets = {"frames/*": data.draw(PAST), "state": data.draw(PAST), "timesteps": data.draw(PAST)}
    offsets |= {"actions": data.draw(st.integers(1, 4)), "observations/words": [-1, 0]}
    pad = dict.fromkeys(["frames", "state", "actions"], pad) if pad == 7 else pad
    size = (9, 11) if is_mixed else data.draw(st.sampled_from([None, (9, 11), (20, 30)]))
    options = {"resize": size, "fit": data.draw(st.sampled_from(["stretch", "pad", "crop"]))}
    options = (options if size else {}) | {"attrs": "task"}
    rate = None if pad is None else data.draw(st.sampled_from([None, 7.5, 20]))
    if is_mixed:
        offsets |= {key: [*sorted({*offsets[key]} - {0}), 0] for key in ("frames/*", "state")}
    if pad is None:  # so that some windows lie wholly inside
        offsets |= {
            key: [n // 2 for n in offsets[key]] for key in ("frames/*", "state", "timesteps")
        }
    windows = store.windows(offsets, pad=pad, rate=rate, **options)
    served = data.draw(changes(windows))
    stored, first = windows[:], 0
    if is_mixed:
        wider = offsets | {"frames/*": range(-5, 1), "state": range(-5, 1), "actions": 5}
        other = robots["arm"][0].windows(wider, **options)
        other = other.map(with_speed) if "speed" in served.fields else other
        served = (
            served.map(lambda b: {}, ["speed", "effort"]) if "speed" in served.fields else served
        )
        other = other.map(lambda b: {}, ["speed", "effort"]) if "speed" in other.fields else other
        pad_to = data.draw(st.sampled_from([None, {"actions": 8, "state": 6}]))
        served, first = epistore.mix({"other": other, name: served}, pad_to=pad_to), len(other)

    file = tmp_path_factory.getbasetemp() / "policy.json"
    served.preprocessing(name if is_mixed else None).save(file)
    functions = {"with_speed": with_speed, "brighter": brighter, "<lambda>": lambda b: {}}
    robot = Preprocessing.load(file, functions)
    anchors = zip(stored["episode"].tolist(), stored["step"].tolist(), strict=True)
    indices = {anchor: index for index, anchor in enumerate(anchors)}
    for number, episode in enumerate(episodes):
        robot.reset()
        for t, step in enumerate(steps_of({k: v for k, v in episode.items() if k != "actions"})):
            inputs = robot.observe(step | {"task": episode.attrs["task"]})
            if (index := indices.get((number, t))) is None:
                continue
            window = served[first + index]
            assert window.keys() - inputs.keys() == (
                {"actions", "masks/actions", "episode", "effort"} & window.keys()
            )
            for key, value in inputs.items():
                assert_same(value, window[key])
            commands = robot.act({"actions": window["actions"]})
            assert commands["actions"].dtype == np.float32
            np.testing.assert_allclose(commands["actions"], stored["actions"][index], atol=1e-4)


def test_transitions_and_their_goals(path):
    random = np.random.default_rng(0)
    episode = {"frames/top": random.integers(0, 256, (5, 8, 8, 3), np.uint8)}
    episode |= {name: random.normal(size=(5, 2)) for name in ("observations", "actions")}
    store = write(path, [episode | {"rewards": np.ones(5)}])
    transitions = store.transitions(resize=(4, 4), goals={"goal": epistore.Goals(random=1)})
    transitions = transitions.map(Relative({"actions": "observations"}))
    transitions = transitions.map(Normalizer.fit(store, {"observations": "zscore"}))
    robot = transitions.preprocessing()
    steps = steps_of({key: episode[key] for key in ("frames/top", "observations")})
    for t, step in enumerate(steps):
        sample = transitions[t]
        goal = {f"goal/{key}": value for key, value in steps[sample["goal/step"]].items()}
        inputs = robot.observe(step | goal)
        assert inputs.keys() == {"step", *step, *goal, *(f"masks/{key}" for key in step | goal)}
        for key, value in inputs.items():
            assert_same(value, sample[key])
        commands = robot.act({"actions": sample["actions"]})
        np.testing.assert_allclose(commands["actions"], episode["actions"][t])


@pytest.mark.parametrize("align", ["left", "right"])
def test_steps_after_the_latest_are_padding_as_at_an_episodes_end(path, align):
    states = np.arange(1.0, 6.0)[:, None]
    store = write(path, [{"observations": states[:length]} for length in range(1, 6)])
    windows = store.windows([[-2, -1], [0, 1]], pad=np.nan, align=align, anchors=slice(-1, None))
    windows.preprocessing().save(path.with_name("policy.json"))
    text = path.with_name("policy.json").read_text()
    json.loads(text, parse_constant=pytest.fail)
    robot = Preprocessing.load(path.with_name("policy.json"))
    for t, state in enumerate(states):
        inputs = robot.observe({"observations": state})
        for key in ("observations", "masks/observations"):
            np.testing.assert_equal(inputs[key], windows[t][key])


def test_without_padded_windows_the_first_step_is_repeated(robots, plain):
    step = first_step(robots)
    inputs = plain.windows(HISTORY, pad=None).preprocessing().observe(step)
    assert_same(inputs["state"], np.stack([step["state"]] * 2))
    assert inputs["masks/state"].tolist() == [False, True]


def test_earlier_actions_are_given_a_step_later(robots, plain):
    windows = plain.select([1]).windows({"state": [0], "actions": [-2, -1]})
    robot, previous = windows.preprocessing(), None
    for t, step in enumerate(steps_of(robots["plain"][1][1])):
        inputs = robot.observe({"state": step["state"], "actions": np.zeros(3)}, previous)
        assert_same(inputs["actions"], windows[t]["actions"])
        previous = {"actions": step["actions"]}


def test_neither_the_callers_buffer_nor_the_result_is_part_of_the_history(robots, plain):
    robot, step = plain.windows(HISTORY).preprocessing(), first_step(robots)
    buffer = step["frames/top"].copy()
    robot.observe(step | {"frames/top": buffer})["frames/top"][:] = 0
    buffer[:] = 0
    assert_same(robot.observe(step)["frames/top"][0], step["frames/top"])


def test_the_robot_gets_the_centre_of_what_augment_crops(robots, plain):
    windows, step = plain.windows(HISTORY, pad="edge"), first_step(robots)
    robot = windows.preprocessing(augment=epistore.Augment(crop=(14, 21), color=0.5))
    assert_same(robot.observe(step)["frames/top"], windows[0]["frames/top"][:, 2:16, 2:23])


def test_a_copy_of_a_store_remembers_how_the_first_ingest_fitted_its_frames(robots, tmp_path):
    arm, step = robots["arm"][0], first_step(robots, "arm")
    epistore.ingest(arm, tmp_path / "copy", codec="zstd")
    small = epistore.ingest(tmp_path / "copy", tmp_path / "small", resize=(6, 8), fit="crop")
    epistore.merge([tmp_path / "small"], tmp_path / "merged")
    windows = epistore.open(tmp_path / "merged").windows(HISTORY)
    for frame in (step["frames/top"], small.read(0)["frames/top"][0]):
        inputs = windows.preprocessing().observe(step | {"frames/top": frame})
        assert_same(inputs["frames/top"], windows[0]["frames/top"])

    epistore.ingest(arm, tmp_path / "merged", resize=(6, 8), fit="pad", append=True)
    with pytest.raises(epistore.EpistoreError, match=r"training had uint8\[6, 8, 3\]\."):
        epistore.open(tmp_path / "merged").windows(HISTORY).preprocessing().observe(step)


def test_act_takes_batches_and_tensors_and_gives_whole_numbers_back(path):
    actions = np.random.default_rng(0).integers(0, 256, (9, 2), np.uint8)
    store = write(path, [{"state": actions[::-1] / 3, "command": actions}])
    windows = store.windows({"state": [0], "command": 3}).rename({"command": "actions"})
    windows = windows.map(Relative({"actions": "state"}))
    windows = windows.map(Normalizer.fit(windows, {"actions": "zscore"}))
    robot = windows.preprocessing()
    robot.observe({"state": (actions[-1] / 3).tolist()})
    chunks = torch.tensor(windows[0]["actions"], requires_grad=True).expand(4, 5, 3, 2)
    commands = robot.act({"actions": chunks})
    assert list(commands) == ["command"]
    assert_same(commands["command"], np.broadcast_to(actions[:3], (4, 5, 3, 2)))


def test_a_function_of_ones_own_is_named_and_must_say_how_it_is_undone(path, tmp_path):
    def joined(batch):
        actions = np.concatenate([batch["actions/arm"], batch["actions/grip"]], axis=-1)
        return {"actions": actions, "masks/actions": batch["masks/actions/arm"]}

    arm, grip = np.arange(8.0).reshape(4, 2), np.ones((4, 1))
    store = write(path, [{"state": arm, "actions/arm": arm, "actions/grip": grip}])
    windows = store.windows({"state": [0], "actions": 2}).map(joined, "actions")
    windows.map(lambda b: b).map(lambda b: b).preprocessing().save(tmp_path / "policy.json")
    with pytest.raises(epistore.EpistoreError, match="'joined', '<lambda>', '<lambda> 2'"):
        Preprocessing.load(tmp_path / "policy.json")
    functions = {"joined": joined, "<lambda>": dict, "<lambda> 2": dict}
    robot = Preprocessing.load(tmp_path / "policy.json", functions)
    robot.observe({"state": arm[0]})
    with pytest.raises(epistore.EpistoreError, match="'joined' of map changes 'actions'"):
        robot.act({"actions": windows[0]["actions"]})
    joined.invert = lambda b: {
        "actions/arm": b["actions"][..., :2],
        "actions/grip": b["actions"][..., 2:],
    }
    commands = robot.act({"actions": windows[0]["actions"]})
    np.testing.assert_equal(commands, {"actions/arm": arm[:2], "actions/grip": grip[:2]})


def test_what_a_function_makes_of_an_attr_is_served_if_the_attr_is_given(robots, plain):
    def with_words(batch):
        return batch | {"words": np.array([len(task.split()) for task in batch["task"]])}

    mixed = epistore.mix({"a": plain.windows(HISTORY, attrs="task")}, pad_to={"state": 5})
    robot, step = mixed.map(with_words).preprocessing("a"), first_step(robots)
    assert robot.observe(step | {"task": "pick it up"})["words"] == 3
    inputs = copy.deepcopy(robot).observe(step)
    assert inputs["step"] == 0
    assert not {"task", "words"} & inputs.keys()
    assert inputs["masks/dims/state"].tolist() == [True] * 3 + [False] * 2


def test_episodes_of_several_frame_rates_need_the_robots(path):
    episodes = [recording(n, 7, ARM, [], fps) for n, fps in enumerate((10, 30))]
    windows = epistore.ingest(episodes, path).windows({"state": [-1, 0]}, rate=10)
    with pytest.raises(epistore.EpistoreError, match="10, 30 steps a second"):
        windows.preprocessing()
    robot = windows.preprocessing(fps=30)
    for t, state in enumerate(episodes[1]["state"]):
        assert_same(robot.observe({"state": state})["state"], windows[7 + t]["state"])


def test_a_wrong_step_is_refused_and_leaves_the_history_as_it_was(robots, plain):
    windows, step = plain.windows(HISTORY).rename({"state": "joints"}), first_step(robots)
    robot, frame = windows.preprocessing(), step["frames/top"]
    with pytest.raises(epistore.EpistoreError, match="Call observe first"):
        robot.act({"actions": np.zeros((4, 3))})
    for wrong, message in [
        ({"state": step["state"]}, r"lacks 'frames/top'. It needs frames/top: uint8\[18, 26, 3\]"),
        (step | {"joints": step["state"]}, "no field 'joints'.*before any `rename`"),
        (step | {"state": np.zeros(4, "f4")}, r"float32\[4\], and training had float32\[3\]"),
        (step | {"state": np.zeros((1, 3), "f4")}, r"float32\[1, 3\], and training had"),
        (step | {"state": np.zeros(3, int)}, r"int64\[3\], and training had"),
        (step | {"frames/top": frame / 255}, r"float64\[18, 26, 3\], and training had uint8"),
        (step | {"frames/top": frame.transpose(2, 0, 1)}, r"uint8\[3, 18, 26\], and training"),
        (frame, "takes a dict"),
    ]:
        with pytest.raises(epistore.EpistoreError, match=message):
            robot.observe(wrong)
    assert robot.observe(step)["step"] == 0
    for call, message in [
        (lambda: robot.observe({"state": step["state"]}), "'frames/top' is in some steps"),
        (lambda: robot.act({"actions": np.zeros((3, 4))}), r"training had float32\[4, 3\]"),
        (lambda: robot.act({"actions": np.zeros(3)}), r"training had float32\[4, 3\]"),
        (lambda: robot.act({"action": np.zeros((4, 3))}), "Did you mean 'actions'"),
        (lambda: windows.preprocessing("arm"), "only a mix has sources"),
        (epistore.mix({"a": windows}).preprocessing, "Name one"),
    ]:
        with pytest.raises(epistore.EpistoreError, match=message):
            call()
    assert robot.observe(step)["step"] == 1


def test_what_needs_a_field_that_the_robot_does_not_give_is_refused(robots, plain):
    def leaking(batch):
        return batch | {"state": batch["state"] - batch["actions"][:, :1]}

    step = first_step(robots)
    with pytest.raises(epistore.EpistoreError, match="makes 'state' from 'actions'"):
        plain.windows(HISTORY).map(leaking).preprocessing().observe(step)
    windows = plain.windows(4, ["frames/top", "state", "actions"])
    robot = windows.map(Relative({"actions": "state"})).preprocessing()
    robot.observe({"frames/top": step["frames/top"]})
    with pytest.raises(epistore.EpistoreError, match="makes 'actions' from 'state'"):
        robot.act({"actions": np.zeros((4, 3))})


def test_a_file_of_another_kind_or_of_a_later_release_is_refused(plain, tmp_path):
    file = tmp_path / "policy.json"
    Normalizer.fit(plain, {"state": "zscore"}).save(file)
    with pytest.raises(epistore.EpistoreError, match="not a saved Preprocessing"):
        Preprocessing.load(file)
    file.write_text('{"format": 2}')
    with pytest.raises(epistore.EpistoreError, match="newer epistore"):
        Preprocessing.load(file)


ON_THE_ROBOT = """
import importlib.metadata, numpy as np, epistore
print(*sorted(each.name.lower() for each in importlib.metadata.distributions()))
robot = epistore.Preprocessing.load("policy.json")
robot.reset()
inputs = robot.observe(dict(np.load("step.npz")))
np.savez("results.npz", **inputs, **robot.act({"actions": np.load("chunk.npy")}))
"""


def test_it_runs_where_only_numpy_and_pillow_are_installed(robots, tmp_path):
    sources = {name: robots[name][0].windows(HISTORY, resize=(8, 8)) for name in ("arm", "small")}
    moves = sources["small"].map(Relative({"actions": "state"}, ["x", "y"]))
    sources["small"] = moves.map(Normalizer.fit(moves, {"actions": "quantile", "state": "zscore"}))
    mixed = epistore.mix(sources, pad_to={"actions": 32})
    mixed.preprocessing("small", augment=epistore.Augment((6, 6))).save(tmp_path / "policy.json")
    window = mixed[len(sources["arm"])]
    np.savez(tmp_path / "step.npz", **first_step(robots, "small"))
    np.save(tmp_path / "chunk.npy", window["actions"])

    venv.create(tmp_path / "robot", symlinks=True)
    (packages,) = (tmp_path / "robot/lib").glob("python*/site-packages")
    for module, patterns in ((np, ["numpy*"]), (PIL, ["PIL", "[Pp]illow*"])):
        for folder in (f for p in patterns for f in Path(module.__file__).parents[1].glob(p)):
            (packages / folder.name).symlink_to(folder)
    (packages / "epistore").symlink_to(Path(epistore.__file__).parent)
    command = [tmp_path / "robot/bin/python", "-I", "-c", ON_THE_ROBOT]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split() == ["numpy", "pillow"], done.stderr
    assert done.returncode == 0, done.stderr
    results = np.load(tmp_path / "results.npz")
    assert_same(results["state"], window["state"])
    assert_same(results["frames/top"], window["frames/top"][:, 1:7, 1:7])
    np.testing.assert_allclose(results["actions"], robots["small"][1][0]["actions"][:4], atol=1e-5)


@pytest.mark.parametrize("fit", ["stretch", "crop"])
@pytest.mark.parametrize("size", [(224, 224), (96, 96)])
def test_resized_video_is_close_to_what_the_robot_sees(samples, tmp_path, size, fit):
    clip = samples / "footage/droid_ep2_exterior.mp4"  # the finest detail among the samples
    (tmp_path / "source").mkdir()
    shutil.copy(clip, tmp_path / "source/0.mp4")
    frames = decode_video(clip)
    np.savez(tmp_path / "source/0.npz", actions=np.zeros((len(frames), 2)))
    store = epistore.ingest(tmp_path / "source", tmp_path / "store", codec="keep", workers=0)
    windows = store.windows({"frames/image": [0]}, resize=size, fit=fit)
    robot = windows.preprocessing()
    seen = np.stack([robot.observe({"frames/image": frame})["frames/image"] for frame in frames])
    assert 0 < abs(seen.astype(int) - windows[:]["frames/image"]).mean() < 1.5
