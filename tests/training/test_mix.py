import pickle
from collections import Counter

import numpy as np
import pytest
from torch.utils.data import DataLoader

import epistore
from epistore.loading.datasets import sampler_of
from tests.expected import assert_same
from tests.stores import episode, make_store, write


@pytest.fixture(params=[("raw", 8), ("raw", 64), ("lz4", 8)], ids=str)
def unlike(request, tmp_path):
    codec, size = request.param
    a, _ = make_store(tmp_path / "a", [10, 20], codec, size=size, width=2)
    wrist = {"frames/wrist": episode(9, 7)["frames/top"]}
    b = write(tmp_path / "b", [episode(5, 7, size, width=5) | wrist], codec)
    return a, b


@pytest.mark.parametrize("kind", ["windows", "transitions"])
def test_each_window_is_its_sources_padded_and_masked(unlike, kind):
    def served(store):
        return store.windows(3, pad={"actions": -1}) if kind == "windows" else store.transitions()

    sources = [served(store) for store in unlike]
    mixed = pickle.loads(pickle.dumps(epistore.mix(dict(zip("ab", sources, strict=True)))))
    assert len(mixed) == 37
    order = np.random.default_rng(0).permutation(37)
    mixed[order[::-1]]  # leaves other pixels in the buffers
    batch = mixed[order]
    for row, index in enumerate(order):
        source = int(index >= 30)
        expected = sources[source][index - 30 * source]
        width = expected["actions"].shape[-1]
        assert batch["source"][row] == source
        assert batch["masks/dims/actions"][row].tolist() == [dim < width for dim in range(5)]
        assert not batch["actions"][row, ..., width:].any()
        assert_same(batch["actions"][row, ..., :width], expected.pop("actions"))
        for key in batch.keys() - {"source", "actions", "masks/dims/actions"}:
            assert_same(batch[key][row], expected.get(key, np.zeros_like(batch[key][row])), key)


def test_an_epoch_has_the_weights_and_every_window(tmp_path):
    sizes = {"a": 700, "b": 45, "c": 9}
    sources = {
        n: write(tmp_path / n, [{"x": np.arange(size)}]).windows(1) for n, size in sizes.items()
    }
    mixed = epistore.mix(sources, weights={"c": 0, "b": 0.3, "a": 0.7})
    for loader in (epistore.Loader(mixed, 64), DataLoader(mixed, 64, shuffle=True)):
        seen = Counter(
            pair
            for b in loader
            for pair in zip(b["source"].tolist(), b["step"].tolist(), strict=True)
        )
        assert [seen[0, step] for step in range(700)] == [1] * 700
        assert {seen[1, step] for step in range(45)} == {6, 7}
        assert seen.total() == 1000


@pytest.mark.parametrize(
    ("fields", "length", "message"),
    [
        ({"observations": np.ones((3, 4, 3))}, 2, r"'observations' is float64\[2, 3\] in 'a'"),
        ({"frames/top": np.ones((3, 8, 8, 1), "u1")}, 2, "'frames/top' is.*one size"),
        ({"frames/top": np.ones((3, 8, 8, 3), "u2")}, 2, "'frames/top' is.*one dtype"),
        ({"frames/top": np.ones((3, 9, 9, 3), "u1")}, 2, "'frames/top' is.*--resize"),
        ({"actions": np.ones((3, 5), "i8")}, 2, "'actions' is float32.*int64"),
        ({"more": np.ones(3)}, 2, "'more' is in the source 'b' but not in 'a'"),
        ({}, [[0, 1]], "same offsets"),
    ],
)
def test_any_other_difference_is_refused_by_name(tmp_path, fields, length, message):
    a, b = write(tmp_path / "a", [episode(0, 3)]), write(tmp_path / "b", [episode(0, 3) | fields])
    with pytest.raises(epistore.EpistoreError, match=message):
        epistore.mix({"a": a.windows(2), "b": b.windows(length)})


def test_steps_of_scalar_actions_are_not_taken_for_a_width(path):
    store = write(path, [{"actions": [1, 2, 3]}])
    first = epistore.mix({"a": store.windows(2), "b": store.windows(3)})[0]
    assert (first["actions"].tolist(), first["masks/actions"].tolist()) == ([1, 2, 0], [1, 1, 0])
    assert "masks/dims/actions" not in first
    for weights in ({"b": 1}, {"a": -1}, {"a": 0}, {"a": float("nan")}):
        with pytest.raises(epistore.EpistoreError, match="weights"):
            epistore.mix({"a": store.windows(2)}, weights)


