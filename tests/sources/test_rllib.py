import base64
import functools
import itertools
import json
import os
import pickle
import re
import tracemalloc
from pathlib import Path

import lz4.frame
import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import epistore
from epistore.core.errors import SourceError, UsageError
from epistore.io.listing import Listing
from epistore.sources.formats.rllib import Rllib
from epistore.sources.source import Request
from tests.expected import Expected, assert_holds, assert_same, contents
from tests.sources.builders.rllib import episode, expected, pack, part, row, without, write

DATA = Path(__file__).parent / "data"
UUIDS = [letter * 32 for letter in "abc"]


@pytest.fixture
def ingest(tmp_path, path):
    """Ingests rows as one JSON file."""
    return lambda rows, **options: epistore.ingest(
        write(tmp_path / "a.json", rows), path, **options
    )


def steps(*parts):
    """Rows of one step each."""
    return [
        {key: values[step].tolist() for key, values in each.items()}
        for each in parts
        for step in range(len(each["rewards"]))
    ]


def multi_agent(**policies):
    batches = {policy: without(batch, "type") for policy, batch in policies.items()}
    return {"type": "MultiAgentBatch", "count": 1, "policy_batches": batches}


def agent(index, length, **changes):
    columns = episode(index, length) | {"eps_id": np.full(length, 7)}
    return columns | {"agent_index": np.full(length, index)} | changes


def parquet(file, table):
    file.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(table) if isinstance(table, list) else table, file)
    return file


def as_msgpack_numpy(value):
    is_array = isinstance(value, np.ndarray)
    shape = {b"kind": b"", b"shape": value.shape} if is_array else {}
    return {b"nd": is_array, b"type": value.dtype.str, **shape, b"data": value.tobytes()}


def chunk(columns, start, stop, finalized=False, **changes):
    lookback = min(start, 2)

    def buffer(values):
        values = values[start - lookback :]
        return {
            "data": values if finalized else list(values),
            "lookback": lookback,
            "finalized": finalized,
        }

    state = {
        "id_": str(columns["eps_id"][0]),
        "observations": buffer(np.concatenate([columns["obs"][:1], columns["new_obs"][:stop]])),
        "actions": buffer(columns["actions"][:stop]),
        "rewards": buffer(columns["rewards"][:stop]),
        "extra_model_outputs": None,
        "is_terminated": bool(columns["terminateds"][stop - 1]),
        "is_truncated": False,
        "t_started": start,
        "t": stop,
    }
    return {"item": msgpack.packb(state | changes, default=as_msgpack_numpy)}


def test_the_new_stacks_three_forms_agree(tmp_path):
    names = "columnar_packed", "columnar_tensor", "episodes_msgpack"
    kept = "observations", "action*", "rewards", "terminated", "truncated", "weights_seq_no"
    stores = [epistore.ingest(DATA / f"rllib_{n}.parquet", tmp_path / n, keep=kept) for n in names]
    (tensors,) = contents(stores[1])
    table = pq.read_table(DATA / "rllib_columnar_tensor.parquet").to_pydict()
    assert_same(tensors.fields["observations"], np.array(table["obs"], np.float32))
    assert_same(tensors.final["observations"], np.array(table["new_obs"][-1], np.float32))
    for store in stores:
        assert_holds(store, [Expected(tensors.fields, tensors.final, {"incomplete": None})])


def test_rays_multi_agent_and_old_stack_files(tmp_path):
    agents = epistore.ingest(DATA / "rllib_multiagent.json", tmp_path / "a")
    labels = [(agents.attrs(i)["policy"], agents.attrs(i)["agent"]) for i in range(len(agents))]
    assert labels == [("shared", 0), ("shared", 1), ("solo", 2)]
    assert agents.seq_lengths.tolist() == [2, 3, 3]
    old = epistore.ingest(DATA / "rllib_oldstack_parquet.parquet", tmp_path / "b").read(0)
    for name in ("observations/p", "observations/q", "actions", "infos"):
        assert_same(old[name], agents.read(2)[name])
    np.testing.assert_array_equal(old["rewards"], [np.nan, 1, 1])


