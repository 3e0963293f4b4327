"""Demonstrations of a simulated arm with two cameras, and one of each fault to plant in them."""

import numpy as np

import epistore

SIDE = 48
NAMES = ["x", "y", "z", "gripper"]
TASK = "put the block in the bowl"


def scenery(seed):
    """Warm and coarse, as a table is."""
    patches = np.random.default_rng(seed).integers(40, 200, (8, 8, 1)) + np.array([40, 0, -30])
    return patches.repeat(SIDE // 8, 0).repeat(SIDE // 8, 1).astype(np.uint8)


def filmed(places, seed):
    rows, columns = np.mgrid[:SIDE, :SIDE]
    x, y = (SIDE / 2 + places.T * SIDE / 3)[..., None, None]
    cover = (7 - np.hypot(columns - x, rows - y)).clip(0, 1)[..., None]
    return (scenery(seed) * (1 - cover) + 250 * cover).astype(np.uint8)


def demo(number, length=None, steps=None):
    """The state follows its targets. `steps` says which step of the plan each one is."""
    random = np.random.default_rng(number)
    length = length or int(random.integers(90, 110))
    steps = np.arange(length) if steps is None else steps
    progress = np.cumsum(0.2 + random.random(length) ** 2)[:, None] * 2
    plan = np.sin(progress * random.uniform(0.08, 0.15, 3) + random.uniform(0, 7, 3))
    holds = np.abs(np.arange(length) / length - 0.55) < 0.2
    actions = np.c_[plan * random.uniform(0.7, 1, 3), holds][steps]
    state = actions.copy()
    for step in range(1, len(steps)):
        state[step] = state[step - 1] + 0.7 * (actions[step - 1] - state[step - 1])
    fields = {
        "frames/top": filmed(state[:, :2], 0),
        "frames/side": filmed(state[:, 1:3], 1),
        "observations/state": np.float32(state + random.normal(0, 1e-3, state.shape)),
        "actions": np.float32(actions),
        "timestamp": np.arange(len(steps)) / 10,
    }
    names = {"actions": NAMES, "observations/state": NAMES}
    return epistore.Episode(fields, {"task": TASK, "fps": 10}, names=names)


def late(values, steps):
    return values[(np.arange(len(values)) - steps).clip(0)]


def spoilt_demos():
    """80 episodes, and by number what is wrong with some: kind, start, stop, field and names."""
    episodes, faults = [demo(number, 100 if number < 24 else None) for number in range(80)], {}
    state, top, plan = "observations/state", "frames/top", np.arange(100)

    episodes[0] = demo(0, 100, np.r_[[0] * 29, plan])
    faults[0] = "idle", 0, 30, None, []
    episodes[1] = demo(1, 100, np.r_[plan, [99] * 30])
    faults[1] = "idle", 102, 130, None, []
    episodes[2] = demo(2, 100, np.r_[plan[:20], [20] * 30, plan[20:]])
    faults[2] = "idle", 23, 51, None, []
    episodes[3]["actions"][40, 1] += 1.5
    faults[3] = "spike", 40, 41, "actions", ["y"]
    episodes[4][state][60:, 2] += 1.5
    faults[4] = "jump", 59, 61, state, ["z"]
    episodes[5]["actions"][10:30, 0] = 1
    faults[5] = "stuck", 10, 30, "actions", ["x"]
    episodes[6][state][5:30] = episodes[6][state][5]
    faults[6] = "not_following", 5, 30, state, None
    episodes[7]["actions"] = episodes[7]["actions"][(plan + 3).clip(0, 99)]
    faults[7] = "action_lag", 0, 100, state, []
    episodes[8][top] = late(episodes[8][top], 3)
    faults[8] = "camera_lag", 0, 100, top, []
    episodes[9][top][50:62] = episodes[9][top][49]
    faults[9] = "frozen", 50, 62, top, []
    episodes[10]["timestamp"][70:] += 0.3
    faults[10] = "time_gap", 69, 71, "timestamp", []
    episodes[11]["timestamp"][70:] -= 0.3
    faults[11] = "time_reversal", 69, 71, "timestamp", []
    episodes[12], episodes[13] = demo(12, 100, plan[:25]), demo(13, 300)
    faults[12], faults[13] = ("short", 0, 25, None, []), ("long", 0, 300, None, [])
    episodes[14]["actions"][:, 3] = episodes[14][state][:, 3] = 0
    faults[14] = "never_moves", 0, 100, "actions", ["gripper"]
    episodes[15][top], episodes[15]["frames/side"] = episodes[15]["frames/side"], episodes[15][top]
    faults[15] = "cameras_swapped", 0, 100, top, []
    episodes[16][top][37:] = np.roll(episodes[16][top][37:], 3, axis=2)
    faults[16] = "camera_moved", 37, 100, top, []
    episodes[17][top][20:40] = 60
    faults[17] = "covered", 20, 40, top, []
    episodes[18][top] = episodes[18][top][..., ::-1]
    faults[18] = "colours_swapped", 0, 100, top, []
    episodes[19][top][80:84] = 0
    faults[19] = "black", 80, 84, top, []
    episodes[20].attrs["task"], episodes[21].attrs["task"] = "", "put the blok in the bowl"
    faults[20], faults[21] = ("missing_task", 0, 100, None, []), ("odd_task", 0, 100, None, [])
    episodes[22][state][33:36, 0] = np.nan
    faults[22] = "non_finite", 33, 36, state, ["x"]
    return episodes, faults
