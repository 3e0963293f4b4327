import gc
import json
import os
import subprocess
import sys
import threading
import tracemalloc
from itertools import islice

import numpy as np
import pytest
import torch

import epistore
from epistore import Loader
from epistore.sampling.order import epoch_order
from tests.expected import assert_same
from tests.stores import make_store, shard_of, write


@pytest.fixture(scope="module")
def counting(tmp_path_factory):
    """Windows whose step is their index, for any count up to 200."""
    store = write(tmp_path_factory.mktemp("counting") / "s", [{"x": np.arange(200)}])
    return lambda count: store.windows(1, anchors=slice(count))


def steps(batches):
    return [step for batch in batches for step in batch["step"].tolist()]


def in_lockstep(loaders):
    return steps(batch for step in zip(*loaders, strict=True) for batch in step)


@pytest.mark.parametrize("workers", [0, 1, 3])
def test_batches_are_the_windows_and_stay_the_callers(path, workers):
    store, _ = make_store(path, [9, 30, 1], "raw", per_part=2, size=48)
    windows = store.windows(4)
    loader = Loader(windows, 4, workers=workers)
    keepers = [
        lambda t: t,
        lambda t: t[1:2],
        lambda t: t.numpy()[::2],
        lambda t: t.permute(0, 4, 1, 2, 3),
    ]
    held = []
    for number, batch in enumerate(b for _ in range(3) for b in loader):
        indices = np.array([0, 9, 39])[batch["episode"]] + batch["step"].numpy()
        expected = {key: values.copy() for key, values in windows[indices].items()}
        for key, values in expected.items():
            assert_same(batch[key], values)
        if number % 2:
            keep = keepers[number // 2 % 4]
            held.append((keep(batch["frames/top"]), keep(torch.from_numpy(expected["frames/top"]))))
    for kept, expected in held:
        assert_same(kept, expected)


def test_buffers_are_used_again(path, monkeypatch):
    monkeypatch.setattr("epistore.loading.workers._MAX_GROUP_SIZE", 1)
    store, _ = make_store(path, [200], "raw", size=48)
    assert len({b["frames/top"].data_ptr() for b in Loader(store.windows(4), 4, workers=2)}) <= 5


def test_the_order_depends_on_seed_and_epoch_alone(counting):
    windows = counting(101)
    first = Loader(windows, 8, seed=3)
    epochs = [steps(first), steps(first)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(101))
    assert epochs[0] != epochs[1] != steps(Loader(windows, 8, seed=4))
    other = Loader(windows, 5, seed=3, workers=2)
    assert [steps(other), steps(other)] == epochs
    assert steps(Loader(windows, 8, shuffle=False, drop_last=True)) == list(range(96))


def test_the_order_never_changes_between_releases():
    """Saved states depend on it. These values pin the algorithm; they prove nothing else."""
    assert epoch_order(10, 0, 0, 0, 10).tolist() == [9, 7, 8, 5, 3, 4, 0, 2, 6, 1]
    assert epoch_order(10**8, 1, 2, 16382, 16386).tolist() == [
        38251532,
        99823533,
        91986999,
        84864161,
    ]


@pytest.mark.parametrize("count", [2**14 + 1, 2**15, 100_003])
def test_a_large_order_is_a_permutation_and_looks_random(count):
    order = epoch_order(count, 0, 0, 0, count)
    assert_same(np.sort(order), np.arange(count))
    assert_same(epoch_order(count, 0, 0, 16_000, 16_385), order[16_000:16_385])
    for other in (np.arange(count), np.roll(order, 1), epoch_order(count, 0, 1, 0, count)):
        assert abs(np.corrcoef(order, other)[0, 1]) < 4 / count**0.5


@pytest.mark.parametrize("count", [1, 5, 97])
@pytest.mark.parametrize("world", range(1, 10))
def test_ranks_take_equally_many_batches_of_one_order(counting, count, world):
    order = steps(Loader(counting(count), 7))

    def ranks(**options):
        return [
            Loader(counting(count), 3, rank=r, world_size=world, **options) for r in range(world)
        ]

    assert in_lockstep(ranks()) == (order if world == 1 else order[: count - count % (3 * world)])
    kept = ranks(drop_last=False)
    assert {len(loader) for loader in kept} == {-(-count // (3 * world))}
    assert [step for step in in_lockstep(kept) if step >= 0] == order
    for batch in (batch for loader in kept for batch in loader):
        assert torch.equal(batch["masks/x"][:, 0], batch["episode"] != -1)


@pytest.mark.parametrize("mixed", [False, True])
def test_a_state_resumes_with_other_ranks_batch_sizes_and_workers(counting, mixed):
    windows = counting(90)
    if mixed:
        windows = epistore.mix({"a": windows, "b": counting(7)}, {"a": 3, "b": 1})
    whole = Loader(windows, 16, seed=5)
    order = [steps(whole) for _ in range(3)]
    before = [Loader(windows, 5, seed=5, rank=rank, world_size=3, workers=2) for rank in range(3)]
    in_lockstep(before)
    seen = in_lockstep(islice(loader, 2) for loader in before)
    assert before[0].state_dict() == before[2].state_dict()
    state = json.dumps(before[0].state_dict())
    assert len(state) < 300
    after = [Loader(windows, 2, rank=rank, world_size=2) for rank in range(2)]
    for loader in after:
        loader.load_state_dict(json.loads(state))
    rest = in_lockstep(after)
    assert seen + rest == order[1][: 30 + len(rest)]
    assert len(order[1]) - len(seen + rest) < 4
    assert in_lockstep(after) == order[2][: len(windows) // 4 * 4]


def test_a_for_starts_the_next_epoch_also_after_a_break(counting):
    reference, loader, resumed = (Loader(counting(20), 4) for _ in range(3))
    epochs = [steps(reference) for _ in range(3)]
    assert steps(islice(loader, 5)) == epochs[0]
    resumed.load_state_dict(loader.state_dict())
    assert steps(resumed) == []
    assert steps(loader) == steps(resumed) == epochs[1]
    resumed.load_state_dict(loader.state_dict())
    assert steps(resumed) == epochs[2]


def test_a_state_from_other_data_is_refused_and_one_from_a_copy_is_not(tmp_path):
    stores = [
        write(tmp_path / n, [{"x": [1, 2]}, {"x": [3, v]}], per_part=1)
        for n, v in zip("abc", (4, 4, 5), strict=True)
    ]
    state = Loader(stores[0].windows(2), 2).state_dict()
    Loader(epistore.compact(stores[1].path).windows(2), 2).load_state_dict(state)
    for windows in (
        stores[2].windows(2),
        stores[0].windows(3),
        stores[0].select([1, 0]).windows(2),
    ):
        with pytest.raises(epistore.EpistoreError, match="other data"):
            Loader(windows, 2).load_state_dict(state)


@pytest.mark.parametrize("count", [3, 50])
def test_forever_gives_full_batches_of_epoch_after_epoch(counting, count):
    reference = Loader(counting(count), 7)
    order = [step for _ in range(60) for step in steps(reference)]
    ranks = [Loader(counting(count), 4, rank=rank, world_size=2, workers=1) for rank in range(2)]
    assert in_lockstep(islice(loader.forever(), 9) for loader in ranks) == order[:72]
    resumed = Loader(counting(count), 5)
    resumed.load_state_dict(ranks[0].state_dict())
    assert steps(islice(resumed.forever(), 20)) == order[72:172]


def test_forever_can_drop_the_rest_of_each_epoch_and_never_spins(counting):
    batches = Loader(counting(5), 2, shuffle=False, drop_last=True).forever()
    assert steps(islice(batches, 4)) == [0, 1, 2, 3] * 2
    for loader in (Loader(counting(0), 2), Loader(counting(1), 2, drop_last=True)):
        with pytest.raises(epistore.EpistoreError, match="cannot fill"):
            next(loader.forever())


def test_a_transform_gets_a_seed_that_a_resumed_run_gets_too(counting):
    def loader(**options):
        return Loader(counting(40), 4, transform=lambda batch, seed: seed, **options)

    first, second = loader(), loader(workers=3)
    seeds = [*first, *first]
    assert len(set(seeds)) == 20
    assert list(islice(second, 3)) == seeds[:3]
    first.load_state_dict(second.state_dict())
    assert list(first) == seeds[3:10]


def test_errors_reach_the_caller_and_threads_end_with_their_loop(path):
    store, _ = make_store(path, [50, 50], per_part=1)
    shard_of(path, "actions", part=1).unlink()
    with pytest.raises(epistore.EpistoreError, match="missing"):
        list(Loader(store.windows(2), 4, shuffle=False, workers=2))
    next(iter(Loader(store.select([0]).windows(2), 4, workers=2)))
    gc.collect()
    for thread in threading.enumerate():
        if thread.name.startswith("epistore"):
            thread.join(30)
            assert not thread.is_alive()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_loader_works_in_a_forked_child(counting):
    loader = Loader(counting(20), 4, workers=2, shuffle=False)
    assert steps(loader) == list(range(20))
    if not (pid := os.fork()):
        os._exit(steps(loader) != list(range(20)))
    assert os.waitpid(pid, 0)[1] == 0


def test_100_million_windows_need_no_memory_per_window(path):
    store = write(path, [{"x": np.zeros(1000, np.int8)}]).select(np.zeros(100_000, int))
    tracemalloc.start()
    windows = store.windows(2)
    batch = next(iter(Loader(windows, 256)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(windows) == 10**8
    assert batch["episode"].max() > 90_000
    assert peak < 200 * len(store)


def test_set_epoch_chooses_the_order_and_keeps_a_state_of_that_epoch(counting):
    reference, loader = Loader(counting(20), 4), Loader(counting(20), 4)
    epochs = [steps(reference) for _ in range(4)]
    batches = iter(loader)
    loader.sampler.set_epoch(2)  # after the iterator was made, as Lightning does
    assert steps(islice(batches, 2)) == epochs[2][:8]
    state = loader.state_dict()
    loader.set_epoch(2)
    assert [steps(loader), steps(loader)] == epochs[2:]
    for epoch, expected in ((2, epochs[2][8:]), (3, epochs[3])):
        loader.load_state_dict(state)
        loader.set_epoch(epoch)
        assert steps(loader) == expected
    with pytest.raises(epistore.EpistoreError, match="epoch"):
        loader.set_epoch(-1)


def test_a_transform_that_seeds_a_global_generator_is_repeatable(counting):
    def augment(batch, seed):
        assert threading.current_thread() is threading.main_thread()
        torch.manual_seed(seed)
        return float(torch.rand(1))

    alone, threaded = (list(Loader(counting(99), 2, transform=augment, workers=k)) for k in (0, 3))
    assert alone == threaded


def test_an_abandoned_loop_ends_quietly_with_its_process(path):
    script = """if True:
        import sys, epistore
        windows = epistore.open(sys.argv[1]).windows(1)
        batches = epistore.Loader(windows, 2, workers=2, numpy=True).forever()
        sys.kept = batches  # so that it outlives the modules that it uses
        next(batches)
    """
    make_store(path, [99])
    done = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