@settings(max_examples=25)
@given(st.data(), st.booleans(), st.booleans(), st.sampled_from(["packed", "plain", "steps"]))
def test_any_interleaving_over_rows_and_files(tmp_path_factory, data, has_t, has_flags, layout):
    episodes = [episode(10**18 + n, 4, has_flags) for n in range(3)]
    episodes = [each if has_t else without(each, "t") for each in episodes]
    order = data.draw(st.permutations([0, 1, 2] * 4))
    parts = [part(episodes[n], t := order[:at].count(n), t + 1) for at, n in enumerate(order)]
    cuts = [0, *sorted(data.draw(st.sets(st.integers(1, 11)))), 12]
    rows = [
        steps(*run)
        if layout == "steps"
        else [row(*run, packed=run[0] if layout == "packed" else ())]
        for run in (parts[start:stop] for start, stop in itertools.pairwise(cuts))
    ]
    folder = tmp_path_factory.mktemp("rows")
    for number in range(0, len(rows), 2):
        write(folder / f"{number}.json", itertools.chain(*rows[number : number + 2]))
    by_end = sorted(range(3), key=order[::-1].index, reverse=True)
    assert_holds(epistore.ingest(folder, folder / "s"), [expected(episodes[n]) for n in by_end])


def test_numbered_steps_may_come_in_any_order(ingest):
    a = episode(10**9, 6)
    assert_holds(ingest([row(part(a, 4)), row(part(a, 0, 2)), row(part(a, 2, 4))]), [expected(a)])


@pytest.mark.parametrize("absent", [(), ("t",), ("eps_id", "t")])
def test_a_done_flag_ends_an_episode_whose_id_is_used_again(ingest, absent):
    episodes = [without(episode(0, length), *absent) for length in (3, 1, 4)]
    assert_holds(ingest([row(*episodes)]), [expected(each) for each in episodes])


def test_old_dones_may_be_floats(ingest, caplog):
    a = without(episode(1, 3), "truncateds")
    old = without(a, "terminateds") | {"dones": a["terminateds"].astype(float)}
    assert_holds(ingest([row(old)]), [expected(a)])
    assert "time limit" in caplog.text


def test_a_final_observation_from_after_the_reset_is_pointed_out(ingest, caplog):
    a, b = episode(1, 3), episode(2, 3)
    a["new_obs"][-1] = b["obs"][0]
    assert_holds(ingest([row(a, b)]), [expected(a), expected(b)])
    assert "after the reset" in caplog.text


def test_cut_episodes_are_kept_and_marked(ingest):
    a, b, c, d = (episode(number, 6) for number in range(4))
    pieces = [part(a, 2), b, part(c, 0, 2), part(c, 3), part(d, 0, 4)]
    assert_holds(ingest([row(*pieces)]), [expected(p, None if p is b else True) for p in pieces])


@pytest.mark.parametrize(("lengths", "cut"), [((2, 5, 5, 3), (0, 3)), ((2, 5, 4), (2,))])
def test_without_flags_a_time_limit_shows_what_is_cut(ingest, lengths, cut):
    episodes = [episode(number, length, done=False) for number, length in enumerate(lengths)]
    store = ingest(map(row, episodes))
    assert_holds(store, [expected(each, n in cut or None) for n, each in enumerate(episodes)])


def test_without_ids_an_episode_goes_on_only_in_its_workers_file(tmp_path, path):
    a, b, c = (without(episode(0, length), "eps_id", "t") for length in (4, 5, 6))
    files = {"1_2": [part(a, 0, 2)], "1_10": [part(a, 2), part(b, 0, 2)], "2_0": [c]}
    for name, parts in files.items():
        write(tmp_path / f"output-2020_worker-{name}.json", map(row, parts))
    episodes = [expected(a), expected(part(b, 0, 2), True), expected(c)]
    assert_holds(epistore.ingest(tmp_path, path), episodes)


def test_one_float_in_a_later_file_makes_a_float_column(tmp_path, path):
    a, b = episode(1, 2), episode(2, 2)
    write(tmp_path / "1.json", [row(a) | {"rewards": [1, 2], "extra": [1, 2]}])
    write(tmp_path / "2.json", [row(b) | {"rewards": [1.5, 2], "extra": [1, 0.1]}])
    found = epistore.ingest(tmp_path, path).read(0)
    assert_same(found["rewards"], np.array([1, 2], np.float32))
    assert_same(found["extra"], np.array([1, 2], np.float64))


