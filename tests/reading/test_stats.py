import json

import numpy as np
import pytest

import epistore
from tests.stores import make_store, write


def reference(values):
    values = values.astype(np.float64)
    quantiles = {f"q{q:02}": np.nanquantile(values, q / 100, axis=0) for q in (1, 10, 50, 90, 99)}
    simple = {"mean": np.nanmean, "std": np.nanstd, "min": np.nanmin, "max": np.nanmax}
    return {name: of(values, axis=0) for name, of in simple.items()} | quantiles


@pytest.fixture(params=["in memory", "in passes"])
def _memory(request, monkeypatch):
    if request.param == "in passes":
        monkeypatch.setattr("epistore.core.stats.MAX_VALUES_IN_MEMORY", 0)
        monkeypatch.setattr("epistore.reading.episodes._SCAN_BYTES", 1000)


@pytest.mark.usefixtures("_memory")
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "i8", "u2", "?"])
def test_stats_are_numpys_over_the_valid_steps_of_the_view(path, dtype):
    random = np.random.default_rng(0)
    episodes = []
    for number in range(6):
        values = (random.standard_normal((40 + number, 2, 3)) * 9 * number).astype("f8")
        values = np.abs(values) if dtype == "u2" else values > 0 if dtype == "?" else values
        episodes.append({"x": values.astype(dtype), "masks": random.random(len(values)) > 0.2})
        if dtype[0] == "f":
            episodes[-1]["x"][3, 0, 1] = np.nan
    found = write(path, episodes, per_part=4).select([4, 1, 2]).stats("x")
    expected = reference(
        np.concatenate([episodes[i]["x"][episodes[i]["masks"]] for i in (4, 1, 2)])
    )
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, rtol=1e-12, atol=1e-12, err_msg=name)


@pytest.mark.usefixtures("_memory")
def test_a_small_spread_around_a_large_value_keeps_its_digits(path):
    values = (10_000 + np.random.default_rng(0).standard_normal(5000) / 100).astype(np.float32)
    found = write(path, [{"x": rows} for rows in np.split(values, 10)]).stats("x")
    assert found["std"] == pytest.approx(values.astype(float).std(), rel=1e-9)


def test_frames_have_stats_per_channel(path):
    store, episodes = make_store(path, [5, 9], "lz4")
    pixels = np.concatenate([e["frames/top"] for e in episodes]).reshape(-1, 3)
    for name, values in reference(pixels).items():
        np.testing.assert_allclose(store.stats("frames/top")[name], values, rtol=1e-12)


@pytest.mark.parametrize("method", ["zscore", "minmax", "quantile"])
def test_a_normalizer_scales_inverts_and_survives_without_its_store(path, tmp_path, method):
    import torch

    values = np.random.default_rng(0).normal([5, 10_000, 3], [2, 1, 0], (500, 3)).astype("f4")
    store = write(path, [{"actions": values}, {"actions": values * 100}])
    epistore.Normalizer.fit(store.select([0]), {"act*": method}).save(tmp_path / "n.json")
    assert json.loads((tmp_path / "n.json").read_text())["fields"]["actions"]["scale"][2] == 1
    normalize = epistore.Normalizer.load(tmp_path / "n.json")
    scaled = normalize({"actions": values, "other": 1})
    assert scaled["other"] == 1
    found = reference(scaled["actions"])
    ends = {"zscore": ("mean", "std"), "minmax": ("min", "max"), "quantile": ("q01", "q99")}[method]
    np.testing.assert_allclose(found[ends[0]][:2], 0 if method == "zscore" else -1, atol=1e-3)
    np.testing.assert_allclose(found[ends[1]][:2], 1, atol=1e-3)
    assert not scaled["actions"][:, 2].any()
    as_tensors = normalize({"next/actions": torch.from_numpy(values)})["next/actions"]
    assert as_tensors.dtype == torch.float32
    np.testing.assert_array_equal(as_tensors, scaled["actions"])
    np.testing.assert_allclose(normalize.invert(scaled)["actions"], values, rtol=1e-6, atol=1e-6)
    assert normalize({"actions": torch.zeros(2, 3, device="meta")})["actions"].is_meta


def test_a_normalizer_refuses_what_it_would_get_wrong(path):
    store, _ = make_store(path, [5])
    normalize = epistore.Normalizer.fit(store, {"actions": "zscore", "frames/top": "minmax"})
    assert normalize(store.read(0))["frames/top"].min() == -1
    with pytest.raises(epistore.EpistoreError, match="shape"):
        normalize({"actions": np.zeros((2, 1))})
    with pytest.raises(KeyError, match="none of the fields"):
        normalize.invert({"action": np.zeros(2)})
    with pytest.raises(epistore.EpistoreError, match="Did you mean 'zscore'"):
        epistore.Normalizer.fit(store, {"actions": "z-score"})


@pytest.mark.usefixtures("_memory")
@pytest.mark.parametrize("map_limit", [0, 9999])
def test_wide_rows_are_taken_in_groups_of_dimensions(path, monkeypatch, map_limit):
    monkeypatch.setattr("epistore.core.stats._MIN_GROUP_VALUES", 0)
    monkeypatch.setattr("epistore.io.mapping.map_limit", lambda: map_limit)
    values = np.random.default_rng(0).random((70, 2, 150), np.float32)
    found = write(path, [{"x": values}]).stats("x")
    for name, expected in reference(values).items():
        np.testing.assert_allclose(found[name], expected, rtol=1e-9)


@pytest.mark.parametrize("method", ["quantile", "minmax", "zscore"])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_joint_that_only_jitters_is_not_scaled_up(path, method, dtype):
    jitter = np.tile(np.float32([1.5, np.nextafter(np.float32(1.5), np.float32(2))]), 500)
    actions = np.stack([jitter, np.linspace(0, 1e-6, 1000)], axis=1).astype(dtype)
    actions[:5, 0] = 1.0 if method == "quantile" else 1.5
    normalize = epistore.Normalizer.fit(write(path, [{"actions": actions}]), {"actions": method})
    moved, small = normalize({"actions": np.array([1.0, 1e-6])})["actions"]
    assert moved == pytest.approx(-0.5, abs=1e-6)
    assert 1 <= round(small, 5) < 2  # small values that really vary are scaled
