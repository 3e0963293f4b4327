import functools
import http.server
import os
import re
import threading
from pathlib import Path

import numpy as np
import pytest

import epistore
from epistore.core.errors import SourceError
from tests.expected import Expected, assert_holds, assert_same
from tests.sources.builders.trajectories import expected, trajectory, write


@pytest.fixture
def items():
    return [trajectory(3), trajectory(6, terminal=True), trajectory(4)]


@pytest.fixture
def ingest(tmp_path, path):
    return lambda items, **options: epistore.ingest(
        write(tmp_path / "a.pkl", items), path, **options
    )


@pytest.mark.parametrize("protocol", range(6))
def test_every_protocol_is_detected(tmp_path, path, items, protocol):
    file = write(tmp_path / "A.PKL", items, protocol)
    assert_holds(epistore.ingest(file, path), [expected(item) for item in items])


@pytest.mark.parametrize("key", ["terminals", "dones"])
def test_columns_of_width_one_and_flags_as_floats(ingest, items, key):
    episodes = [expected(item) for item in items]
    for item in items:
        item["rewards"] = item["rewards"][:, None]
        item[key] = item.pop("terminals")[:, None].astype(float)
    assert_holds(ingest(items), episodes)


def test_plain_lists_have_one_dtype_throughout(ingest):
    first = {"observations": [[1, 2]], "actions": [0], "rewards": [1]}
    second = {"observations": [[0.1, 2], [3, 4]], "actions": [1, 2], "rewards": [0.5, 1]}
    dtypes = {"observations": float, "actions": np.int64, "rewards": float}
    episodes = [{k: np.array(v, dtypes[k]) for k, v in item.items()} for item in (first, second)]
    assert_holds(ingest([first, second]), [Expected(fields) for fields in episodes])


def test_a_reset_in_one_file_keeps_next_observations_in_all(tmp_path, path, items):
    items[2]["next_observations"] = items[2]["next_observations"] + [[0], [1], [0], [0]]
    items[2]["next_observations"] = items[2]["next_observations"].astype(np.float32)
    files = write(tmp_path / "a.pkl", items[:2]), write(tmp_path / "b.pkl", items[2:])
    episodes = [expected(i).fields | {"next/observations": i["next_observations"]} for i in items]
    assert_holds(epistore.ingest(files, path), [Expected(fields) for fields in episodes])


def test_one_more_observation_than_actions_is_the_final_one(ingest, items):
    episodes = [expected(item) for item in items]
    for item in items:
        last = item.pop("next_observations")[-1:]
        item["observations"] = np.concatenate([item["observations"], last])
    assert_holds(ingest(items), episodes)


def test_flags_never_cut_and_timeouts_are_truncated(ingest):
    item = trajectory(4) | {"terminals": [0, 1, 0, 0], "timeouts": [0, 0, 1, 0]}
    found = ingest([item]).read(0)
    assert (found["terminated"].tolist(), found["truncated"].tolist()) == (
        [0, 1, 0, 0],
        [0, 0, 1, 0],
    )


def test_other_keys_are_fields_or_attrs(ingest, items):
    for item in items:
        steps = len(item["actions"])
        item |= {"task": "walk", "goal": np.arange(3), "infos": [{"x": np.int8(1)}] * steps}
    store = ingest(items)
    assert store.read(0)["infos"].tolist() == ['{"x": 1}'] * 3
    assert (store.attrs(0)["task"], store.attrs(0)["goal"]) == ("walk", [0, 1, 2])


def test_dict_observations_and_images(ingest):
    pixels = np.arange(2 * 3 * 8 * 8).astype(np.uint8).reshape(2, 3, 8, 8)
    found = ingest([{"observations": {"rgb": pixels, "q": [1, 2]}, "actions": [0, 1]}]).read(0)
    assert_same(found["frames/rgb"], pixels.transpose(0, 2, 3, 1))
    assert found["observations/q"].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda item: item | {"rewards": item["rewards"][1:]}, r"rewards: expected 6 rows .*\[5\]"),
        (lambda item: item | {"terminals": np.full(6, 2)}, "a flag is 0 or 1"),
        (lambda item: item | {"actions": np.zeros((6, 2))}, r"actions is float64\[2\]"),
        (lambda item: item | {"rewards": [None] * 6}, "rewards is missing"),
        (lambda item: {k: v for k, v in item.items() if k != "rewards"}, "rewards is missing"),
        (lambda item: "text", "expected a dict"),
    ],
)
def test_a_bad_trajectory_is_named_or_skipped(ingest, items, change, cause):
    items[1] = change(items[1])
    with pytest.raises(SourceError, match=f"a.pkl, trajectory 1.*{cause}"):
        ingest(items)
    assert_holds(ingest(items, skip_bad=True), [expected(items[0]), expected(items[2])])


def test_an_empty_trajectory_is_left_out(ingest, items):
    empty = {key: values[:0] for key, values in items[0].items()}
    assert_holds(ingest([empty, *items]), [expected(item) for item in items])


def test_code_in_a_trajectory_is_refused(ingest):
    with pytest.raises(SourceError, match="getcwd', which is not allowed"):
        ingest([{"observations": os.getcwd}])


def test_stray_pickles_are_left_and_failed_downloads_are_not(tmp_path, path, items):
    write(tmp_path / "a.pkl", items)
    write(tmp_path / "stats.pkl", {"observations": {"mean": 0}})
    write(tmp_path / "log.pkl", [{"loss": 1}])
    assert len(epistore.ingest(tmp_path, path)) == 3
    (tmp_path / "b.pkl").write_bytes(b"version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(SourceError, match="b.pkl: this is a Git LFS pointer"):
        epistore.ingest(tmp_path, path, overwrite=True)
    assert len(epistore.ingest(tmp_path, path, overwrite=True, skip_bad=True)) == 3


def test_the_documented_citylearn_download(tmp_path, monkeypatch, items):
    page = Path(__file__).parents[2].joinpath("docs/sources/trajectories.md").read_text()
    (code,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    names = re.findall(r"`(\w+_\d+x5x\d+)\.pkl`", page)
    assert len(set(names)) == 14
    for name in names:
        write(tmp_path / f"{name}.pkl", items)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        code, count = re.subn(r'https://[^"]*', f"http://127.0.0.1:{server.server_port}", code)
        assert count == 1
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        try:
            exec(code, scope := {})
        finally:
            server.shutdown()
    assert_holds(scope["store"], [expected(item) for item in items])


def test_odd_extras_go_to_attrs(ingest):
    extras = {"source": "expert", "timeouts": None, "infos": {"x": [1, 2], "env": "hopper"}}
    attrs = ingest([trajectory(3) | extras]).attrs(0)
    assert attrs["source"].endswith("a.pkl, trajectory 0")
    assert [attrs[name] for name in ("extra/source", "infos/x", "infos/env")] == [
        "expert",
        [1, 2],
        "hopper",
    ]


def test_integers_beside_float16_do_not_overflow(ingest):
    rewards = np.array([0.5], np.float16), np.array([70001])
    store = ingest([trajectory(1) | {"rewards": each} for each in rewards])
    assert [store.read(idx)["rewards"].item() for idx in (0, 1)] == [0.5, 70001]