@pytest.mark.parametrize("step", [0, 1])
def test_new_obs_is_kept_if_it_ever_differs_from_the_next_row(ingest, step):
    a, b = episode(1, 3), episode(2, 4)
    b["new_obs"] = b["new_obs"].copy()
    b["new_obs"][step] += 1
    episodes = [Expected(expected(e).fields | {"next/observations": e["new_obs"]}) for e in (a, b)]
    assert_holds(ingest([row(a, part(b, 0, 2)), row(part(b, 2))]), episodes)


@pytest.mark.parametrize(
    "encode", [pack, lambda v: json.loads(json.dumps(v, default=np.ndarray.tolist))]
)
def test_dict_and_tuple_spaces(ingest, encode):
    def spaces(length):
        left, right = np.arange(length), np.arange(length) + 10
        changes = {"obs": {"a": {"b": left}, "c": (left, right)}, "actions": (right, left)}
        return row(without(episode(length, length), "new_obs")) | {
            k: encode(v) for k, v in changes.items()
        }

    # The first row has as many steps as each tuple has parts.
    found = ingest([spaces(2), spaces(3)]).read(0)
    for name in ("observations/a/b", "observations/c/0", "actions/1"):
        assert found[name].tolist() == [0, 1]
    assert found["observations/c/1"].tolist() == found["actions/0"].tolist() == [10, 11]


def test_packed_images_are_frames(ingest):
    pixels = np.arange(4 * 8 * 8 * 3).astype(np.uint8).reshape(4, 8, 8, 3)
    store = ingest([row(episode(1, 3) | {"obs": pixels[:-1], "new_obs": pixels[1:]})])
    assert_same(store.read(0)["frames/image"], pixels[:-1])
    assert_same(store.final(0)["frames/image"], pixels[-1])


def test_infos_are_text_and_recurrent_state_is_left_out(ingest, caplog):
    extras = {"infos": [{"x": "null"}, {}], "seq_lens": [1, 1], "state_in_0": [[0.0], [0.0]]}
    store = ingest([row(episode(1, 2)) | extras])
    assert store.read(0)["infos"].tolist() == ['{"x": "null"}', "{}"]
    assert "state_in_0" not in store.fields
    assert "state_in_0 is left out" in caplog.text


def test_the_packing_of_2019(ingest):
    def serialized(array):
        sink = pa.BufferOutputStream()
        sink.write(np.array([0, 1, 0, 0], "<i4").tobytes())
        with pa.ipc.new_stream(sink, (table := pa.table({"list": [0]})).schema) as writer:
            writer.write(table)
        sink.write(bytes(-sink.tell() % 64))
        pa.ipc.write_tensor(pa.Tensor.from_numpy(array), sink)
        return base64.b64encode(lz4.frame.compress(sink.getvalue())).decode()

    a = episode(1, 3)
    assert_holds(
        ingest([row(a) | {k: serialized(a[k]) for k in ("obs", "new_obs")}]), [expected(a)]
    )


@pytest.mark.parametrize("container", ["json", "parquet"])
def test_agents_that_take_turns_are_one_episode_each(tmp_path, path, container):
    a, b = agent(0, 3, t=np.array([0, 2, 4])), agent(1, 2, t=np.array([1, 3]))
    packed = ("obs", "new_obs", "rewards")
    rows = [
        multi_agent(x=row(part(a, 0, 2), packed=packed), y=row(b, packed=packed)),
        multi_agent(x=row(part(a, 2), packed=packed)),
    ]
    file = (write if container == "json" else parquet)(tmp_path / f"a.{container}", rows)
    episodes = [expected(b, policy="y", agent=1), expected(a, policy="x", agent=0)]
    assert_holds(epistore.ingest(file, path), episodes)


def test_all_agents_of_a_cut_episode_are_marked(ingest):
    parts = [part(agent(index, 4), 2) for index in (0, 1)]
    assert_holds(ingest([multi_agent(x=row(*parts))]), [expected(p, True) for p in parts])


def test_policies_of_unlike_shape_need_a_choice(ingest):
    a, b = agent(0, 3), agent(1, 2, actions=np.zeros((2, 5), np.float32))
    rows = [multi_agent(left=row(a), right=row(b))]
    with pytest.raises(
        UsageError, match=r"actions is \[\] for 'left'.*-o policy=NAME: left, right"
    ):
        ingest(rows)
    with pytest.raises(UsageError, match="no policy 'rihgt'. Did you mean 'right'"):
        ingest(rows, options={"policy": "rihgt"})
    assert_holds(ingest(rows, options={"policy": "right"}), [expected(b, policy="right")])


