"""The programs whose saved states and batches are pinned. They use the public interface only."""

from pathlib import Path

import numpy as np

import epistore
from tests.released import cases as first

HERE = Path(__file__).parent
STORES = HERE / "stores.tar.xz"
INGESTS = HERE / "ingests.tar.xz"
CONTENTS = HERE / "contents.json"
STATES = HERE / "loader_states.json"
# Receipts name their source files by absolute path. This is where those lay.
INGESTED_AT = "/tmp/epistore-second-release"

TASKS = ("open the drawer", "take the spoon", "close the drawer")
SUBTASKS = ("reach", "grasp", "pull", "let go")
# For each episode of the LeRobot datasets, the number of the task and subtask at each step.
TASK_INDICES = ([0] * 5 + [2] * 7, [1] * 9, [2] * 3 + [1] * 4 + [2] * 4, [1] * 2 + [0] * 6)
SUBTASK_INDICES = ([0] * 4 + [2] * 8, [1] * 9, [0] * 2 + [3] * 6 + [0] * 3, [3] * 5 + [1] * 3)
TRIMS = {0: slice(6, None), 2: slice(2, 9)}
"""What the store "tasks_trimmed" kept of the store "tasks"."""

GOALS = {
    "value": epistore.Goals(current=0.2, future=0.5, random=0.3, discount=0.9),
    "actor": epistore.Goals(future=1, discount=None, max_distance=5),
}
WINDOW = {"frames/top": [-1, 0], "states": [-1, 0], "actions": 4}


def pictures(episode, length):
    """The left half of each is a grey that tells its step, and the right half one for the rest."""
    steps = np.arange(length)
    halves = 16 * (1 + np.stack([steps % 14, (episode + 5 * (steps // 14)) % 14], axis=1))
    rows = halves.astype(np.uint8).repeat(24, axis=1)
    return np.broadcast_to(rows[:, None, :, None], (length, 32, 48, 3)).copy()


def levels(frames):
    """The two greys of `pictures`, which no decoder's way of rounding colours changes."""
    height, width = frames.shape[-3:-1]
    return np.rint(frames[..., height // 2, [width // 4, 3 * width // 4], 0] / 16).astype(np.uint8)


def summary(batch, seed=0):
    """As for release 0.1, with each frame's size and greys in place of its pixels."""
    cameras = [key for key in batch if "frames/" in key and not key.startswith("masks/")]
    coarse = {key: levels(batch[key]) for key in cameras}
    sizes = {f"size of {key}": np.array(batch[key].shape) for key in cameras}
    return first.summary(batch | coarse | sizes, seed)


def digests(values):
    return {name: summary({name: np.asarray(value)})["values"] for name, value in values.items()}


def contents(store):
    return {
        "names": {name: list(f.names) for name, f in store.fields.items() if f.names},
        "episodes": [
            {
                "fields": digests(store.read(i)),
                "final": digests(store.final(i)),
                "attrs": store.attrs(i),
            }
            for i in range(len(store))
        ],
    }


def loaders(folder):
    """For each name, the samples and the Loader's options."""
    recorded, edited, kept, jpeg = (
        epistore.open(folder / name) for name in ("recorded", "edited", "tasks", "jpeg")
    )
    windows, transitions = recorded.windows(WINDOW, pad="edge"), jpeg.transitions(2, 0.9)
    relative = epistore.Relative.load(folder / "relative.json")
    normalize = epistore.Normalizer.load(folder / "normalizer.json")
    robots = {
        "recorded": recorded.windows({"frames/top": [-1, 0], "actions": 4}),
        "kept": kept.windows({"frames/top": 1, "actions": 2}),
    }
    weights = {"recorded": 0.6, "kept": 0.4}
    tiny, small, whole = ({"shuffle_buffer": size} for size in (170_000, 400_000, 4_000_000))
    return {
        "h264": (windows, {}),
        "h264 in order": (windows, {"shuffle": False}),
        "h264 with a buffer": (windows, small),
        "h264 with a buffer that holds it": (windows, whole),
        "second of two ranks": (windows, {"rank": 1, "world_size": 2}),
        "second of two ranks with a buffer": (windows, {"rank": 1, "world_size": 2, **small}),
        "resized with a buffer": (recorded.windows(WINDOW, resize=(24, 32)), tiny),
        "kept video with a buffer": (kept.windows(3, ["frames", "actions"]), tiny),
        "view of an edited store": (edited.select([4, 0, 2]).windows(2, rate=20), small),
        "jpeg transitions with a buffer": (transitions, small),
        "weights": (transitions, {"weights": 1.0 + np.arange(len(transitions)) % 7}),
        "weights with a buffer": (windows, {"weights": np.arange(len(windows)) % 3.0, **whole}),
        "goals": (jpeg.transitions(goals=GOALS, next_actions=True), {}),
        "goals with a buffer": (recorded.windows(WINDOW, goals=GOALS), small),
        "mapped and renamed": (windows.map(relative).map(normalize).rename({"states": "q"}), {}),
        "mix": (epistore.mix(robots, weights, pad_to={"actions": 5}), {}),
        "mix with a buffer": (epistore.mix(robots, weights), small),
        "exact mix with a buffer": (epistore.mix(robots, weights, exact=True), small),
    }


def loader(samples, options, **more):
    return epistore.Loader(samples, 4, numpy=True, transform=summary, **options, **more)
