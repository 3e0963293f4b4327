"""The shuffle buffer and its order, against plain indexing and a count of decoded frames."""

import json
import os
import pickle
import re
import tracemalloc
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import epistore
from epistore import Loader
from epistore.core.colours import frame_pixels
from epistore.format.frames import FramesColumn
from epistore.sampling.lanes import LaneOrder, Lanes
from tests.expected import Expected, assert_same
from tests.stores import episode, flip_bit, make_store, shard_of, write

SIZE = 40
FRAME = SIZE * SIZE * 3 + 200
LENGTHS = [90, 1, 130, 3, *range(60, 96)]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    episodes = []
    for number, length in enumerate(LENGTHS):
        whole = episode(number, length + 1, SIZE)
        steps = {name: values[:-1] for name, values in whole.items()}
        episodes.append(Expected(steps, {"frames/top": whole["frames/top"][-1]}))
    return write(tmp_path_factory.mktemp("buffer") / "s", episodes, "lz4", per_part=9)


@pytest.fixture
def decoded(monkeypatch):
    """The length of each run of frames that is decoded."""
    lengths, read_runs = [], FramesColumn.read_runs

    def counting(runs):
        lengths.extend(run.length for run in runs)
        read_runs(runs)

    monkeypatch.setattr(FramesColumn, "read_runs", counting)
    return lengths


def loader(samples, frames, batch_size=8, **options):
    return Loader(samples, batch_size, numpy=True, shuffle_buffer=frames * FRAME, **options)


def places(batches):
    keys = ("source", "episode", "step")
    return [
        place
        for batch in batches
        for place in zip(*(batch[key].tolist() for key in keys if key in batch), strict=True)
    ]


def in_lockstep(loaders):
    return places(batch for step in zip(*loaders, strict=True) for batch in step)


@given(
    sizes=st.lists(st.integers(0, 60), min_size=1, max_size=9).filter(sum),
    lanes=st.builds(Lanes, st.integers(1, 20), st.integers(1, 9), st.integers(0, 3)),
    epoch=st.integers(0, 3),
)
@settings(max_examples=200)
def test_lanes_serve_each_sample_once_and_each_run_together(sizes, lanes, epoch):
    count = sum(sizes)
    indices, runs, _ = LaneOrder(np.cumsum(sizes), lanes, 0).pick(epoch, 0, count)
    assert sorted(indices) == list(range(count))
    for run in set(runs.tolist()):
        positions = np.flatnonzero(runs == run)
        assert len(positions) <= lanes.run
        assert set(np.diff(positions).tolist()) <= {lanes.lanes}


def test_the_order_of_lanes_never_changes_between_releases():
    """Saved states depend on it. These values pin the algorithm; they prove nothing else."""
    ends = np.arange(1, 1001) * 1000
    assert LaneOrder(ends, Lanes(64, 16), 1).pick(2, 8190, 8194).indices.tolist() == [
        450174,
        701693,
        64201,
        607671,
    ]
    assert LaneOrder(ends, Lanes(6, 3, 2), 0).pick(0, 500, 504).indices.tolist() == [
        1747,
        853081,
        726749,
        246081,
    ]


def datasets(store):
    return {
        "windows": store.windows({"frames/top": [-2, -1, 0], "actions": 4}),
        "sparse": store.select([5, 0, 5]).windows([0, 7], pad="edge", anchors=slice(0, None, 3)),
        "resized": store.select(range(6)).windows(2, resize=(9, 9)),
        "transitions": store.select(range(9)).transitions(2),
        "mix": epistore.mix(
            {"a": store.select([0, 1]).windows(2), "b": store.select([2, 3, 4]).windows(2)},
            {"a": 0.6, "b": 0.4},
        ),
    }


@pytest.mark.parametrize("kind", ["windows", "sparse", "resized", "transitions", "mix"])
@pytest.mark.parametrize(("frames", "workers"), [(1, 1), (30, 0), (180, 3), (10**9, 2)])
def test_each_sample_comes_once_with_the_values_of_plain_indexing(store, kind, frames, workers):
    samples = datasets(store)[kind]
    plain = samples[:]
    rows = {place: row for row, place in enumerate(places([plain]))}
    buffered = loader(samples, frames, workers=workers)
    for epoch in range(2):
        batches = list(buffered)
        if not (epoch and kind == "mix"):  # there, other windows are repeated in each epoch
            assert Counter(places(batches)) == Counter(places([plain]))
        for batch in batches:
            chosen = [rows[place] for place in places([batch])]
            for key, values in plain.items():
                assert_same(batch[key], values[chosen], key)