def tensor_column(kind, values):
    """A column and its field's metadata, as Ray Data writes tensors."""
    flat, shape = [cell.ravel() for cell in values], values.shape[1:]
    if kind == "fixed":
        return pa.FixedShapeTensorArray.from_numpy_ndarray(values), None
    if kind == "struct":
        return pa.array([{"x": cell.tolist()} for cell in values]), None
    name, metadata, cells = {
        "json": ("arrow_tensor", json.dumps(shape), flat),
        "pickled shape": ("arrow_tensor_v2", pickle.dumps(shape), flat),
        "variable": (
            "arrow_variable_shaped_tensor",
            "2",
            [{"data": c, "shape": shape} for c in flat],
        ),
        "object": ("arrow_pickled_object", "", [pickle.dumps(cell) for cell in values]),
    }[kind]
    return pa.array(cells), {
        "ARROW:extension:name": f"ray.data.{name}",
        "ARROW:extension:metadata": metadata,
    }


@pytest.mark.parametrize("kind", ["json", "pickled shape", "variable", "object", "fixed", "struct"])
def test_ray_datas_tensor_columns(tmp_path, path, kind):
    values = np.arange(18.0).reshape(3, 2, 3)
    column, metadata = tensor_column(kind, values)
    table = pa.table(without(episode(1, 3), "obs", "new_obs"))
    table = table.append_column(pa.field("obs", column.type, metadata=metadata), column)
    store = epistore.ingest(parquet(tmp_path / "a.parquet", table), path)
    name = "observations/x" if kind == "struct" else "observations"
    assert_same(np.stack(store.read(0)[name]), values)


def test_folders_that_repeat_the_recorders_earlier_rows(tmp_path, path):
    episodes = [without(episode(uuid, 4), "t") for uuid in UUIDS]
    for number, count in enumerate((2, 7, 12)):
        write(tmp_path / "env" / f"run-000001-0000{number}" / "0.json", steps(*episodes)[:count])
    assert_holds(epistore.ingest(tmp_path, path), [expected(each) for each in episodes])


@pytest.mark.parametrize("finalized", [False, True])
def test_chunks_are_ordered_taken_once_and_cut_at_gaps(tmp_path, path, finalized):
    a, b = (without(episode(name, 7), "t") for name in "ab")
    files = [[(a, 3, 7), (b, 0, 2)], [(a, 3, 7), (a, 0, 3), (b, 0, 2), (b, 4, 7)], [(a, 0, 3)]]
    for number, spans in enumerate(files):
        parquet(tmp_path / f"run-{number}" / "0.parquet", [chunk(*s, finalized) for s in spans])
    episodes = [expected(a), expected(part(b, 0, 2), True), expected(part(b, 4), True)]
    assert_holds(epistore.ingest(tmp_path, path), episodes)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"t": 2}, "2 steps, but has 3 rewards"),
        ({"rewards": {}}, "it lacks 'data'"),
        ({"infos": {b"nd": True, b"kind": b"O", b"data": pickle.dumps(os.getcwd)}}, "not allowed"),
        ({"infos": {b"nd": True, b"type": "|O", b"shape": [1], b"data": bytes(8)}}, "objects"),
    ],
)
def test_a_bad_chunk_is_named(tmp_path, path, changes, cause):
    file = parquet(tmp_path / "a.parquet", [chunk(episode("a", 3), 0, 3, **changes)])
    with pytest.raises(SourceError, match=f"a.parquet, row 0: .*{cause}"):
        epistore.ingest(file, path)


