"""The warnings, on episodes with planted faults. Each test runs on a store and on a source."""

import json

import ml_dtypes
import numpy as np
import pytest

import epistore
from epistore.ingesting.settings import Settings
from epistore.inspection import budget, of_source, of_store
from tests.expected import Expected
from tests.stores import encoded, write


def sound(number, length=12):
    random = np.random.default_rng(number)
    return {
        "frames/top": random.integers(0, 256, (length, 32, 32, 3), np.uint8),
        "observations/state": random.normal(size=(length, 2, 3)),
        "actions": random.normal(size=(length, 4)).astype(np.float32),
        "rewards": random.normal(size=length).astype(np.float32),
    }


def of_a_store(path, everything=False):
    return of_store.inspect_store(epistore.open(path), everything, lambda share, done: None)


@pytest.fixture(params=["store", "source"])
def inspect(request, tmp_path):
    def run(episodes, everything=False):
        if request.param == "store":
            write(tmp_path / f"{everything}.zarr", episodes, per_part=2)
            report = of_a_store(tmp_path / f"{everything}.zarr", everything)
        else:
            items = [item if isinstance(item, Expected) else Expected(item) for item in episodes]
            source = [epistore.Episode(item.fields, item.attrs, item.final) for item in items]
            report = of_source.inspect_source(source, Settings(), everything, lambda *_: None)
        return json.loads(json.dumps(report, allow_nan=False))

    return run


def found(report, *keys):
    return [(warning["kind"], *(warning[key] for key in keys)) for warning in report["warnings"]]


