import numpy as np
import pytest

import epistore
from tests.expected import Expected, assert_same
from tests.stores import episode, write

OBSERVED = ("observations", "frames/top")


def made(number, length, ending, has_final, invalid=None):
    fields = episode(number, length + 1)
    final = {name: fields[name][-1] for name in OBSERVED} if has_final else {}
    fields = {name: values[:-1] for name, values in fields.items()}
    for flag in ("terminated", "truncated"):
        fields[flag] = (np.arange(length) == length - 1) & (ending == flag)
    return Expected(fields | {"masks": np.arange(length) != invalid}, final)


EPISODES = [
    made(0, 5, "terminated", True),
    made(1, 1, "truncated", True),
    made(2, 4, "truncated", False),
    made(3, 2, "terminated", False),
    made(4, 6, None, False, invalid=3),
    made(5, 6, None, True),
]
EPISODES[5].fields["terminated"][2] = True  # as in mazes, whose goal does not end the episode


def model(each, t, n_step, gamma):
    fields, length = each.fields, len(each.fields["rewards"])
    reward, discount, valid, u = 0.0, 1.0, True, t
    while u < min(t + n_step, length):
        reward += discount * fields["rewards"][u] * fields["masks"][u]
        valid, discount, u = valid and fields["masks"][u], discount * gamma, u + 1
        if fields["terminated"][u - 1]:
            discount = 0.0
            break
    found = {
        "rewards": reward,
        "discount": discount,
        "masks/rewards": valid,
        "masks/discount": valid,
    }
    for name in (*OBSERVED, "actions"):
        found |= {name: fields[name][t], f"masks/{name}": fields["masks"][t]}
    for name in OBSERVED:
        last = each.final.get(name, np.zeros_like(fields[name][0]))
        found[f"next/{name}"] = fields[name][u] if u < length else last
        found[f"masks/next/{name}"] = fields["masks"][u] if u < length else name in each.final
    return found | {"step": t}


@pytest.mark.parametrize("codec", ["raw", "zstd"])
@pytest.mark.parametrize("n_step", [1, 3, 10])
def test_transitions_equal_a_plain_loop(path, codec, n_step):
    order = [5, 0, 1, 2, 3, 4]
    transitions = write(path, EPISODES, codec, per_part=2).select(order).transitions(n_step, 0.9)
    expected = [
        model(EPISODES[number], t, n_step, 0.9) | {"episode": index}
        for index, number in enumerate(order)
        for t in range(len(EPISODES[number].fields["rewards"]))
    ]
    batch = transitions[np.arange(len(transitions))[::-1]]
    assert batch.keys() == expected[0].keys()
    assert batch["rewards"].dtype == batch["discount"].dtype == np.float32
    for key, values in batch.items():
        np.testing.assert_allclose(
            values[::-1], [each[key] for each in expected], 1e-6, err_msg=key
        )


def test_a_stored_next_observation_goes_before_the_next_row(path):
    fields = {"observations": [0.0, 1, 50], "next/observations": [1.0, 2, 51], "actions": [0] * 3}
    batch = write(path, [fields]).transitions()[:]
    assert batch["next/observations"].tolist() == [1, 2, 51]
    assert batch["masks/next/observations"].all()
    assert "rewards" not in batch


def test_fields_choose_the_observations(path):
    batch = write(path, [episode(0, 3) | {"states": [4, 5, 6]}]).transitions(fields="states")[:]
    assert not batch.keys() & {"observations", "frames/top"}
    assert_same(batch["next/states"], np.array([5, 6, 0]))


def test_no_transition_runs_through_a_time_limit_inside_an_episode(path):
    fields = {"observations": [1, 2, 3, 4], "rewards": [1, 10, 100, 1000]}
    store = write(path, [fields | {"truncated": [False, True, False, False]}])
    batch = store.transitions(3, gamma=1)[:]
    assert batch["rewards"].tolist() == [11, 10, 1100, 1000]
    assert batch["discount"].tolist() == [1] * 4
    assert not batch["masks/next/observations"].any()


def test_a_stored_next_observation_follows_its_field_through_an_ingest(path, tmp_path):
    frames = episode(0, 3)["frames/top"]
    source = [{"frames/a": frames, "next/frames/a": np.full_like(frames, 9), "actions": [0] * 3}]
    store = epistore.ingest(source, path, resize="4x4", rename={"frames/a": "frames/b"})
    assert_same(store.transitions()[:]["next/frames/b"], np.full((3, 4, 4, 3), 9, np.uint8))
    assert list(epistore.ingest(source, tmp_path / "a", drop="frames").fields) == ["actions"]
    with pytest.raises(epistore.EpistoreError, match="but not next/frames/a"):
        epistore.ingest(source, tmp_path / "b", transform=lambda e: e | {"frames/a": frames // 2})
    unlike = write(tmp_path / "c", [{"observations": [1], "next/observations": [1.5]}])
    with pytest.raises(epistore.EpistoreError, match="next/observations is float64"):
        unlike.transitions()
