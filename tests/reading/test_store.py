import pickle
import shutil

import numpy as np
import pytest

import epistore
from epistore.format.frames import FramesColumn
from tests.expected import Expected, assert_same
from tests.stores import episode, make_store, python, write


def test_get_frames_is_dynamos_arithmetic_bit_for_bit(path):
    import torch

    pixels = np.arange(256, dtype=np.uint8).reshape(4, 8, 8, 1).repeat(3, axis=3)
    fields = episode(0, 4) | {"frames/top": pixels, "frames/side": pixels[::-1]}
    store = write(path, [fields])
    obs, act, mask = store.get_frames(0, [3, 0, 0])
    cameras = [torch.from_numpy(fields[name][[3, 0, 0]]) for name in ("frames/top", "frames/side")]
    assert obs.dtype == torch.float32
    assert torch.equal(obs, torch.stack(cameras, dim=1).permute(0, 1, 4, 2, 3) / 255.0)
    assert_same(act, fields["actions"][[3, 0, 0]])
    assert mask.tolist() == [True] * 3
    assert [len(tensor) for tensor in store[0]] == [store.get_seq_length(0)] * 3 == [4] * 3


def test_steps_outside_the_episode_are_padding(path):
    import torch

    store, episodes = make_store(path, [3, 3, 3])
    obs, act, mask = store.get_frames(1, torch.tensor([-1, 2, 3, 10**12]))
    assert mask.tolist() == [False, True, False, False]
    assert not obs[~mask].any()
    assert not act[~mask].any()
    assert_same(act[1], episodes[1]["actions"][2])
    assert store.get_frames(1, [])[0].shape == (0, 1, 3, 8, 8)


def test_dicts_are_joined_in_field_order_and_absent_fields_are_empty(path, tmp_path):
    fields = {
        "observations/z": np.ones((2, 2), np.float32),
        "observations/words": ["a", "b"],
        "observations/a": np.array([5, 6], np.float32),
        "actions/grip": np.array([True, False]),
        "actions/arm": np.full((2, 2), 3, np.float32),
    }
    store = write(path, [fields, fields])
    obs, act, _ = store[0]
    assert obs.tolist() == [[1, 1, 5], [1, 1, 6]]
    assert act.tolist() == [[1, 3, 3], [0, 3, 3]]
    assert store.get_all_actions().tolist() == act.tolist() * 2
    assert write(tmp_path / "bare", [{"x": [1, 2]}])[0][1].shape == (2, 0)


def test_cameras_of_unequal_size_point_to_fields(path):
    store = write(path, [episode(0, 2) | {"frames/small": np.ones((2, 4, 4, 3), np.uint8)}])
    with pytest.raises(epistore.EpistoreError, match="fields="):
        store[0]
    assert store.get_frames(0, [0], fields=["frames/small"])[0].shape == (1, 1, 3, 4, 4)


@pytest.mark.parametrize("fit", ["stretch", "pad", "crop"])
def test_get_frames_resizes_as_windows_do(path, fit):
    small = np.random.default_rng(0).integers(0, 256, (3, 4, 10, 3), np.uint8)
    store = write(path, [episode(0, 3) | {"frames/small": small}])
    obs, _, _ = store.get_frames(0, [1, 2, 3], resize=(6, 7), fit=fit)
    window = store.windows(3, resize=(6, 7), fit=fit)[1]
    cameras = np.stack([window["frames/top"], window["frames/small"]], axis=1)
    assert_same(obs, epistore.float_frames(cameras))


@pytest.mark.parametrize("fields", [["observations", "actions"], "*"])
def test_actions_are_never_part_of_the_observation(path, fields):
    actions = np.full((3, 2), 7.0)
    stored = {"observations": np.ones((3, 4)), "actions/arm": actions, "next/actions/arm": actions}
    obs, act, _ = write(path, [stored]).get_frames(0, range(3), fields)
    assert_same(obs, stored["observations"])
    assert_same(act, actions)


