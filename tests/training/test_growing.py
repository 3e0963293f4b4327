"""Samplers over a store that gains episodes."""

import numpy as np
import pytest

import epistore
from epistore.loading.datasets import sampler_of
from epistore.reading.episodes import StoredEpisodes
from epistore.sampling.sampler import Draw


def record(path, numbers):
    with epistore.Writer(path, append=path.exists()) as writer:
        for number in numbers:
            values = np.random.default_rng(number).normal(size=(4 + number, 5)).astype(np.float32)
            fields = {"observations": values[:, :2], "actions": values[:, 2:4]}
            fields |= {"rewards": values[:, 4], "moving": values[:, 0] > -0.5}
            attrs = {"fps": 10 + 5 * (number % 2)} | ({"task": "push"} if number < 3 else {})
            writer.add(fields, attrs=attrs)
    return epistore.open(path)


KINDS = {
    "windows": lambda s: s.windows(3, ["actions", "returns_to_go", "timesteps"], attrs="task"),
    "inside": lambda s: s.windows([-2, 0], pad=None),
    "flagged": lambda s: s.windows(3, anchors="moving", rate=10, pad=None),
    "goals": lambda s: s.transitions(goals={"goal": epistore.Goals(future=0.5, random=0.5)}),
    "mapped": lambda s: (
        s.windows(2)
        .map(epistore.Relative({"actions": "observations"}))
        .rename({"actions": "moves"})
    ),
    "transitions": lambda s: s.transitions(n_step=2),
    "mix": lambda s: epistore.mix(
        {"a": s.windows(2), "b": s.windows([0, 3])},
        {"a": 1, "b": 3},
        pad_to={"actions": 4},
        exact=True,
    ),
}


def assert_same_samples(found, expected):
    assert found.identity() == expected.identity()
    draw = Draw(np.arange(len(expected)), epochs=1, seed=2)
    np.testing.assert_equal(found.gather(draw), expected.gather(draw))


@pytest.mark.parametrize("kind", KINDS)
def test_a_refreshed_sampler_equals_a_new_one_and_reads_only_new_episodes(
    kind, tmp_path, monkeypatch
):
    path, make = tmp_path / "s.zarr", KINDS[kind]
    before = sampler_of(make(record(path, range(3))))
    before.gather(Draw(np.arange(2)))
    assert before.refreshed() is before
    after, read = sampler_of(make(record(path, range(3, 5)))), set()
    with monkeypatch.context() as patch:
        for name in ("scan", "attr_values"):

            def spy(self, key, method=getattr(StoredEpisodes, name)):  # noqa: B008
                read.update(self.indices.tolist())
                return method(self, key)

            patch.setattr(StoredEpisodes, name, spy)
        refreshed = before.refreshed()
        refreshed.gather(Draw(np.arange(2)))
    assert read <= {3, 4}
    assert set(refreshed.episode_counts()) == {5}
    assert_same_samples(refreshed, after)
    assert_same_samples(after.with_first_episodes(before.episode_counts()), before)


def test_anchors_from_an_array_cannot_grow(tmp_path):
    store = record(tmp_path / "s.zarr", [0])
    sampler = sampler_of(store.windows(1, anchors=np.ones(4, bool)))
    assert sampler.refreshed() is sampler
    record(tmp_path / "s.zarr", [1])
    with pytest.raises(epistore.EpistoreError, match=r"anchors= was given as an array.*bool field"):
        sampler.refreshed()
