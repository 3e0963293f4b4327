"""Ray Data both ways, shards in actors, and the manual's page."""

import re
import time
from pathlib import Path

import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray

import epistore
from epistore.core.errors import SourceError, UsageError
from epistore.core.rows import object_rows
from epistore.integrations.ray.dataset import blocks_of
from epistore.integrations.ray.datasource import EpistoreDatasource
from tests.expected import Expected, assert_holds, assert_same, contents
from tests.on_ray.sealed import ROOT
from tests.sources.builders import rllib
from tests.stores import episode, make_store, write
from tests.test_docstrings import assert_example_runs
from tests.tutorial import make_demos

pytestmark = pytest.mark.usefixtures("cluster")


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr("epistore.integrations.ray.blocks.BLOCK_BYTES", 4000)


def in_order(dataset):
    dataset.context.execution_options.preserve_order = True
    return dataset


def test_interleaved_rows_keep_their_order_when_the_first_block_is_late(path):
    a, b, c = (rllib.without(rllib.episode(n, 5), "t") for n in range(3))
    pieces = [(a, 0, 2), (b, 0, 4), (a, 2, 4), (c, 0, 5), (a, 4, 5), (b, 4, 5)]

    def load(batch):
        (number,) = batch["id"]
        time.sleep(0 if number else 1)
        return steps[number]

    steps = [rllib.part(*piece) for piece in pieces]
    dataset = ray.data.range(6, override_num_blocks=6).map_batches(load, batch_size=1)
    assert_holds(epistore.ingest(dataset, path), [rllib.expected(e) for e in (c, a, b)])
    assert not dataset.context.execution_options.preserve_order


@pytest.mark.parametrize("lengths", [(4, 4), (4, 6)])
def test_rows_of_many_steps_as_tensors(path, lengths):
    episodes = [rllib.episode(n, length) for n, length in enumerate(lengths)]
    dataset = ray.data.from_items(episodes, override_num_blocks=1)
    assert_holds(epistore.ingest(dataset, path), [rllib.expected(e) for e in episodes])


@pytest.mark.parametrize(
    "name", ["columnar_packed", "columnar_tensor", "episodes_msgpack", "oldstack_parquet"]
)
def test_what_rllib_recorded_equals_the_ingest_of_its_file(tmp_path, path, name):
    file = ROOT / f"tests/sources/data/rllib_{name}.parquet"
    expected = contents(epistore.ingest(file, tmp_path / "file.zarr"))
    for each in expected:
        del each.attrs["source"]
    assert_holds(epistore.ingest(ray.data.from_arrow(pq.read_table(file)), path), expected)


def test_packed_multi_agent_rows_with_an_option_and_a_bad_row(path):
    left, right = rllib.episode(1, 3), rllib.episode(1, 4)
    rows = [{"left": rllib.row(left), "right": rllib.row(right)} for _ in range(2)]
    rows[1]["right"]["obs"] = "BCJNGnonsense"
    table = pa.Table.from_pylist([{"type": "MultiAgentBatch", "policy_batches": r} for r in rows])
    dataset, options = ray.data.from_arrow(table), {"policy": "right"}
    with pytest.raises(SourceError, match="the Ray dataset, row 1, obs"):
        epistore.ingest(dataset, path, options=options)
    store = epistore.ingest(dataset, path, options=options, skip_bad=True)
    assert (len(store), store.attrs(0)["policy"]) == (1, "right")
    assert_same(store.read(0)["observations"], right["obs"])


def test_episodes_with_some_of_rllibs_names_are_not_joined(path):
    fields = [rllib.episode(n, 3 + n) for n in range(3)]
    fields = [{key: each[key] for key in ("obs", "actions", "rewards")} for each in fields]
    attrs = [{"task": "push"}, {"seed": 2**62 + 1}, {"task": "pull"}]
    rows = [
        {**f, "attrs": a, "final": {"obs": f["obs"][0]}} for f, a in zip(fields, attrs, strict=True)
    ]
    dataset = ray.data.from_items(rows, override_num_blocks=1)
    expected = [Expected(f, {"obs": f["obs"][0]}, a) for f, a in zip(fields, attrs, strict=True)]
    assert_holds(epistore.ingest(dataset, path), expected)
    with pytest.raises(UsageError, match='add format="rllib"'):
        epistore.ingest(dataset, path, overwrite=True, options={"policy": "left"})
    with pytest.raises(SourceError, match="empty"):
        epistore.ingest(ray.data.from_items([]), path, overwrite=True)