def claiming(size):
    """An LZ4 frame that claims to hold so many bytes."""
    return base64.b64encode(lz4.frame.LZ4FrameCompressor().begin(size) + bytes(4)).decode()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda good: json.dumps(good)[:-9], "not valid JSON"),
        (lambda good: good | {"obs": good["obs"][:40]}, "packed value cannot be read"),
        (lambda good: good | {"obs": pack(os.getcwd)}, "not allowed"),
        (lambda good: good | {"obs": claiming(2**40)}, "past the limit"),
        (lambda good: good | {"actions": [0]}, "2 steps, but actions has 1"),
        (lambda good: good | {"rewards": [0, None]}, "rewards is not numbers"),
        (lambda good: good | {"actions": [[0], [0]]}, r"actions is int64\[1\]"),
        (lambda good: without(good, "actions"), "no actions"),
        (lambda good: good | {"type": "Other"}, "neither a SampleBatch"),
    ],
)
def test_a_bad_row_is_named_or_its_episode_skipped(ingest, change, cause):
    a, b, c = episode(1, 3), episode(2, 6), episode(3, 4)
    middle = change(row(part(b, 2, 4)))
    rows = [row(part(a, 0, 1), part(b, 0, 2)), middle, row(part(b, 4), part(a, 1), c)]
    with pytest.raises(SourceError, match=f"a.json, line 2.*{cause}"):
        ingest(rows)
    assert_holds(ingest(rows, skip_bad=True), [expected(a), expected(c)])


def test_a_skipped_step_never_leaves_a_hidden_hole(ingest):
    a, b = (without(episode(number, 4), "t") for number in (1, 2))
    rows = steps(a, b)
    rows[2]["obs"] = [0, None, 0]
    with pytest.raises(SourceError, match="line 3: observations is not numbers"):
        ingest(rows)
    assert_holds(ingest(rows, skip_bad=True), [expected(b)])


def test_stray_files_are_left_and_damaged_ones_are_not(tmp_path, path):
    parquet(tmp_path / "x.jsonl" / "1.parquet", steps(episode(1, 3)))
    parquet(tmp_path / "x.jsonl" / "progress.parquet", [{"rewards": 1.0}])
    write(tmp_path / "params.json", [json.dumps({"obs": 1, "rewards": 1, "dones": 1}, indent=2)])
    assert len(epistore.ingest(tmp_path, path)) == 1
    (tmp_path / "x.jsonl" / "2.parquet").write_bytes(b"PAR1")
    with pytest.raises(SourceError, match="2.parquet: the table is cut off"):
        epistore.ingest(tmp_path, path, overwrite=True)
    assert len(epistore.ingest(tmp_path, path, overwrite=True, skip_bad=True)) == 1


def test_append_takes_only_the_new_files(tmp_path, path):
    a, b, c, d = (episode(number, 4) for number in range(4))
    write(tmp_path / "1.json", [row(a, part(b, 0, 2))])
    epistore.ingest(tmp_path, path)
    write(tmp_path / "2.json", [row(part(b, 2), c)])
    epistore.ingest(tmp_path, path, append=True)
    write(tmp_path / "0.json", [row(d)])
    halves = [expected(part(b, 0, 2), True), expected(part(b, 2), True)]
    episodes = [expected(a), *halves, expected(c), expected(d)]
    assert_holds(epistore.ingest(tmp_path, path, append=True), episodes)


@pytest.mark.parametrize("done", [True, False])
def test_memory_does_not_grow_with_the_episodes(tmp_path, done):
    def peak(count):
        wide = {"obs": np.ones((20, 500), np.float32)}
        rows = (row(without(episode(n, 20, done), "new_obs") | wide) for n in range(count))
        listing = Listing.of([str(write(tmp_path / "a.json", rows))], tmp_path)
        tracemalloc.start()
        try:
            (unit,) = Rllib().plan(listing.files, listing, Request())
            assert sum(1 for _ in unit.read(Request())) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(200) < 1.5 * peak(20)


@pytest.fixture(scope="module")
def recipes():
    page = Path(__file__).parents[2].joinpath("docs/sources/rllib.md").read_text()
    scope = {}
    for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        if "epistore.ingest" not in code:
            exec(code, scope)
    return scope


def test_recipe_flattens_observations(ingest, recipes):
    obs = {"b": np.arange(12.0).reshape(3, 2, 2), "a": np.array([7, 8, 9])}
    columns = {"obs": pack(part(obs, 0, 2)), "new_obs": pack(part(obs, 1))}
    store = ingest([row(episode(1, 2)) | columns], transform=recipes["flatten_observations"])
    assert_same(store.read(0)["observations"], np.float32([[7, 0, 1, 2, 3], [8, 4, 5, 6, 7]]))
    assert_same(store.final(0)["observations"], np.float32([9, 8, 9, 10, 11]))