@pytest.mark.parametrize("world", [1, 4])
def test_a_frame_is_decoded_about_once_an_epoch_by_all_ranks_together(store, decoded, world):
    windows = store.windows({"frames/top": 4})
    ranks = [loader(windows, 160, 4, rank=r, world_size=world) for r in range(world)]
    assert len({len(each) for each in ranks}) == 1
    seen = in_lockstep(ranks)
    assert len(set(seen)) == len(seen) > sum(LENGTHS) - 4 * world
    assert sum(decoded) < 1.25 * sum(LENGTHS)


def test_video_has_the_plain_pixels_and_each_frame_is_converted_about_once(path, monkeypatch):
    store, _ = make_store(path, [150] * 6, "h264", size=SIZE)
    windows = store.windows({"frames/top": [-1, 0]})
    plain, converted = windows[:]["frames/top"], []
    monkeypatch.setattr(
        "epistore.core.video.frame_pixels", lambda *a: converted.append(1) or frame_pixels(*a)
    )
    for batch in loader(windows, 400, workers=0):
        assert_same(batch["frames/top"], plain[150 * batch["episode"] + batch["step"]])
    assert 900 <= len(converted) < 1.1 * 900


@pytest.mark.parametrize("frames", [None, 200])
def test_an_exact_mix_has_its_proportions_in_every_batch(store, frames):
    halves = {"a": store.select([0, 2]).windows(2), "b": store.select([4]).windows(2)}
    mixed = epistore.mix(halves, {"a": 0.7, "b": 0.3}, exact=True)
    batches = list(Loader(mixed, 10, numpy=True, shuffle_buffer=frames and frames * FRAME))
    assert all(batch["source"].sum() == 3 for batch in batches)
    assert set(places(batches)) == set(places([mixed[:]]))


def test_batches_mix_episodes_as_a_full_shuffle_does_and_runs_differ_by_epoch(store):
    windows = store.windows({"frames/top": 2})
    buffered = loader(windows, 500, 16)

    def mixing(batches):
        return np.mean([len(set(batch["episode"].tolist())) for batch in batches])

    assert mixing(buffered) > 0.95 * mixing(Loader(windows, 16, numpy=True))
    order = LaneOrder(np.array([1000]), Lanes(2, 16), 0)
    cuts = [
        {frozenset(p.indices[p.runs == run]) for run in p.runs}
        for p in (order.pick(epoch, 0, 1000) for epoch in range(2))
    ]
    assert len(cuts[0] & cuts[1]) < len(cuts[0]) / 2


def test_a_buffer_that_holds_everything_is_a_full_shuffle_and_stays_filled(store, decoded):
    windows = store.windows({"frames/top": 4})
    buffered, plain = loader(windows, sum(LENGTHS) + 50), Loader(windows, 8, numpy=True)
    next(iter(buffered))  # an abandoned epoch leaves nothing half read
    epochs = [places(buffered), places(buffered)]
    assert sum(decoded) == sum(LENGTHS)
    plain.set_epoch(1)
    assert epochs == [places(plain), places(plain)]


def test_memory_stays_within_the_size_given(store):
    buffered = loader(store.windows({"frames/top": 2}), 300, 2, workers=0)
    next(iter(Loader(store.windows({"frames/top": 2}), 2000, numpy=True)))  # opens all parts
    tracemalloc.start()
    for _ in buffered:
        pass
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    batches_in_flight = 3 * 16 * 2 * 2 * FRAME
    assert peak < 300 * FRAME + batches_in_flight + 10**6 < sum(LENGTHS) * FRAME / 3


