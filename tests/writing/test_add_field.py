"""`add_field`: replacing, final observations, progress and resuming."""

import numpy as np
import pytest

import epistore
from epistore import EpistoreError
from epistore.core.progress import LISTENER, Listener
from tests.expected import Expected, assert_holds, contents
from tests.stores import episode, make_store, shard_of, write


@pytest.fixture
def store(path):
    """Its episode 1 has no final observation."""
    final = {"observations": np.array([7.0, 8, 9])}
    episodes = [Expected(episode(n, 3), {} if n == 1 else final) for n in range(3)]
    return write(path, episodes, per_part=2)


def with_field(episodes, name, compute, finals=()):
    last = [{name: value} if value is not None else {} for value in finals] or [{}] * len(episodes)
    return [
        Expected(each.fields | {name: compute(each.fields)}, each.final | final)
        for each, final in zip(episodes, last, strict=True)
    ]


@pytest.mark.parametrize("fields", [None, ["observations"]])
def test_the_final_observation_gets_its_value(store, fields):
    def doubled(episode):
        return episode["observations"] * 2

    frames, last = shard_of(store.path, "frames/top"), np.array([14.0, 16, 18])
    found = epistore.add_field(store, "features", doubled, fields=fields)
    assert_holds(found, with_field(contents(store), "features", doubled, [last, None, last]))
    ending = found.transitions(fields=["features"])[2]
    assert (ending["next/features"].tolist(), ending["masks/next/features"]) == ([14, 16, 18], True)
    assert shard_of(store.path, "frames/top").samefile(frames)
    epistore.clean(found)
    epistore.verify(found)


@pytest.mark.parametrize(
    ("compute", "finals"),
    [
        (lambda e: e["observations"][:, 0].cumsum(), [10.0, None, 6010.0]),
        (lambda e: e["observations"][::-1, 2].cumsum()[::-1] - e["observations"][-1, 0] * 9, ()),
        (lambda e: e["observations"][:, 0] + e["rewards"], ()),
    ],
    ids=["earlier steps", "later steps", "a field without one"],
)
def test_a_final_value_is_right_or_absent(store, compute, finals):
    expected = with_field(contents(store), "x", compute, finals)
    assert_holds(epistore.add_field(store, "x", compute), expected)


def test_a_field_is_replaced_with_its_final_values(store):
    before = contents(store)
    epistore.add_field(store, "x", lambda e: e["rewards"])
    for name in ("x", "observations"):
        found = epistore.add_field(store.path, name, lambda e: e["actions"] + 1, replace=True)
    changed = [dict.fromkeys(("x", "observations"), e.fields["actions"] + 1) for e in before]
    assert_holds(found, [Expected(e.fields | new) for e, new in zip(before, changed, strict=True)])
    assert_holds(store, before)
    epistore.clean(found)
    epistore.verify(found)


def test_frames_may_be_added_as_video(path):
    fields = episode(0, 9, size=32)
    write(path, [Expected(fields, {"frames/top": fields["frames/top"][0]})])
    store = epistore.add_field(
        path, "frames/grey", lambda e: e["frames/top"] * 0 + 90, codec="h264"
    )
    for frames in (store.read(0)["frames/grey"], store.final(0)["frames/grey"]):
        assert np.abs(frames.astype(int) - 90).max() <= 2
    epistore.verify(path)


@pytest.mark.parametrize("seconds", [0, 30])
@pytest.mark.parametrize("factor", [2, 3], ids=["the same function", "another"])
def test_a_run_that_was_cut_off_resumes(path, monkeypatch, caplog, seconds, factor):
    monkeypatch.setattr("epistore.upkeep.added_field._SECONDS_PER_LINE", 0)
    monkeypatch.setattr("epistore.upkeep.added_field._SECONDS_PER_BATCH", seconds)
    store, _ = make_store(path, [2] * 7, per_part=4)
    seen, shares = [], []

    def failing(episode):
        if episode["actions"][0, 0] == 5000:
            raise KeyboardInterrupt
        return episode["actions"] * 2

    def compute(episode):
        seen.append(episode["actions"][0, 0] // 1000)
        return episode["actions"] * factor

    with pytest.raises(KeyboardInterrupt):
        epistore.add_field(path, "x", failing)
    assert "x" not in epistore.open(path).fields
    token = LISTENER.set(Listener(lambda share, episodes: shares.append(share)))
    found = epistore.add_field(path, "x", compute)
    LISTENER.reset(token)
    assert seen == ([0, 5, 6] if factor == 2 else [0, *range(7)])
    assert "x: 6 of 7 episodes are done" in caplog.text
    assert shares[-2:] == [6 / 7, 1]
    assert_holds(found, with_field(contents(store), "x", lambda e: e["actions"] * factor))
    assert len(list(path.glob("parts/*-*"))) == 4
    epistore.verify(path)


def test_saved_values_are_not_used_for_episodes_that_changed(path):
    make_store(path, [2, 2, 2])
    with pytest.raises(ZeroDivisionError):
        epistore.add_field(path, "x", lambda e: e["actions"] * (1 // int(e["actions"][0, 0] < 2e3)))
    before = contents(epistore.compact(path, drop=[1]))
    found = epistore.add_field(path, "x", lambda e: e["actions"])
    assert_holds(found, with_field(before, "x", lambda e: e["actions"]))


@pytest.mark.parametrize("group", ["labels", ""])
def test_several_fields_and_nothing_for_some_episodes(path, group):
    rows = [Expected(episode(n, 2), {"rewards": 9.0}) for n in range(4)]
    write(path, rows, per_part=1)

    def compute(episode):
        rewards = episode["rewards"]
        if episode.attrs.get("seen"):
            return {
                "double": rewards * 2,
                "left": rewards.sum() - rewards,
                "text": rewards.astype(str),
            }
        return None

    epistore.edit(path, attrs={1: {"seen": True}, 3: {"seen": True}})
    store = epistore.add_field(path, group, compute)
    double, left, text = (f"{group}/{name}".lstrip("/") for name in ("double", "left", "text"))
    for number in range(4):
        found = [store.read(number)[name].tolist() for name in (double, left, text)]
        given = [[2, 4], [2, 1], ["1.0", "2.0"]]
        assert found == (given if number % 2 else [[0, 0], [0, 0], ["", ""]])
    assert store.final(1) == {"rewards": 9, double: 18, text: "9.0"}
    assert store.final(0) == {"rewards": 9}
    epistore.verify(path)
    with pytest.raises(EpistoreError, match="already has the field"):
        epistore.add_field(path, group, compute)
    with pytest.raises(EpistoreError, match="None for every episode"):
        epistore.add_field(path, "other", lambda episode: None)
    store = epistore.add_field(path, "", lambda e: {"a": e["actions"], "b": e["actions"] + 1})
    assert_holds(epistore.merge([store], path.with_name("merged")), contents(store))
