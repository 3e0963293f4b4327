"""Goals against OGBench's rule, written out as a plain loop."""

import pickle
from collections import Counter

import numpy as np
import pytest
from torch.utils.data import DataLoader

import epistore
from epistore import Goals
from tests.expected import assert_same
from tests.stores import episode, make_store, write

HIQL = {"value": Goals(0.2, 0.5, 0.3, discount=0.8), "actor": Goals(future=1, discount=None)}
LENGTHS = [9, 1, 4]


def plain_goal(goals, number, step, random):
    last = LENGTHS[number] - 1
    if goals.max_distance:
        last = min(last, step + goals.max_distance)
    kind = random.random()
    if kind < goals.current:
        return number, step
    if kind >= goals.current + goals.future:
        steps = [(n, t) for n, length in enumerate(LENGTHS) for t in range(length)]
        return steps[random.integers(len(steps))]
    if goals.discount is None:
        return number, round(random.uniform(min(step + 1, last), last))
    return number, min(step + random.geometric(1 - goals.discount), last)


@pytest.mark.parametrize("goals", [*HIQL.values(), Goals(future=1, discount=None, max_distance=3)])
def test_goals_have_the_distribution_of_the_rule(path, goals):
    transitions = make_store(path, LENGTHS)[0].transitions(
        fields="observations", goals={"g": goals}
    )
    draws, random = 6000, np.random.default_rng(0)
    batch = next(epistore.Loader(transitions, 14 * draws, shuffle=False, numpy=True).forever())
    for index in (0, 5, 8, 9, 11):
        own = {key: values[index::14].tolist() for key, values in batch.items()}
        found = Counter(zip(own["g/episode"], own["g/step"], strict=True))
        anchor = own["episode"][0], own["step"][0]
        expected = Counter(plain_goal(goals, *anchor, random) for _ in range(draws))
        assert found.keys() == expected.keys()
        for goal, count in expected.items():
            assert abs(found[goal] - count) < 6 * count**0.5


@pytest.mark.parametrize("codec", ["raw", "lz4"])
@pytest.mark.parametrize("kind", ["windows", "transitions"])
def test_a_goal_is_the_step_that_it_names_within_the_view(path, kind, codec):
    episodes = [episode(n, 12) | {"masks": np.arange(12) != 11} for n in range(5)]
    view = write(path, episodes, codec, per_part=2).select([3, 0])
    options = {"offsets": [-1, 0], "anchors": slice(2, None, 2)} if kind == "windows" else {}
    batch, plain = (getattr(view, kind)(**options, goals=goals)[:] for goals in (HIQL, None))
    for key in plain:
        assert_same(batch.pop(key), plain[key])
    for name in HIQL:
        where = list(zip(batch.pop(f"{name}/episode"), batch.pop(f"{name}/step"), strict=True))
        anchors = zip(plain["episode"], plain["step"], strict=True)
        reached = [anchor == goal for anchor, goal in zip(anchors, where, strict=True)]
        assert batch.pop(f"{name}/reached").tolist() == reached
        for field in ("observations", "frames/top"):
            values = np.stack([episodes[[3, 0][n]][field][t] for n, t in where])
            assert_same(batch.pop(f"{name}/{field}"), values)
            assert batch.pop(f"masks/{name}/{field}").tolist() == [t != 11 for _, t in where]
    assert not batch


def test_a_goal_depends_on_the_seed_the_epoch_the_window_and_its_name_alone(path):
    store, _ = make_store(path, [50, 50])
    windows = store.windows(2, "observations", goals=dict.fromkeys("ab", Goals(future=1)))

    def goals_of(batches, name="a"):
        keys = ("episode", "step", f"{name}/step")
        return sorted(
            row for b in batches for row in zip(*(b[k].tolist() for k in keys), strict=True)
        )

    loader = epistore.Loader(windows, 7)
    first, second = goals_of(loader), goals_of(loader)
    assert first != second
    assert first != goals_of(epistore.Loader(windows, 7, seed=1))
    assert first != goals_of([windows[:]], "b")
    ranks = [epistore.Loader(windows, 5, rank=rank, world_size=2, workers=2) for rank in (0, 1)]
    assert goals_of([*ranks[0], *ranks[1]]) == first == goals_of(DataLoader(windows, 9, True))
    windows.set_epoch(1)
    assert goals_of(DataLoader(windows, 9, shuffle=True, num_workers=1)) == second

    begun = [next(iter(loader := epistore.Loader(windows, 7)))]
    resumed = epistore.Loader(windows, 11)
    resumed.load_state_dict(loader.state_dict())
    assert goals_of([*begun, *resumed]) == first
    other = store.windows(2, "observations", goals=dict.fromkeys("ab", Goals(random=1)))
    with pytest.raises(epistore.EpistoreError, match="other data"):
        epistore.Loader(other, 7).load_state_dict(loader.state_dict())


class Wrapped:
    def __init__(self, windows):
        self.windows = windows

    def __len__(self):
        return len(self.windows)

    def __getitem__(self, index):
        return self.windows[index]


@pytest.mark.parametrize(
    ("wrap", "options"),
    [
        (Wrapped, {}),
        (None, {"num_workers": 2}),
        (None, {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "spawn"}),
    ],
    ids=["wrapped", "forked", "spawned and persistent"],
)
def test_each_pass_of_a_dataloader_is_the_next_epoch_until_one_is_set(path, wrap, options):
    def goals_of(batches):
        return [step for batch in batches for step in batch["goal/step"].tolist()]

    windows = make_store(path, [40])[0].windows(1, goals={"goal": Goals(random=1)}).rename({})
    own = epistore.Loader(windows, 8, shuffle=False)
    epochs = [goals_of(own) for _ in range(3)]
    assert epochs[0] != epochs[1] != epochs[2]
    loader = DataLoader(wrap(windows) if wrap else windows, 8, **options)
    assert [goals_of(loader) for _ in range(3)] == epochs
    assert goals_of([windows[:]]) == epochs[0]
    windows.set_epoch(1)
    assert goals_of(loader) == goals_of(loader) == epochs[1]
    assert goals_of([pickle.loads(pickle.dumps(windows))[:]]) == epochs[1]


def test_what_cannot_be_a_goal_is_refused(path, tmp_path):
    store, _ = make_store(path, [3])
    for wrong in ({}, {"future": 0.5}, {"future": 2, "random": -1}, {"future": 1, "discount": 1}):
        with pytest.raises(epistore.EpistoreError, match=r"add up to 1|discount is"):
            Goals(**wrong)
    for name in ("next", "masks", "frames", "a/b", "source", 1):
        with pytest.raises(epistore.EpistoreError, match="cannot be called"):
            store.transitions(goals={name: HIQL["value"]})
    with pytest.raises(epistore.EpistoreError, match="takes a dict"):
        store.windows(2, goals=HIQL["value"])
    with pytest.raises(epistore.EpistoreError, match="there are none"):
        write(tmp_path / "bare", [{"x": [1]}]).windows(1, goals=HIQL)