def test_what_is_normal_gets_no_warning(inspect):
    episodes = []
    for number, length in enumerate([12, 1, 1, 2, 30]):
        fields, steps = sound(number, length), np.arange(length)
        fields["frames/top"][: length // 12] = 0  # a simulator's first frames
        fields["frames/top"][-1 - length // 5 :] = fields["frames/top"][-1]  # a rest at the end
        fields["masks"] = (steps < 15) | (length < 30)
        fields["actions"][~fields["masks"]] = np.nan
        fields["frames/top"][~fields["masks"]] = 0
        episodes.append(
            fields
            | {
                "frames/depth": fields["frames/top"][..., :1] / np.float32(255),
                "frames/labels": fields["frames/top"][..., :1] % 3,
                "frames/goal": np.broadcast_to(sound(9)["frames/top"][0], (length, 32, 32, 3)),
                "rewards": np.zeros(length),
                "terminated": np.zeros(length, bool),
                "discount": np.ones(length),
                "task_index": np.zeros(length, int),
                "observations/robot_id": np.ones(length),
                "observations/is_grasping": np.zeros(length),
                "observations/language_embedding": np.ones((length, 5)),
                "observations/nothing": np.zeros((length, 0)),
                "words": ["push"] * length,
            }
        )
    for everything in (False, True):
        report = inspect(episodes, everything)
        assert report["warnings"] == []
        assert (report["masked_steps"], report["checked"]["everything"]) == (15, True)


def test_the_figures_are_numpys(inspect):
    episodes = [sound(number, 3 + number**2) for number in range(7)]
    episodes[2]["masks"] = np.arange(7) < 4
    for fields in episodes:
        fields.setdefault("masks", np.ones(len(fields["actions"]), bool))
    attrs = [{"task": "ab"[n > 1], "splits": ["train", "few"][: 1 + (n < 3)]} for n in range(7)]
    report = inspect([Expected(e, attrs=a) for e, a in zip(episodes, attrs, strict=True)])
    returns = [e["rewards"][e["masks"]].sum(dtype=float) for e in episodes]
    for key, values in (("lengths", [3 + n**2 for n in range(7)]), ("returns", returns)):
        names, shares = ("min", "q10", "median", "q90", "max"), (0, 0.1, 0.5, 0.9, 1)
        expected = dict(zip(names, np.quantile(values, shares), strict=True))
        assert report[key] == pytest.approx(expected | {"mean": np.mean(values), "episodes": 7})
    actions = np.concatenate([e["actions"][e["masks"]] for e in episodes])
    assert report["fields"]["actions"]["range"] == [actions.min(), actions.max()]
    assert (report["splits"], report["tasks"]) == ({"train": 7, "few": 3}, {"b": 5, "a": 2})
    assert (report["episodes"], report["steps"], report["warnings"]) == (7, 112, [])


@pytest.mark.parametrize("dtype", [np.float16, np.float64, ml_dtypes.bfloat16])
def test_values_that_are_not_finite(inspect, dtype):
    episodes = [sound(number) for number in range(5)]
    for fields in episodes:
        fields["actions"] = fields["actions"].astype(dtype)
        fields["frames/depth"] = fields["frames/top"][..., :1].astype(dtype)
    episodes[1]["actions"][5, 3] = np.nan
    episodes[4]["actions"][11, :2] = -np.inf
    episodes[0]["rewards"][0] = np.nan
    episodes[2]["frames/depth"][:, 3, 3] = np.inf
    last = np.zeros((2, 3))
    last[1, 1] = np.nan
    episodes[3] = Expected(episodes[3], final={"observations/state": last})
    report = inspect(episodes)
    assert found(report, "field", "dimensions", "episodes") == [
        ("non_finite", "frames/depth", [0], [2]),
        ("non_finite", "actions", [0, 1, 3], [1, 4]),
        ("non_finite", "rewards", [0], [0]),
        ("non_finite", "final/observations/state", [4], [3]),
    ]
    assert report["warnings"][1]["message"].startswith(
        "actions has 1 NaN and 2 infinite values, in dimensions 0-1, 3 of episodes 1, 4."
    )
    assert report["returns"]["episodes"] == 4


def test_a_dimension_is_constant_only_if_it_is_in_all_episodes(inspect):
    episodes = [sound(number) for number in range(3)]
    for number, fields in enumerate(episodes):
        fields["observations/state"][:, 1, 0] = 7
        fields["actions"][:, 2] = number
    assert found(inspect(episodes), "message", "dimensions") == [
        ("constant", "observations/state is always 7 in dimension 3.", [3])
    ]


@pytest.mark.parametrize("as_files", [False, True])
@pytest.mark.parametrize("everything", [False, True])
def test_black_and_frozen_cameras(inspect, everything, as_files, monkeypatch):
    monkeypatch.setattr(budget, "BUDGET_BYTES", 2_000_000)  # too little for all frames
    episodes = [sound(number, 40) for number in range(6)]
    episodes[0]["frames/top"] %= 4  # a covered lens
    episodes[2]["frames/top"][20:] = 0
    episodes[3]["frames/top"][:] = episodes[3]["frames/top"][0]
    episodes[5]["frames/top"][15:] = episodes[5]["frames/top"][15]
    for fields in episodes if as_files else ():
        fields["frames/top"] = [encoded(frame, "PNG") for frame in fields["frames/top"]]
    report = inspect(episodes, everything)
    assert found(report, "field", "episodes") == [
        ("black", "frames/top", [0, 2]),
        ("frozen", "frames/top", [3, 5]),
    ]
    is_read_anyway = report["format"] != "epistore" and not as_files
    assert report["checked"]["fields"]["frames/top"] == (
        240 if everything or is_read_anyway else 48
    )


def test_duplicates_may_differ_in_ids_and_attrs_but_in_no_pixel(inspect):
    seeds = [0, 1, 2, 1, 0, 3, 2, 4, 1]
    splits = [["train"], ["train"], [], ["train", "few"], ["val"], ["train", "test"], [], [], []]
    episodes = [sound(seed, 30) | {"index": np.full(30, n)} for n, seed in enumerate(seeds)]
    episodes[6]["frames/top"][1, 0, 0, 0] ^= 1  # in a frame that is not in the sample
    report = inspect(
        [Expected(e, attrs={"splits": s}) for e, s in zip(episodes, splits, strict=True)]
    )
    assert found(report, "groups") == [("split_leak", [[0, 4], [5]]), ("duplicate", [[1, 3, 8]])]


def test_equal_actions_or_single_steps_make_no_duplicate(inspect):
    states = [[0.5], [0.5], [1.0, 2.0], [1.0, 3.0]]
    episodes = [{"state": np.array(state), "actions": np.arange(len(state))} for state in states]
    assert inspect(episodes)["warnings"] == []


def test_duplicates_are_found_across_codecs(tmp_path):
    other = sound(0, 30)
    other["frames/top"][1, 0, 0, 0] ^= 1
    write(tmp_path / "a", [sound(0, 30), sound(1)], "raw")
    write(tmp_path / "b", [other, sound(1)], "zstd")
    epistore.merge([tmp_path / "a", tmp_path / "b"], tmp_path / "both")
    assert found(of_a_store(tmp_path / "both"), "groups") == [("duplicate", [[1, 3]])]


def test_checksums_that_agree_by_chance_make_no_duplicate(path):
    one = np.arange(8, dtype=np.uint8)
    other = one ^ np.frombuffer(bytes.fromhex("f176ec0501000000"), np.uint8)  # CRC-32C's polynomial
    store = write(path, [{"observations": values} for values in (one, other, one)])
    assert len(set(store._snapshot.parts[0].checksums("observations"))) == 1
    assert found(of_a_store(path), "groups") == [("duplicate", [[0, 2]])]


def test_the_default_is_bounded_and_says_so(inspect, monkeypatch):
    monkeypatch.setattr(budget, "BUDGET_BYTES", 4000)
    monkeypatch.setattr(of_source, "BUDGET_EPISODES", 2)
    episodes = [sound(number // 2) for number in range(20)]
    for fields in episodes:
        fields["actions"][0, 0] = np.nan
    some, every = inspect(episodes), inspect(episodes, everything=True)
    assert [report["checked"]["everything"] for report in (some, every)] == [False, True]
    for report, count in ((some, 2), (every, 20)):
        assert [(kind, len(episodes)) for kind, episodes in found(report, "episodes")] == [
            ("duplicate", count),
            ("non_finite", count),
        ]
        assert report["checked"]["fields"]["actions"] == 12 * count
        assert report["returns"]["episodes"] == count
        assert report["checked"]["unconfirmed"] == report["checked"]["episodes"] - count


def test_an_episode_of_many_blocks(inspect):
    values = np.random.default_rng(0).normal(size=600_000)
    actions = values.copy()
    actions[-1] = np.nan
    long = {"actions": actions, "rewards": values}
    report = inspect([long, {"actions": values[:2], "rewards": values[:2]}, long])
    assert found(report, "episodes") == [("duplicate", [0, 2]), ("non_finite", [0, 2])]
    assert report["returns"]["median"] == pytest.approx(values.sum())


def test_masking_the_last_step_masks_the_final_observation(inspect):
    final = {"observations/state": np.full((2, 3), np.nan)}
    masks = np.ones(12, bool), np.arange(12) < 11
    report = inspect([Expected(sound(n) | {"masks": masks[n]}, final=final) for n in range(2)])
    assert [(f["episode"], f["start"], f["stop"]) for f in report["findings"]] == [(0, 11, 12)]