@pytest.mark.parametrize("nexts", [[0, 1], [1, 1]])
def test_recipe_one_hot(ingest, recipes, nexts):
    rows = [row(episode(1, 2)) | {"obs": [2, 0], "new_obs": nexts}]
    store = ingest(rows, transform=functools.partial(recipes["one_hot_observations"], classes=3))
    found = store.read(0)
    assert_same(found["observations"], np.float32([[0, 0, 1], [1, 0, 0]]))
    last = found["next/observations"][-1] if nexts[0] else store.final(0)["observations"]
    assert_same(last, np.float32([0, 1, 0]))


def test_recipe_normalises_actions(ingest, recipes):
    rows = [row(episode(1, 3)) | {"actions": [[-9000.0], [1.0], [4.0]]}]
    store = ingest(rows, transform=functools.partial(recipes["normalize_actions"], low=0, high=4))
    assert_same(store.read(0)["actions"], np.float32([[-1], [-0.5], [1]]))


@pytest.mark.parametrize(("done", "advantages"), [(True, [1.375, 1.5]), (False, [1.625, 2.5])])
def test_recipe_advantages(ingest, recipes, done, advantages):
    columns = {"rewards": [1.0, 3.5], "vf_preds": [1.0, 2.0]}
    rows = [row(episode(1, 2, done)) | columns | {"truncateds": [False, not done]}]
    store = ingest(rows, transform=functools.partial(recipes["add_advantages"], gamma=0.5, lam=0.5))
    assert store.read(0)["advantages"].tolist() == advantages
    assert store.read(0)["value_targets"].tolist() == [advantages[0] + 1, advantages[1] + 2]


def test_recipe_drops_incomplete_episodes(ingest, recipes):
    a, b = episode(1, 3), episode(2, 3)
    assert_holds(ingest([row(a, part(b, 0, 2))], transform=recipes["whole_only"]), [expected(a)])


def test_a_row_with_too_few_observations_does_not_transpose_the_others(ingest):
    a, b, c = (episode(number, 3) for number in range(3))
    rows = [row(each, packed=()) for each in (a, b, c)]
    rows[1]["obs"].pop()
    assert_holds(ingest(rows, skip_bad=True), [expected(a), expected(c)])


def test_unlike_parts_are_a_tuple_even_if_as_many_as_the_steps(ingest):
    obs = [[[1, 2, 3], [4, 5, 6]], [7, 8]]
    found = ingest([row(without(episode(0, 2), "new_obs")) | {"obs": obs}]).read(0)
    assert [found[f"observations/{at}"].tolist() for at in (0, 1)] == obs


def test_a_small_id_is_joined_out_of_order_where_observations_lead_on(ingest):
    a = episode(1, 5)
    assert_holds(ingest([row(part(a, 2)), row(part(a, 0, 2))]), [expected(a)])


def test_a_chunk_written_again_with_more_steps_keeps_them(tmp_path, path):
    a = episode(UUIDS[0], 6)
    file = parquet(tmp_path / "a.parquet", [chunk(a, 0, 2), chunk(a, 0, 4), chunk(a, 4, 6)])
    assert_holds(epistore.ingest(file, path), [expected(without(a, "t"))])


def test_a_chunk_may_have_empty_optional_buffers(tmp_path, path):
    a, empty = episode(UUIDS[0], 2), {"data": [], "lookback": 0, "finalized": False}
    rows = [chunk(a, 0, 2, infos=empty, extra_model_outputs={"vf_preds": empty})]
    file = parquet(tmp_path / "a.parquet", rows)
    assert_holds(epistore.ingest(file, path), [expected(without(a, "t"))])


def test_steps_with_only_truncateds_are_detected(ingest):
    rows = [{"obs": 1, "actions": 0, "rewards": 1, "truncateds": end} for end in (0, 1, 1)]
    store = ingest(rows)
    assert [store.get_seq_length(idx) for idx in range(len(store))] == [2, 1]


@pytest.mark.parametrize("rest", ['{"type": "Sam', '{"obs": "BCJNG'])
def test_a_file_cut_within_its_first_line_is_not_passed_over(tmp_path, path, rest):
    write(tmp_path / "data" / "a.json", [row(episode(0, 2))])
    write(tmp_path / "data" / "b.json", [rest])
    with pytest.raises(SourceError, match=r"b\.json, line 1: not valid JSON"):
        epistore.ingest(tmp_path / "data", path)