def test_over_many_epochs_of_a_loader_no_window_is_favoured(tmp_path):
    a, b = (write(tmp_path / str(n), [{"x": np.arange(n)}]).windows(1) for n in (10, 15))
    loader = epistore.Loader(epistore.mix({"a": a, "b": b}, {"a": 1, "b": 1}), 7)
    steps = [
        step for _ in range(10) for b in loader for step in b["step"][b["source"] == 0].tolist()
    ]
    assert np.bincount(steps).tolist() == [15] * 10


def test_the_remedy_fits_the_difference(tmp_path):
    a, b = (write(tmp_path / t, [{"x": np.ones(3, t)}]).windows(1) for t in ("f4", "i8"))
    with pytest.raises(epistore.EpistoreError, match="one dtype") as caught:
        epistore.mix({"a": a, "b": b})
    assert "resize" not in str(caught.value)


def test_narrower_vectors_and_shorter_windows_are_padded_and_masked(tmp_path):
    def robot(name, width, dtype, offsets, history):
        values = np.arange(1, 1 + 6 * width).reshape(6, width).astype(dtype)
        fields = {"actions": values, "observations": values[::-1], "said": list("abcdef")}
        fields["frames/top"] = episode(width, 6)["frames/top"]
        windows = {"actions": offsets, "said": offsets, "observations": history, "frames": history}
        return write(tmp_path / name, [fields]).windows(windows, pad="edge")

    sources = {"a": robot("a", 2, "f2", 4, [0]), "b": robot("b", 3, "i2", 2, [-2, -1, 0])}
    mixed = epistore.mix(sources, pad_to={"actions": 5})
    order = np.random.default_rng(0).permutation(12)
    batch = mixed[order]
    for row, index in enumerate(order):
        own = sources["ab"[index // 6]][index % 6]
        for key, shape in {"actions": (4, 5), "observations": (3, 3)}.items():
            expected, real = np.zeros(shape, "f4"), np.zeros(shape[0], bool)
            count, width = own[key].shape
            steps = slice(count) if key == "actions" else slice(-count, None)  # a history ends now
            expected[steps, :width], real[steps] = own[key], own[f"masks/{key}"]
            assert_same(batch[key][row], expected)
            assert_same(batch[f"masks/{key}"][row], real)
            assert_same(batch[f"masks/dims/{key}"][row], np.arange(shape[1]) < width)
        assert batch["said"][row].tolist() == [*own["said"], "", ""][:4]
        frames = np.concatenate([np.zeros((2, 8, 8, 3), "u1"), own["frames/top"]])[-3:]
        assert_same(batch["frames/top"][row], frames)


def test_the_anchors_of_shorter_windows_line_up(path):
    store = write(path, [{"actions": np.arange(1.0, 10)}])

    def mixed(*offsets):
        return epistore.mix({str(each): store.windows({"actions": each}) for each in offsets})

    batch = mixed([-2, -1, 0, 1, 2], [-1, 0, 1], [-1, 0], [0, 1])[[4, 13, 22, 31]]
    expected = np.array([[3.0, 4, 5, 6, 7], [0, 4, 5, 6, 0], [0, 4, 5, 0, 0], [0, 0, 5, 6, 0]])
    assert_same(batch["actions"], expected)
    assert_same(batch["masks/actions"], expected > 0)
    with pytest.raises(epistore.EpistoreError, match="anchors of 'actions' cannot line up"):
        mixed([-1, 0], [0, 1, 2])


def test_pad_to_covers_next_values_and_goals_and_never_cuts(unlike):
    goals = {"goal": epistore.Goals(current=1)}
    sources = {str(n): store.transitions(goals=goals) for n, store in enumerate(unlike)}
    batch = epistore.mix(sources, pad_to={"observations": 4})[[0, 36]]
    for key in ("observations", "next/observations", "goal/observations"):
        assert batch[key].shape == (2, 4)
        assert batch[f"masks/dims/{key}"].tolist() == [[True, True, True, False]] * 2
    assert batch["masks/goal/frames/wrist"].tolist() == [False, True]
    assert_same(batch["goal/frames/wrist"], batch["frames/wrist"])
    for wrong in ({"actions": 4}, {"rewards": 4}, {"frames/top": 4}, {"action": 9}, 32):
        with pytest.raises(epistore.EpistoreError, match=r"pad_to|no field 'action'"):
            epistore.mix(sources, pad_to=wrong)


def test_only_an_exact_mix_asks_its_order_for_proportions(unlike):
    sources, weights = {"a": unlike[0].windows(1), "b": unlike[1].windows(1)}, {"a": 1, "b": 1}
    exact = epistore.mix(sources, weights, exact=True).map(dict).rename({"actions": "moves"})
    assert sampler_of(exact).quotas() == [30, 30]
    assert sampler_of(epistore.mix(sources, weights)).quotas() is None


def named(path, names):
    """Each dimension holds 10 times the number of its letter, plus the step."""
    values = np.array([[10.0 * ord(name) + step for name in names] for step in range(3)])
    fields = {"observations": values, "actions": -values}
    return epistore.ingest(
        [epistore.Episode(fields, names=dict.fromkeys(fields, tuple(names)))], path
    )


@pytest.mark.parametrize(
    ("robots", "expected"),
    [
        (["xg", "gx"], ["xg", "xg"]),
        (["gx", "xyzg"], ["x..g", "xyzg"]),
        (["abcg", "xyg", "yx"], ["abcg", "xy.g", "xy.."]),
        (["abg", "gxa"], ["abg", "axg"]),
        (["ab", "xxa"], [".ba", "xxa"]),
    ],
)
@pytest.mark.parametrize("kind", ["windows", "transitions"])
def test_dimensions_of_one_name_line_up(tmp_path, robots, expected, kind):
    stores = {names: named(tmp_path / names, names) for names in robots}
    sources = {
        names: store.windows(1 + len(names) % 2) if kind == "windows" else store.transitions()
        for names, store in stores.items()
    }
    mixed = epistore.mix(sources)
    order = np.arange(len(mixed))[::-1]
    kept = next(iter(epistore.Loader(mixed, len(mixed), shuffle=False, resident=True)))
    batch = {key: values[order] for key, values in mixed[order].items()}
    np.testing.assert_equal({key: values.numpy() for key, values in kept.items()}, batch)
    for number, (own, letters) in enumerate(zip(robots, expected, strict=True)):
        first = {key: values[3 * number] for key, values in batch.items()}
        is_real = np.array([letter != "." for letter in letters])
        values = np.array([10.0 * ord(letter) for letter in letters]) * is_real
        assert_same(np.atleast_2d(first["observations"])[0], values)
        assert_same(np.atleast_2d(first["actions"])[0], 0 - values)
        assert (first.get("masks/dims/actions", True) == is_real).all()
        if kind == "transitions":
            assert_same(first["next/observations"], values + is_real)
        robot = mixed.preprocessing(own)
        robot.observe({"observations": stores[own].read(0)["observations"][0]})
        assert_same(robot.act({"actions": first["actions"]})["actions"], sources[own][0]["actions"])
    assert mixed.fields["actions"].names == {"xg": ("x", "g"), "gx": tuple("xyzg")}.get(robots[0])


def test_a_normalizer_leaves_the_padding_of_its_own_source_alone(tmp_path):
    small, large = (named(tmp_path / names, names).windows(2) for names in ("ab", "abc"))
    normalize = epistore.Normalizer.fit(small, {"actions": "zscore"})
    mixed = epistore.mix({"small": small.map(normalize), "large": large}, pad_to={"actions": 5})
    restored = normalize.invert(mixed[:3])["actions"]
    np.testing.assert_allclose(restored[..., :2], small[:]["actions"], atol=1e-9)
    assert not restored[..., 2:].any()
    for batch in (mixed[:], {"actions": mixed[:3]["actions"]}):
        with pytest.raises(epistore.EpistoreError, match=r"preprocessing\(source\).act"):
            normalize.invert(batch)


def test_a_dataloader_gives_other_extra_windows_in_each_epoch(tmp_path):
    sources = {name: make_store(tmp_path / name, [4])[0].windows(1) for name in "ab"}
    loader = DataLoader(epistore.mix(sources, {"a": 5, "b": 4}), 9)
    assert [next(iter(loader))["step"][4].item() for _ in range(4)] == [0, 1, 2, 3]


def test_resident_sources_keep_their_own_padding_and_what_they_compute(tmp_path):
    plain, _ = make_store(tmp_path / "plain", [3])
    timed = write(tmp_path / "timed", [episode(0, 3) | {"timesteps": np.array([7, 8, 9])}])
    sources = {"low": (plain, -1), "high": (plain, 5), "timed": (timed, 2)}
    mixed = epistore.mix(
        {k: s.windows(2, ["rewards", "timesteps"], pad=pad) for k, (s, pad) in sources.items()}
    )
    [batch] = epistore.Loader(mixed, 9, shuffle=False, resident=True)
    assert batch["rewards"][2::3].tolist() == [[3, -1], [3, 5], [3, 2]]
    assert batch["timesteps"][:, 0].tolist() == [0, 1, 2, 0, 1, 2, 7, 8, 9]
