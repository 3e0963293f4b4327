"""Which steps start a window, and offsets in ticks, each against a plain loop."""

import math
import pickle
from fractions import Fraction

import numpy as np
import pytest

import epistore
from epistore.sampling import anchors
from tests.expected import Expected
from tests.stores import write

LENGTHS, FPS = [9, 1, 40, 7, 25], ["30", "5", "29.97", "100/3", "5"]


@pytest.fixture
def store(path):
    random, episodes = np.random.default_rng(0), []
    for number, (length, fps) in enumerate(zip(LENGTHS, FPS, strict=True)):
        moving = (random.random(length) < 0.7) & (number != 3)
        fields = {"x": 100 * number + 1 + np.arange(length), "moving": moving}
        fields["masks"] = np.arange(length) != 4
        episodes.append(Expected(fields, attrs={"fps": float(Fraction(fps))}))
    return write(path, episodes, per_part=2)


def places(windows):
    batch = windows[:]
    return list(zip(batch["episode"].tolist(), batch["step"].tolist(), strict=True))


@pytest.mark.parametrize("pad", ["zeros", None])
@pytest.mark.parametrize("flags", ["masks", "moving", "array"])
def test_only_flagged_steps_start_a_window(store, flags, pad, monkeypatch):
    monkeypatch.setattr(anchors, "_SCAN_STEPS", 7)
    view = store.select([4, 3, 2, 2, 1])
    each = [view.read(i)["moving" if flags == "array" else flags] for i in range(5)]
    chosen = np.concatenate(each) if flags == "array" else flags
    windows = pickle.loads(pickle.dumps(view.windows([-1, 0, 2], "x", pad, chosen)))
    everything = view.windows([-1, 0, 2], "x", pad)
    kept = [n for n, (episode, step) in enumerate(places(everything)) if each[episode][step]]
    assert 0 < len(kept) < len(everything)
    np.testing.assert_equal(windows[:], everything[kept])


def test_no_flagged_step_gives_no_window(store):
    assert len(store.select([3]).windows(2, anchors="moving")) == 0
    assert len(store.select([]).windows(2, anchors="moving", rate=5)) == 0


@pytest.mark.parametrize(
    "wrong", ["x", "movin", [0, 1], np.ones(3, bool), np.ones(82), [[True], [True, False]], 3, None]
)
def test_anchors_that_are_not_one_flag_per_step_are_refused(store, wrong):
    with pytest.raises(epistore.EpistoreError, match=r"anchors|Did you mean 'moving'"):
        store.windows(2, anchors=wrong)


@pytest.mark.parametrize("pad", ["zeros", "edge", None])
@pytest.mark.parametrize("rate", [10, 30, 50])
@pytest.mark.parametrize("chosen", [[0, 1, 2, 3, 4], [4, 1], [0]])
def test_a_tick_is_the_step_in_force_at_its_time(store, chosen, rate, pad):
    ticks, expected, masks = range(-2, 7), [], []
    for number in chosen:
        length = LENGTHS[number]
        for anchor in range(length):
            steps = [anchor + math.floor(k * Fraction(FPS[number]) / rate) for k in ticks]
            inside = [0 <= step < length for step in steps]
            if pad or all(inside):
                nearest = 100 * number + 1 + np.clip(steps, 0, length - 1)
                expected.append((nearest if pad == "edge" else nearest * inside).tolist())
                masks.append([0 <= step < length and step != 4 for step in steps])
    batch = store.select(chosen).windows(ticks, "x", pad, rate=rate)[:]
    assert batch["x"].tolist() == expected
    assert batch["masks/x"].tolist() == masks


def test_a_store_without_fps_says_how_to_set_it(store, tmp_path):
    bare = write(tmp_path / "bare", [{"x": np.arange(3)}])
    with pytest.raises(epistore.EpistoreError, match=r"episode 0 has None.*epistore edit.*--fps"):
        bare.windows(2, rate=10)
    for wrong in (0, -1, "10", True, math.nan):
        with pytest.raises(epistore.EpistoreError, match="rate is a number"):
            store.windows(2, rate=wrong)


def test_a_state_is_of_one_rate_and_one_choice_of_anchors(store):
    flags = np.arange(82) % 2 == 0
    swapped = np.concatenate([flags[[1, 0]], flags[2:]])
    options = [{}, {"rate": 10}, {"rate": 20}, {"anchors": flags}, {"anchors": swapped}]
    states = [epistore.Loader(store.windows(2, **each), 4).state_dict() for each in options]
    assert len({state["data"] for state in states}) == 5


def test_both_can_be_kept_on_a_device(store):
    windows = store.windows(5, "x", anchors="moving", rate=10)
    for kept, plain in zip(
        *(epistore.Loader(windows, 16, resident=r) for r in (1, 0)), strict=True
    ):
        assert {k: v.tolist() for k, v in kept.items()} == {k: v.tolist() for k, v in plain.items()}