def of_every_kind(number, length):
    fields = episode(number, length) | {
        "words": [f"step {t}\0" for t in range(length)],
        "blobs": [bytes(t) for t in range(length)],
        "points": object_rows([np.full((t + 1, 2), number, np.int16) for t in range(length)]),
        "hits": object_rows([np.arange(t + 1, dtype=np.int8) for t in range(length)]),
        "half": np.arange(length, dtype=np.float16),
        "count": np.arange(length, dtype=np.uint8),
        "phase": np.arange(length) * 1j,
        "masks": np.arange(length) != 1,
    }
    final = {
        name: fields[name][0] for name in ("observations", "count", "words", "points") if number % 2
    }
    return Expected(fields, final, {"task": f"task {number}", f"only {number}": None})


def test_a_store_comes_back_whole(tmp_path, path):
    episodes = [of_every_kind(n, length) for n, length in enumerate([2, 2, 3, 3, 2, 40, 2])]
    store = write(path, episodes, per_part=3)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("epistore.integrations.ray.blocks.BLOCK_BYTES", 30_000)
        dataset = epistore.ray_dataset(store)
    assert_holds(epistore.ingest(dataset, tmp_path / "back.zarr"), episodes)


def test_windows_and_mixes_are_a_row_each(tmp_path, path):
    store = write(path, [of_every_kind(n, length) for n, length in enumerate([5, 9, 2])])
    offsets = {"frames/top": [-1, 0], "actions": 3, "words": 2, "points": 2, "half": 2}
    windows = store.select([2, 0, 1]).windows(offsets, attrs="task")
    mixed = epistore.mix(
        {"a": store.windows(2, "actions"), "b": store.select([2]).windows(2, "actions")},
        {"a": 1, "b": 1},
    )
    for samples in (windows, mixed):
        rows = in_order(epistore.ray_dataset(samples)).take_all()
        assert len(rows) == len(samples)
        for index, row in enumerate(rows):
            assert row.keys() == samples[index].keys()
            for key, value in samples[index].items():
                assert_same(row[key], value, key)


def test_bfloat16_comes_as_float32(path):
    store = write(path, [{"actions": np.array([0.5, -3]).astype(ml_dtypes.bfloat16)}])
    (row,) = epistore.ray_dataset(store).take_all()
    assert_same(row["actions"], np.array([0.5, -3], np.float32))


def test_rows_are_counted_unread_and_tasks_are_small(path):
    store, _ = make_store(path, [300] * 4, size=32)
    windows = store.windows(4)
    for file in path.glob("parts/*/frames/top/c"):
        file.rename(file.with_name("gone"))
    for source in (store, windows):
        assert epistore.ray_dataset(source).count() == len(source)
    assert epistore.ray_dataset(store.transitions()).count() == 4 * 299
    assert epistore.ray_dataset(store.select([])).take_all() == []
    tasks = EpistoreDatasource(blocks_of(windows)).get_read_tasks(16)
    assert [len(ray.cloudpickle.dumps(task)) < 4000 for task in tasks] == [True] * 16


def test_transitions_come_back_as_rllibs_rows(tmp_path, path):
    episodes = []
    for number, length in enumerate([4, 30, 2]):
        whole = episode(number, length + 1)
        whole["observations/arm"] = whole.pop("observations")
        ends = np.arange(length) == length - 1
        flags = {"terminated": ends & (number == 1), "truncated": ends & (number != 1)}
        fields = {name: rows[:-1] for name, rows in whole.items()} | flags
        final = {name: whole[name][-1] for name in ("frames/top", "observations/arm")}
        episodes.append(Expected(fields, final, {"eps_id": number}))
    dataset = epistore.ray_dataset(write(path, episodes).transitions())
    back = epistore.ingest(dataset, tmp_path / "back.zarr", drop=["t", "*masks*"])
    assert_holds(back, episodes)


def test_actors_get_every_episode_once(path):
    @ray.remote(num_cpus=0, scheduling_strategy="SPREAD")
    class Reader:
        def __init__(self, store):
            self.store = store

        def actions(self):
            return [self.store.read(i)["actions"] for i in range(len(self.store))]

    store, episodes = make_store(path, range(1, 60), per_part=20)
    shards = [store.shard(i, 2) for i in range(2)]
    assert max(len(ray.cloudpickle.dumps(shard)) for shard in shards) < 1000
    readers = [Reader.remote(shard) for shard in shards]
    first, second = ray.get([reader.actions.remote() for reader in readers])
    assert_same(sorted(first + second, key=len), [each["actions"] for each in episodes])
    assert abs(sum(map(len, first)) - sum(map(len, second))) <= 2


def test_the_python_of_the_page_runs(tmp_path, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/ray.md").read_text(), re.S)
    rllib.build(tmp_path / "recordings")
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks), {"__name__": "__main__"})
    assert [len(epistore.open(store)) for store in Path().glob("*.zarr")] == [4, 4]


def test_the_example_of_the_docstring_runs(tmp_path, monkeypatch):
    monkeypatch.setattr("epistore.integrations.ray.blocks.BLOCK_BYTES", 2**20)
    make_demos(tmp_path)
    monkeypatch.chdir(tmp_path)
    assert_example_runs("ray_dataset")
