"""Statistics of windows against NumPy's, and the normalisers that are fitted on them."""

import numpy as np
import pytest
import torch

import epistore
from epistore import Normalizer
from epistore.core import stats
from epistore.reading.field_reader import FieldReader
from epistore.sampling import statistics
from tests.stores import episode, write


@pytest.fixture
def store(path):
    random = np.random.default_rng(0)
    episodes = [episode(n, length) for n, length in enumerate([30, 3, 150])]
    for each in episodes:
        length = len(each["actions"])
        each["actions"] = random.normal(size=(length, 2)).astype("f4")
        each |= {"keys": random.integers(-9, 9, length), "masks": random.random(length) < 0.9}
    return write(path, episodes)


def assert_statistics_of(found, values):
    values = values.astype(np.float64)
    expected = {"mean": values.mean(axis=0), "std": values.std(axis=0)}
    expected |= {name: np.quantile(values, q, axis=0) for name, q in stats.QUANTILES.items()}
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], 1e-9, 1e-12, err_msg=name)


@pytest.mark.parametrize("fits_in_memory", [True, False])
@pytest.mark.parametrize("key", ["actions", "keys"])
def test_statistics_cover_what_is_served_with_a_true_mask(store, key, fits_in_memory, monkeypatch):
    monkeypatch.setattr(statistics, "_MAX_BLOCK_SAMPLES", 16)
    if not fits_in_memory:
        monkeypatch.setattr(statistics, "MAX_KEPT_BYTES", 0)
        monkeypatch.setattr(stats, "MAX_VALUES_IN_MEMORY", 0)
    windows = store.windows(5, pad="edge").map(lambda b: b | {key: b[key] - b[key][:, :1]})
    values, masks = windows[:][key], windows[:][f"masks/{key}"]
    assert_statistics_of(windows.stats(key), values[masks])
    found = windows.stats(key, per_offset=True)
    for k in range(5):
        assert_statistics_of(
            {name: each[k] for name, each in found.items()}, values[masks[:, k], k]
        )


def test_a_mix_counts_its_weights_and_not_its_padding(store, tmp_path):
    wide = write(tmp_path / "wide", [episode(0, 7, width=3)]).windows(2, "actions")
    sources = {"a": store.windows(4, "actions"), "b": wide}
    mixed = epistore.mix(sources, {"a": 1, "b": 1}, pad_to={"actions": 4})
    batch, found = mixed[:], mixed.stats("actions")
    for dim in range(3):
        real = batch["masks/actions"] & batch["masks/dims/actions"][:, dim, None]
        assert_statistics_of({k: v[dim] for k, v in found.items()}, batch["actions"][real, dim])
    assert not Normalizer.fit(mixed, {"actions": "zscore"})(batch)["actions"][..., 3].any()


def test_frames_are_read_only_for_their_own_statistics(store, monkeypatch):
    goals, read = {"goal": epistore.Goals(future=1)}, set()
    gather = FieldReader.gather
    monkeypatch.setattr(
        FieldReader, "gather", lambda s, *r: read.add(s.field.shape) or gather(s, *r)
    )
    for plain in (store.transitions(goals=goals), store.windows(2, goals=goals)):
        mixed = epistore.mix({"a": plain.map(dict).rename({"frames/top": "frames/base"})})
        Normalizer.fit(mixed, {"actions": "zscore"})
    assert (2,) in read
    assert (8, 8, 3) not in read
    frames = mixed[:]["frames/base"][mixed[:]["masks/frames/base"]]
    assert_statistics_of(mixed.stats("frames"), frames.reshape(-1, 3))


@pytest.mark.parametrize("per_offset", [False, True])
def test_a_normalizer_of_windows_clips_only_on_request(store, tmp_path, per_offset):
    windows = store.windows(5)
    batch, found = windows[:], windows.stats("actions", per_offset)
    expected = 2 * (batch["actions"] - found["q01"]) / (found["q99"] - found["q01"]) - 1
    assert abs(expected).max() > 1
    for clip in (False, True):
        methods = {"actions": "quantile", "rewards": "zscore"}
        Normalizer.fit(windows, methods, clip=clip, per_offset=per_offset).save(tmp_path / "n.json")
        normalize = Normalizer.load(tmp_path / "n.json")
        served = windows.map(normalize)[:]
        on_device = normalize({"actions": torch.from_numpy(batch["actions"])})
        for each in (served, on_device):
            wanted = expected.clip(-1, 1) if clip else expected
            np.testing.assert_allclose(each["actions"], wanted, atol=1e-5)
        assert served["rewards"].max() > 1


def test_goals_are_scaled_as_their_field_is(store):
    transitions = store.transitions(goals={"goal": epistore.Goals(current=1)})
    for source in (store, transitions):
        normalize = Normalizer.fit(source, {"observations": "zscore"})
        for batch in (normalize(transitions[:]), transitions.map(normalize, "observations")[:]):
            np.testing.assert_array_equal(batch["goal/observations"], batch["observations"])
            assert abs(batch["observations"]).max() < 3
            assert batch["masks/observations"].dtype == bool
    on_robot = normalize({"observations": np.ones(3), "goal/observations": np.ones(3)})
    np.testing.assert_array_equal(*on_robot.values())


def test_what_has_no_statistics_is_refused(store):
    halved = store.windows(4).map(lambda batch: batch | {"actions": batch["actions"][:, ::2]})
    for call, message in [
        (lambda: Normalizer.fit(store, {"actions": "zscore"}, per_offset=True), "no offsets"),
        (lambda: Normalizer.fit(store, {"actions": "zscore"}, clip=True), "clip cuts"),
        (lambda: store.windows(2).stats("frames", per_offset=True), "per channel"),
        (lambda: store.windows(999, pad=None).stats("actions"), "without windows"),
        (lambda: store.windows(2).stats("*s"), "one field"),
        (lambda: halved.stats("actions"), "must change its mask"),
    ]:
        with pytest.raises(epistore.EpistoreError, match=message):
            call()
