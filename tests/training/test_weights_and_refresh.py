import json
from itertools import islice

import numpy as np
import pytest
import torch

import epistore
from epistore import Loader
from epistore.sampling.order import InProportion, Shuffled
from epistore.sampling.weights import Weights
from tests.expected import Expected
from tests.stores import write


def counting(first, count):
    return {"observations": np.arange(first, first + count)}


def values(batches):
    return [value for batch in batches for value in batch["observations"].reshape(-1).tolist()]


@pytest.fixture
def windows(path):
    return write(path, [counting(0, 7), counting(7, 13)]).windows(1)


def append(path, first, count):
    with epistore.Writer(path, append=True) as writer:
        writer.add(counting(first, count))


@pytest.mark.parametrize("count", [1, 2, 5, 64, 1000])
def test_the_tree_finds_what_a_running_sum_finds(count):
    random = np.random.default_rng(count)
    plain = random.integers(1, 4, count).astype(float)
    weights = Weights(plain, count)
    for _ in range(5):
        shares = np.append(random.random(300), 0)
        expected = np.searchsorted(plain.cumsum(), shares * plain.sum(), side="right")
        assert weights.at(shares).tolist() == expected.tolist()
        assert plain[weights.at(np.ones(1))] > 0
        changed = random.permutation(len(plain))[1:9]
        plain[changed] = random.integers(0, 4, len(changed))
        weights.set(changed, plain[changed])
        weights.grow(len(plain) + 3)
        weights.set(np.arange(3) + len(plain), 2)
        plain = np.append(plain, [2] * 3)


def test_windows_are_drawn_as_often_as_their_weights_say(windows):
    weights = np.arange(20) % 4
    loader = Loader(windows, 8, weights=weights)
    assert len(values(loader)) == 20
    batches = list(islice(loader.forever(), 3000))
    for batch in batches[:9]:
        assert batch["window"].tolist() == values([batch])
        np.testing.assert_allclose(batch["probability"], weights[batch["window"]] / 30, 1e-6)
    shares = np.bincount(values(batches), minlength=20) / 24_000
    np.testing.assert_allclose(shares, weights / 30, rtol=0.15)


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("shuffle_buffer", [None, "1MB"])
def test_new_weights_take_effect_within_the_stated_batches(windows, workers, shuffle_buffer):
    loader = Loader(windows, 2, weights=np.ones(20), workers=workers, shuffle_buffer=shuffle_buffer)
    batches = loader.forever()
    for only in (3, 11, 5, 19, 0, 7):
        next(batches)
        loader.set_weights(torch.arange(20), (torch.arange(20) == only).float().requires_grad_())
        assert values(islice(batches, 4 + workers, 8 + workers)) == [only] * 8


def test_weighted_draws_resume_exactly_on_other_ranks(windows):
    weights = np.linspace(0, 1, 20)
    whole, first = (Loader(windows, 3, seed=2, weights=weights) for _ in range(2))
    expected = values(islice(whole.forever(), 20))
    seen = values(islice(first.forever(), 4))
    ranks = [Loader(windows, 2, weights=weights, rank=r, world_size=2) for r in range(2)]
    for loader in ranks:
        loader.load_state_dict(json.loads(json.dumps(first.state_dict())))
    steps = islice(zip(*(loader.forever() for loader in ranks), strict=True), 12)
    assert seen + values(batch for step in steps for batch in step) == expected
    with pytest.raises(epistore.EpistoreError, match="with weights"):
        Loader(windows, 2).load_state_dict(first.state_dict())


def test_a_rank_that_is_left_over_gets_a_real_draw_and_no_filler(windows):
    (batch,) = Loader(windows, 15, weights=np.ones(20), rank=2, world_size=3, drop_last=False)
    assert batch["window"].tolist() == values([batch])
    assert batch["probability"].tolist() == [pytest.approx(1 / 20)]


def test_weights_that_cannot_be_are_refused(windows):
    for weights, message in [
        (np.ones(19), "each of 20"),
        (np.zeros(20), "add up to 0"),
        (np.full(20, np.nan), "NaN"),
        (-np.ones(20), "negative"),
    ]:
        with pytest.raises(epistore.EpistoreError, match=message):
            Loader(windows, 2, weights=weights)
    with pytest.raises(epistore.EpistoreError, match="no weights"):
        Loader(windows, 2).set_weights([0], [1])
    with pytest.raises(epistore.EpistoreError, match="no window 20"):
        Loader(windows, 2, weights=np.ones(20)).set_weights([20], [1])


@pytest.mark.parametrize("options", [{}, {"workers": 2}, {"resident": True}], ids=str)
def test_refresh_takes_in_new_episodes(windows, path, options):
    loader = Loader(windows, 5, **options)
    assert loader.refresh() == 0
    batches = iter(loader)
    seen = values(islice(batches, 1))
    append(path, 20, 5)
    assert loader.refresh() == 5
    assert sorted(seen + values(batches)) == list(range(20))  # a `for` ends its epoch first
    assert sorted(values(loader)) == list(range(25))
    batches = loader.forever()
    next(batches)
    append(path, 25, 5)
    epistore.compact(path)  # which moves episodes, and changes none
    loader.refresh()
    resumed = Loader(epistore.open(path).windows(1), 5)
    resumed.load_state_dict(loader.state_dict())
    following = values(islice(batches, 6))
    assert sorted(following) == list(range(30))
    assert values(islice(resumed.forever(), 6)) == following


