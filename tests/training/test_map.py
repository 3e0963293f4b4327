"""`map` and `rename`, alone and with all that they must compose with."""

import pickle

import numpy as np
import pytest
from torch.utils.data import DataLoader

import epistore
from epistore.integrations.ray.dataset import blocks_of
from epistore.loading.datasets import sampler_of
from epistore.sampling.sampler import Draw
from tests.stores import make_store

GOALS = {"goal": epistore.Goals(future=1)}


@pytest.fixture
def store(path):
    return make_store(path, [7, 12], "lz4")[0]


def changed(batch):
    """Changes a field, drops one, and adds numbers and text."""
    batch = {key: values for key, values in batch.items() if "rewards" not in key}
    said = [f"step {step}" for step in batch["step"]]
    return batch | {
        "actions": batch["actions"][..., :1] * 2,
        "late": batch["step"] > 3,
        "said": said,
    }


@pytest.mark.parametrize("kind", ["windows", "transitions", "mix"])
def test_the_result_takes_the_place_of_all_but_frames(store, kind):
    plain = store.transitions(goals=GOALS) if kind == "transitions" else store.windows(3)
    plain = epistore.mix({"a": plain, "b": plain}) if kind == "mix" else plain
    seen = set()
    mapped = plain.map(lambda batch: seen.update(batch) or changed(batch))
    assert type(mapped) is type(plain)
    expected = changed(plain[[18, 0, 5]])
    expected["said"] = np.array(expected["said"], object)
    np.testing.assert_equal(mapped[[18, 0, 5]], expected)
    np.testing.assert_equal(mapped[5], {key: values[2] for key, values in expected.items()})
    assert seen == {key for key in plain[0] if "frames" not in key}


def test_a_named_field_comes_with_its_masks_next_values_and_goals(store):
    seen = set()
    store.transitions(goals=GOALS).map(lambda batch: seen.update(batch) or batch, "frames")
    frames = {f"{m}{p}frames/top" for m in ("", "masks/") for p in ("", "next/", "goal/")}
    assert seen == frames | {"goal/episode", "goal/step", "goal/reached"}


def test_each_source_of_a_mix_is_mapped_by_itself(store):
    def scaled(factor):
        return lambda batch: batch | {"actions": batch["actions"] * factor}

    a, b = store.windows(3).map(scaled(2), "actions"), store.windows(3).map(dict).map(scaled(-1))
    order = np.random.default_rng(0).permutation(38)
    batch = epistore.mix({"a": a, "b": b})[order]
    expected = store.windows(3)[order % 19] | {"source": order // 19}
    expected["actions"] *= np.where(order < 19, 2, -1)[:, None, None]
    np.testing.assert_equal(batch, expected)


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_lambda_reaches_the_workers_of_a_dataloader(store, start):
    shift = 5
    windows = store.windows(2).map(lambda batch: batch | {"actions": batch["actions"] + shift})
    loader = DataLoader(windows, 19, num_workers=1, multiprocessing_context=start)
    np.testing.assert_equal(
        next(iter(loader))["actions"].numpy(), store.windows(2)[:]["actions"] + 5
    )


def test_a_loader_resumes_and_ray_gets_the_same_rows(store):
    mapped = store.transitions().map(changed).rename({"actions": "moves"})
    whole = list(epistore.Loader(mapped, 4, numpy=True))
    next(iter(begun := epistore.Loader(mapped, 4, numpy=True)))
    resumed = epistore.Loader(pickle.loads(pickle.dumps(mapped)), 4, numpy=True, workers=2)
    resumed.load_state_dict(begun.state_dict())
    np.testing.assert_equal(list(resumed), whole[1:])
    np.testing.assert_equal(blocks_of(mapped).gather(0, 19), mapped[:])


def test_planning_calls_no_function_and_names_all_that_will_be_read(store):
    calls = []
    windows = store.windows(2, goals=GOALS).map(lambda batch: calls.append(1) or batch)
    sampler = sampler_of(epistore.mix({"a": windows.rename({"frames/top": "frames/base"})}))
    plan = sampler.plan(Draw(np.arange(5)))
    assert ({rows.name for rows, _ in plan.rows()}, len(calls)) == (set(store.fields), 1)
    assert sampler.episode_ends().tolist()[:2] == [7, 19]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda batch: None, "must return a dict"),
        (lambda batch: {"actions": batch["actions"].mean(axis=0)}, "one row for each sample"),
        (lambda batch: {"rewards": batch["actions"]}, "'rewards', which it was not given"),
        (lambda batch: {"x": np.ones((len(batch["actions"]),) * 2)}, "must not vary by batch"),
        ("actions", "takes a function"),
    ],
)
def test_a_function_that_gives_no_batch_is_refused(store, function, message):
    with pytest.raises(epistore.EpistoreError, match=message):
        store.windows(2).map(function, "actions")[:]


def test_what_would_skip_a_change_is_refused(store):
    class Own(epistore.Windows):
        def __getitem__(self, index):
            return super().__getitem__(index)

    with pytest.raises(epistore.EpistoreError, match="would skip the `__getitem__` of Own"):
        Own(store, 2).map(dict)
    with pytest.raises(epistore.EpistoreError, match=r"resident=True.*__getitem__"):
        epistore.Loader(Own(store, 2), 2, resident=True)


def test_a_field_is_renamed_under_all_of_its_keys(store):
    plain = store.transitions(goals=GOALS)
    names = {"frames": "cameras", "observations": "actions", "actions": "observations"}
    expected = {
        "/".join(names.get(word, word) for word in key.split("/")): values
        for key, values in plain[:].items()
    }
    np.testing.assert_equal(plain.rename(names)[:], expected)
    found = plain.rename({"next/observations": "after"})[0]
    assert found.keys() - plain[0].keys() == {"after", "masks/after"}


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ({"action": "x"}, "Did you mean 'actions'"),
        ({"actions": "rewards"}, "would both be 'rewards'"),
        ({"actions": "source"}, "a batch has its own 'source'"),
        ({"masks/actions": "x"}, "a batch has its own 'masks'"),
        ({"actions": None}, "takes a dict of names"),
    ],
)
def test_a_rename_that_would_lose_a_key_is_refused(store, names, message):
    with pytest.raises(epistore.EpistoreError, match=message):
        store.windows(2).rename(names)