def test_actions_that_no_tensor_holds_do_not_pass_for_none(path):
    store = write(path, [{"observations": np.ones((2, 4)), "actions": ["left", "right"]}])
    for call in (lambda: store[0], store.get_all_actions):
        with pytest.raises(epistore.EpistoreError, match="actions is text. Use read"):
            call()


def test_only_the_frames_asked_for_are_decoded_and_each_once(path, monkeypatch):
    store, _ = make_store(path, [120], "zstd")
    rows, decode = [], FramesColumn.decode_row
    monkeypatch.setattr(FramesColumn, "decode_row", lambda *a: (rows.append(a[1]), decode(*a)))
    store.get_frames(0, [7, 90, 7, -3])
    assert rows == [7, 90]
    store.windows({"frames/top": [0], "actions": 100})[5]
    store.windows({"frames/top": [-3, -2, -1, 0]}, pad="edge")[1]
    assert rows == [7, 90, 5, 0, 1]


@pytest.mark.parametrize("size", [8, 64], ids=["copied", "mapped"])
def test_results_are_the_callers_to_write_to(path, size):
    store, episodes = make_store(path, [9], "raw", size=size)
    for result in (store.read(0), store.windows(2)[0], store.windows(2)[[0, 1]]):
        result["frames/top"][...] = 0
    assert_same(store.read(0)["frames/top"], episodes[0]["frames/top"])
    with pytest.raises(ValueError, match="read-only"):
        store.seq_lengths[0] = 1


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda s: s.read(2), IndexError, "no episode 2"),
        (lambda s: s[-3], IndexError, "no episode -3"),
        (lambda s: s.read(0, [0.5]), ValueError, "integers"),
        (lambda s: s.read(0, [True]), ValueError, "integers"),
        (lambda s: s.read(0, 1), ValueError, "sequence"),
        (lambda s: s.read(0, fields=["action"]), KeyError, "Did you mean 'actions'"),
        (lambda s: s.windows(2)[5], IndexError, "no window 5"),
        (lambda s: s.windows(2)[[0, -6]], IndexError, "no window -6"),
        (lambda s: s.windows(0), ValueError, "no offsets"),
        (lambda s: s.windows({"frame/*": 1}), KeyError, "frames/top"),
        (lambda s: s.windows(2, pad=-1), ValueError, "'frames/top'.*cannot hold"),
        (lambda s: s.windows(2, pad="same"), ValueError, "edge"),
        (lambda s: s.windows(2, anchors=slice(None, None, -1)), ValueError, "forward"),
        (lambda s: s.select([True]), ValueError, "one bool for each"),
        (lambda s: s.select(taks="a"), ValueError, "no episode has 'taks'"),
        (lambda s: s.shard(2, 2), ValueError, "no shard"),
        (lambda s: s.split(val=1.0), ValueError, "nothing to train on"),
    ],
)
def test_a_bad_argument_is_an_error_of_both_kinds(path, call, kind, message):
    store, _ = make_store(path, [2, 3])
    with pytest.raises(kind, match=message) as caught:
        call(store)
    assert isinstance(caught.value, epistore.EpistoreError)


def numbers(view):
    return [view.attrs(index)["number"] for index in range(len(view))]