def test_new_windows_get_the_largest_weight(windows, path):
    loader = Loader(windows, 50, weights=np.zeros(20) + (np.arange(20) == 4) * 3)
    batches = loader.forever()
    next(batches)
    append(path, 20, 30)
    loader.refresh()
    batch = next(batches)
    assert set(values([batch])) <= {4, *range(20, 50)}
    np.testing.assert_allclose(batch["probability"], 1 / 31)


def test_a_state_survives_an_append(windows, path):
    loader = Loader(windows, 4)
    batches = iter(loader)
    next(batches)
    state, rest = loader.state_dict(), values(batches)
    append(path, 20, 4)
    for is_endless in (False, True):
        resumed = Loader(epistore.open(path).windows(1), 4)
        resumed.load_state_dict(state)
        found = (
            values(islice(resumed.forever(), 10)) if is_endless else values([*resumed, *resumed])
        )
        assert found[:16] == rest
        assert sorted(found[16:]) == list(range(24))
    with pytest.raises(epistore.EpistoreError, match="other data"):
        Loader(epistore.compact(path, drop=[0]).windows(1), 4).load_state_dict(state)


def test_refresh_refuses_a_view_and_a_store_that_lost_a_field(windows, path):
    with pytest.raises(epistore.EpistoreError, match="whole store"):
        Loader(epistore.open(path).select([0]).windows(1), 2).refresh()
    epistore.edit(path, rename={"observations": "y"})
    with pytest.raises(epistore.EpistoreError, match="fields were dropped, renamed"):
        Loader(windows, 2).refresh()


def numbered(number):
    return {"x": 10 * number + np.arange(4), "rewards": np.full(4, number)}


@pytest.mark.parametrize("is_endless", [False, True])
def test_a_running_loop_follows_drops_and_edits_at_once(path, is_endless):
    store = write(path, [Expected(numbered(n), attrs={"number": n}) for n in range(6)])
    windows = store.windows(1, ["x", "returns_to_go"], anchors="masks", attrs="number")
    loader = Loader(windows, 2, numpy=True)
    batches = loader.forever() if is_endless else iter(loader)
    list(islice(batches, 3))
    epistore.compact(path, drop=[0, 2])
    epistore.edit(path, labels={0: {"masks": [(0, 3, False)]}}, attrs={1: {"number": -3}})
    with epistore.Writer(path, append=True) as writer:
        writer.add(numbered(6), {"number": 6})
    assert loader.refresh() == 1 + 4  # the masked episode has other windows, and one is new
    rest = list(islice(batches, 40))
    assert len(rest) == (40 if is_endless else 7)
    expected = {13: (1, 1)} | {
        10 * n + t: (n * (4 - t), -3 if n == 3 else n) for n in (3, 4, 5, 6) for t in range(4)
    }
    served = {
        x: (total, number)
        for batch in (*rest, *(() if is_endless else loader))
        for [x], [total], number in zip(
            batch["x"], batch["returns_to_go"], batch["number"], strict=True
        )
    }
    assert served == expected
    again = epistore.open(path).windows(1, ["x", "returns_to_go"], anchors="masks")
    Loader(again, 2).load_state_dict(loader.state_dict())


def test_priorities_stay_with_their_windows_in_a_store_of_bounded_size(path):
    store = write(path, map(numbered, range(4)))
    loader = Loader(store.windows(1), 8, numpy=True, weights=1.0 + np.arange(16))
    weights = {10 * n + t: 1.0 + 4 * n + t for n in range(4) for t in range(4)}
    batches = loader.forever()
    for number in range(4, 9):
        batch = next(batches)
        epistore.compact(path, drop=[0])
        with epistore.Writer(path, append=True) as writer:
            writer.add(numbered(number))
        epistore.clean(path)
        assert loader.refresh() == 4
        loader.set_weights(batch["window"], batch["x"][:, 0] % 7 + 1)  # from before the refresh
        weights |= {x: x % 7 + 1 for x in batch["x"][:, 0].tolist()}
        weights = {x: weight for x, weight in weights.items() if x // 10 != number - 4}
        weights |= dict.fromkeys(numbered(number)["x"].tolist(), 16.0)
        for batch in islice(batches, 3):
            expected = [weights[x] / sum(weights.values()) for x in batch["x"][:, 0].tolist()]
            np.testing.assert_allclose(batch["probability"], expected, rtol=1e-6)
            assert batch["x"][:, 0].tolist() == [sorted(weights)[at] for at in batch["window"]]


@pytest.mark.parametrize("sizes", [[50, 50], [75, 0, 25], [20, 60, 40, 40]])
def test_any_stretch_of_positions_holds_the_sources_in_proportion(sizes):
    order, total = InProportion(sizes, [Shuffled(size, 0) for size in sizes]), sum(sizes)
    whole = order.pick(0, 0, total).indices
    assert sorted(whole) == list(range(total))
    for start in range(total - 8):
        indices = order.pick(0, start, start + 8).indices
        assert indices.tolist() == whole[start : start + 8].tolist()
        counts = np.bincount(np.cumsum(sizes).searchsorted(indices, "right"), minlength=len(sizes))
        assert counts.tolist() == [8 * size // total for size in sizes]
