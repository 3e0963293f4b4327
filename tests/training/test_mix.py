import pickle
from collections import Counter

import numpy as np
import pytest
from torch.utils.data import DataLoader

import epistore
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
        ({"observations": np.ones((3, 4))}, 2, r"'observations' is float64\[2, 3\] in 'a'"),
        ({"frames/top": np.ones((3, 9, 9, 3), "u1")}, 2, "'frames/top' is.*--resize"),
        ({"actions": np.ones((3, 5))}, 2, "'actions' is float32.*float64"),
        ({"more": np.ones(3)}, 2, "'more' is in the source 'b' but not in 'a'"),
        ({}, 3, "same offsets"),
    ],
)
def test_any_other_difference_is_refused_by_name(tmp_path, fields, length, message):
    a, b = write(tmp_path / "a", [episode(0, 3)]), write(tmp_path / "b", [episode(0, 3) | fields])
    with pytest.raises(epistore.EpistoreError, match=message):
        epistore.mix({"a": a.windows(2), "b": b.windows(length)})


def test_steps_of_scalar_actions_are_not_taken_for_a_width(path):
    store = write(path, [{"actions": [1, 2, 3]}])
    with pytest.raises(epistore.EpistoreError, match="same offsets"):
        epistore.mix({"a": store.windows(2), "b": store.windows(3)})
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
    a, b = (write(tmp_path / t, [{"x": np.ones(3, t)}]).windows(1) for t in ("f4", "f8"))
    with pytest.raises(epistore.EpistoreError, match="one dtype") as caught:
        epistore.mix({"a": a, "b": b})
    assert "resize" not in str(caught.value)