@pytest.fixture
def tagged(path):
    def attrs(n):
        return {"number": n, "task": ["red", "blue"][n % 2], "splits": ["a", "b"][: 1 + n // 15]}

    episodes = [Expected(episode(n, 1 + n * 7 % 23), attrs=attrs(n)) for n in range(20)]
    return write(path, episodes, per_part=6)


def test_select(tagged):
    assert numbers(tagged.select([7, 1, -1, 7])) == [7, 1, 19, 7]
    assert numbers(tagged.select(split="b", task="red")) == [16, 18]
    assert numbers(tagged.select(lambda attrs: attrs["number"] < 3)) == [0, 1, 2]
    assert numbers(tagged.select(tagged.seq_lengths > 21)) == [3, 13]
    assert numbers(tagged.select(slice(10, None)).select([5, 2]).select([1])) == [12]
    assert len(tagged.select([]).windows(3)) == 0
    with pytest.raises(epistore.EpistoreError, match="no split 'c'"):
        tagged.select(split="c")


def test_a_view_has_its_own_actions_and_returns(tagged):
    view = tagged.select([5, 2])
    expected = [episode(5, 13), episode(2, 15)]
    assert_same(view.get_all_actions(), np.concatenate([e["actions"] for e in expected]))
    assert view.returns.tolist() == [e["rewards"].sum() for e in expected]


def test_returns_leave_out_masked_steps(path):
    store = write(path, [{"rewards": [1.0, np.nan, 4.0], "masks": [True, False, True]}])
    assert store.returns.tolist() == [5.0]


def test_split_is_by_episode_and_fixed_by_its_seed(tagged):
    train, val = tagged.split(val=0.25, seed=1)
    assert len(val) == 5
    assert sorted(numbers(train) + numbers(val)) == list(range(20))
    assert numbers(tagged.split(val=5, seed=1)[1]) == numbers(val)
    assert numbers(tagged.split(val=0.25, seed=2)[1]) != numbers(val)
    assert [len(tagged.split(val=share)[1]) for share in (0, 0.001, 0.999)] == [0, 1, 19]


@pytest.mark.parametrize("count", [1, 3, 7, 25])
def test_shards_hold_every_episode_once_and_are_balanced(tagged, count):
    shards = [tagged.shard(index, count) for index in range(count)]
    assert sorted(number for shard in shards for number in numbers(shard)) == list(range(20))
    steps = [shard.seq_lengths.sum() for shard in shards]
    assert max(steps) - min(steps) <= (tagged.seq_lengths.max() if count > 7 else 6)


def test_stores_views_and_windows_pickle_as_addresses(path):
    store = write(path, ({"x": np.arange(50.0)} for _ in range(5000)), per_part=250)
    windows = store.windows(4)
    windows[[0, 249_999]]
    for small in (store, windows, store.select(slice(None, None, 2)), store.split(0.1)[0]):
        assert len(pickle.dumps(small)) < 1500
    assert_same(pickle.loads(pickle.dumps(windows))[51]["x"], np.arange(1.0, 5))


def test_reading_needs_neither_torch_nor_tensorflow(path):
    make_store(path, [5, 6])
    script = """if True:
        import sys, epistore
        store = epistore.open(sys.argv[1])
        store.read(0), store.windows(2)[0], epistore.Normalizer.fit(store, {"actions": "zscore"})
        print(sum(len(b["step"]) for b in epistore.Loader(store.windows(2), 4, numpy=True)))
        print({"torch", "tensorflow", "zarr"} & sys.modules.keys())
    """
    assert python(script, path).split() == ["11", "set()"]


@pytest.mark.parametrize(
    "values", [[2**63 + 12345, 2**62 + 1], [2**63 + 1, -1], [2**70 + 1, 3], [2**62 + 1, 0.5]]
)
def test_large_numbers_in_attrs_are_served_exactly(path, values):
    store = write(path, [Expected({"x": [0]}, attrs={"seed": value}) for value in values])
    assert store.windows(1, attrs="seed")[:]["seed"].tolist() == values


def test_windows_keep_their_offsets_when_the_callers_array_changes(path):
    offsets = np.arange(3)
    windows = write(path, [{"x": np.arange(9)}]).windows(offsets)
    offsets += 4
    assert windows[0]["x"].tolist() == [0, 1, 2]


def test_a_worker_refuses_another_descendant_of_its_store(path, tmp_path):
    make_store(tmp_path / "base", [2])

    def publish(number):
        shutil.rmtree(path, ignore_errors=True)
        shutil.copytree(tmp_path / "base", path)
        return epistore.ingest([episode(number, 2)], path, append=True)

    sent = pickle.dumps(publish(1))
    publish(2)
    with pytest.raises(epistore.EpistoreError, match="replaced"):
        pickle.loads(sent)