@pytest.mark.parametrize("frames", [None, 40, 900])
def test_a_state_resumes_exactly_with_other_ranks_batch_sizes_and_buffers(store, frames):
    windows = store.select(range(14)).windows(2)
    before = [loader(windows, 200, 5, seed=3, rank=r, world_size=2) for r in range(2)]
    whole = [loader(windows, 200, 5, seed=3, rank=r, world_size=2, drop_last=False) for r in (0, 1)]
    order = [place for place in in_lockstep(whole) if place[0] >= 0]
    seen = in_lockstep(islice(each, 21) for each in before)
    state = json.dumps(before[1].state_dict())
    assert len(state) < 300
    size = frames and frames * FRAME
    after = [
        Loader(windows, 7, rank=r, world_size=3, drop_last=False, numpy=True, shuffle_buffer=size)
        for r in range(3)
    ]
    for each in after:
        each.load_state_dict(json.loads(state))
    assert after[0].state_dict() == json.loads(state)
    assert seen + [place for place in in_lockstep(after) if place[0] >= 0] == order
    assert len(set(in_lockstep(after)) - {(-1, -1)}) == len(windows)


def test_a_state_without_a_buffer_ends_its_epoch_in_the_full_shuffle(store):
    windows = store.select(range(5)).windows(2)
    plain, buffered = Loader(windows, 8, numpy=True), loader(windows, 150)
    batches = iter(plain)
    next(batches)
    buffered.load_state_dict(plain.state_dict())
    assert places(buffered) == places(batches)
    assert "lanes" in buffered.state_dict()


def test_forever_goes_from_epoch_to_epoch_and_two_loops_do_not_disturb_each_other(store):
    windows = store.select([0, 2]).windows(2)
    reference, buffered = loader(windows, 130, 7), loader(windows, 130, 7, workers=2)
    order = places(batch for _ in range(3) for batch in reference)
    first = buffered.forever()
    seen = places(islice(first, 40))
    second, plain = buffered.forever(), windows[:]["frames/top"]
    for batches in islice(zip(second, first, strict=True), 40):
        for batch in batches:
            assert_same(batch["frames/top"], plain[90 * batch["episode"] + batch["step"]])
        seen += places(batches[:1])
    assert seen == order[:560]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_buffered_loader_can_be_forked_and_pickled(store):
    buffered = loader(store.select([0]).windows(2), 50, 2, shuffle=False, workers=2)
    held = iter(buffered)
    next(held)
    expected = [(0, step) for step in range(90)]
    if not (pid := os.fork()):
        os._exit(places(buffered) != expected)
    assert os.waitpid(pid, 0)[1] == 0
    assert places(pickle.loads(pickle.dumps(buffered))) == expected


def test_a_small_buffer_is_told_the_size_that_would_do(store, caplog):
    windows = store.windows({"frames/top": 4})
    loader(windows, 20)
    enough = re.search(r'too small.*"(.*)" would', caplog.text)[1]
    caplog.clear()
    Loader(windows, 8, shuffle_buffer=enough, numpy=True)
    assert not caplog.text
    for wrong in ("2 gigs", -1, 0, True):
        with pytest.raises(epistore.EpistoreError, match="such as"):
            Loader(windows, 8, shuffle_buffer=wrong)
    with pytest.raises(epistore.EpistoreError, match="resident"):
        Loader(windows, 8, shuffle_buffer="1GB", resident=True)


@pytest.mark.parametrize("workers", [0, 1])
def test_damage_is_an_error_at_the_batch_that_needs_the_frame(path, workers):
    store, _ = make_store(path, [40, 20], "zstd", size=SIZE)
    shard = shard_of(path, "frames/top")
    flip_bit(shard, int(np.frombuffer(shard.read_bytes()[-4 - 16 * 60 : -4], "<u8")[2 * 41]))
    served = []
    with pytest.raises(epistore.EpistoreError, match="frames/top of episode 1 fails its checksum"):
        served.extend(loader(store.windows(1), 40, 1, shuffle=False, workers=workers))
    assert 32 <= len(served) <= 40


def test_a_million_episodes_need_memory_by_the_episode(path):
    store = write(path, [{"frames/top": np.zeros((100, 2, 2, 3), np.uint8)}])
    tracemalloc.start()
    windows = store.select(np.zeros(10**6, int)).windows(2)
    buffered = Loader(windows, 64, numpy=True, shuffle_buffer="10MB")
    buffered.load_state_dict(buffered.state_dict() | {"consumed": 10**8 - 6400})
    episodes = {episode for episode, _ in places(buffered)}
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(episodes) > 256
    assert peak < 250 * 10**6
