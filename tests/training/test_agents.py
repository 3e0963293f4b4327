"""Rewards and end flags per agent, against a loop over one agent at a time."""

import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import epistore
from tests.stores import write

AGENTS, GAMMA = ("red", "blue", "green"), 0.5


@st.composite
def games(draw):
    """Each agent ends at some step, by termination or by a time limit, or never."""
    length = draw(st.integers(1, 6))
    steps = np.arange(length)[:, None]
    last = np.array([draw(st.integers(0, length)) for _ in AGENTS])
    flags = steps >= last if draw(st.booleans()) else steps == last
    by_limit = np.array([draw(st.booleans()) for _ in AGENTS])
    rewards = draw(st.lists(st.integers(-4, 4), min_size=3 * length, max_size=3 * length))
    return {
        "observations": steps + np.array([10.0, 20, 30]),
        "rewards": np.reshape(rewards, (length, 3)).astype(np.float32),
        "terminated": flags & ~by_limit,
        "truncated": flags & by_limit,
    }


def as_groups(game):
    return {f"{k}/{name}": v[:, at] for k, v in game.items() for at, name in enumerate(AGENTS)}


def is_present(game, step, agent):
    return not (game["terminated"] | game["truncated"])[:step, agent].any()


def plain_transition(game, step, agent, n_step):
    """The reward, the discount, and the steps to the next observation, which all agents share."""
    reward, has_terminated = 0.0, False
    for count, now in enumerate(range(step, min(step + n_step, len(game["rewards"]))), 1):
        if is_present(game, now, agent):
            reward += GAMMA ** (count - 1) * game["rewards"][now, agent]
            has_terminated = game["terminated"][now, agent]
        is_cut = any(is_present(game, now, a) and game["truncated"][now, a] for a in range(3))
        if is_cut or not any(is_present(game, now + 1, a) for a in range(3)):
            break
    return reward, 0 if has_terminated else GAMMA**count, count


@pytest.mark.parametrize("is_grouped", [False, True])
@settings(max_examples=40)
@given(episodes=st.lists(games(), min_size=1, max_size=3), n_step=st.integers(1, 4))
def test_each_agent_gets_its_own_returns_and_transitions(is_grouped, episodes, n_step):
    with tempfile.TemporaryDirectory() as folder, mock.patch("epistore.format.disk.sync"):
        store = write(Path(folder, "s"), map(as_groups, episodes) if is_grouped else episodes)
        returns, transitions = store.returns, store.transitions(n_step, GAMMA)[:]
        windows = store.windows(1, ["observations", "returns_to_go", "agents_present"])[:]
    windows = {key: values[:, 0] for key, values in windows.items() if values.ndim > 1}
    places = zip(transitions["episode"], transitions["step"], strict=True)
    for at, (number, step) in enumerate(places):
        game = episodes[number]
        for agent, name in enumerate(AGENTS):

            def own(batch, key, at=at, agent=agent, name=name):
                return batch[f"{key}/{name}"][at] if is_grouped else batch[key][at, agent]

            steps = [t for t in range(len(game["rewards"])) if is_present(game, t, agent)]
            assert returns[number, agent] == game["rewards"][steps, agent].sum()
            assert own(windows, "returns_to_go") == game["rewards"][steps[step:], agent].sum()
            masks = [own(transitions, f"masks/{key}") for key in ("rewards", "discount")]
            masks.append(windows["agents_present"][at, agent])
            if is_grouped:
                masks += [own(each, "masks/observations") for each in (transitions, windows)]
            assert masks == [step in steps] * len(masks)
            found = own(transitions, "rewards"), own(transitions, "discount")
            if step not in steps:
                assert found == (0, 0)
                continue
            reward, discount, count = plain_transition(game, step, agent, n_step)
            assert found == (reward, discount)
            mask = transitions.get("masks/next/observations")
            if own(transitions, "masks/next/observations") if mask is None else mask[at]:
                assert (
                    own(transitions, "next/observations")
                    == game["observations"][step + count, agent]
                )
            elif discount:
                has_others = any(is_present(game, step + count, a) for a in range(3))
                assert step + count == len(game["rewards"]) or not has_others


def test_rewards_per_agent_go_with_one_flag_for_all(path):
    rewards = np.array([[1.0, 10], [2, 20], [4, 40]])
    fields = {"observations": np.zeros(3), "rewards": rewards, "terminated": [False, False, True]}
    batch = write(path, [fields]).transitions(2, 0.5)[:]
    assert batch["rewards"].tolist() == [[2, 20], [4, 40], [4, 40]]
    assert batch["discount"].tolist() == [[0.25, 0.25], [0, 0], [0, 0]]


def test_rllibs_flag_for_all_ends_every_agent(path):
    flags = {"a": [False] * 2, "b": [False] * 2, "%5F_all__": [False, True]}
    fields = {"observations": [0, 1], "rewards": {"a": [1, 1], "b": [2, 2]}, "terminated": flags}
    last = write(path, [fields]).transitions()[1]
    assert (last["rewards/b"], last["discount/a"], last["discount/b"]) == (2, 0, 0)


def test_flags_of_other_agents_than_the_rewards_are_refused(path):
    fields = {"observations": [0], "rewards": np.ones((1, 2)), "terminated": np.ones((1, 3), bool)}
    store = write(path, [fields])
    with pytest.raises(epistore.EpistoreError, match="different agents: rewards has 2"):
        store.transitions()
    assert store.windows(1)[0]["rewards"].tolist() == [[1, 1]]


def test_a_robot_can_run_windows_that_hold_end_flags_per_agent(path):
    steps = np.arange(3)[:, None]
    game = {"observations": steps + np.array([10.0, 20, 30]), "terminated": steps >= [0, 2, 2]}
    windows = write(path, [as_groups(game)]).windows([-1, 0])
    robot = windows.preprocessing()
    for step in range(3):
        seen = robot.observe({name: values[step] for name, values in as_groups(game).items()})
    assert seen["observations/blue"].tolist() == [21, 22]
