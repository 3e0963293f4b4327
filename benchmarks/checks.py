"""The checks of `epistore info`: how many planted faults they find, and what they cost."""

import os
import time
import tracemalloc
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

import epistore
from benchmarks import footage
from benchmarks.data import warm
from benchmarks.isolated import isolated
from benchmarks.planting import FAULTS, Site
from benchmarks.report import Section, Target


class Sample(NamedTuple):
    source: str
    episodes: slice = slice(None)
    is_tuned_on: bool = False
    options: tuple = ()


_SMALL = (("resize", (72, 96)),)
# The checks were tuned on the first four. Looking at a miss in another moves it among those.
SAMPLES = {
    "PushT": Sample("dp_zarr/pusht_cchi_v7", is_tuned_on=True),
    "AgileX": Sample("lerobot/v21_agilex", is_tuned_on=True, options=_SMALL),
    "Adroit door": Sample("minari/door_human_v2", is_tuned_on=True),
    "Bridge": Sample("rlds/octo_bridge_debug", slice(25), True, (("drop", "frames/image_3"),)),
    "Meta-World coffee": Sample("episode_npz/drqv2_metaworld_coffee-push"),
    "InternVLA": Sample("lerobot/v21_internvla_partial", options=(*_SMALL, ("skip_bad", True))),
    "Maze2D": Sample("d4rl/maze2d_umaze"),
}


class Trial(NamedTuple):
    fault: str
    strength: int
    is_visible: bool
    is_found: bool


_STRENGTHS = ("slight", "medium", "gross")
# So many of a dataset's episodes get a fault at once.
_FAULTY_SHARE = 0.2
# The stores that are timed: the codec, the side of a frame, and the episodes.
_CHECKED = (
    ("h264", 224, 24),
    ("jpeg", 224, 24),
    ("raw", 224, 40),
    ("raw", 96, 200),
    ("raw", 0, 4800),
)


def planted_faults(options):
    if not (folder := os.environ.get("EPISTORE_SAMPLES")):
        return None
    targets, outcomes, flagged = [], defaultdict(list), defaultdict(list)
    for name, sample in SAMPLES.items():
        episodes = load(Path(folder), options.work, sample)
        group = "tuned on" if sample.is_tuned_on else "held out"
        results = list(trials(episodes, list(FAULTS)[: options.scaled(len(FAULTS))]))
        visible = [trial for trial in results if trial.is_visible]
        hit = {found["episode"] for found in epistore.info(episodes, True)["findings"]}
        outcomes[group] += results
        flagged[group] += [number in hit for number in range(len(episodes))]
        targets += [
            Target(f"{name}: % found of {len(results)}", _found(results)),
            Target(f"{name}: % found of {len(visible)} visible", _found(visible)),
            Target(f"{name}: of {len(episodes)} untouched episodes, with a finding", len(hit)),
        ]
    for group, results in outcomes.items():
        targets += [
            Target(f"{group}: % found", _found(results)),
            Target(
                f"{group}: % of visible", _found(r for r in results if r.is_visible), at_least=90
            ),
            *(
                Target(f"{group}: % found, {word}", _found(r for r in results if r.strength == at))
                for at, word in enumerate(_STRENGTHS)
            ),
            Target(f"{group}: % of untouched with a finding", _percent(flagged[group]), at_most=5),
        ]
    for name in dict.fromkeys(trial.fault for trial in outcomes["held out"]):
        found = _found(trial for trial in outcomes["held out"] if trial.fault == name)
        targets.append(Target(f"held out: % found, {name.replace('_', ' ')}", found))
    about = (
        "Each fault is planted at three strengths, in up to a fifth of a dataset's episodes at "
        "once. It counts as found only with the right kind and steps. AgileX and InternVLA are "
        "one recording each, cut into 20 episodes that overlap."
    )
    return Section("Planted faults", about, targets)


def load(folder, work, sample):
    """The episodes in memory, with a clock and a task text where the sample has none."""
    path = work / f"sample-{Path(sample.source).name}.zarr"
    store = epistore.ingest(folder / sample.source, path, codec="raw", **dict(sample.options))
    names = [name for name in store.fields if name.startswith(("frames", "observations", "action"))]
    if "actions" not in names:  # they are there in many forms, of which the joints' is taken
        names = [name for name in names if name.startswith("frames") or name.endswith("joints")]
        names.remove("actions/delta_joints")
    cuts = [(number, slice(None)) for number in range(len(store))[sample.episodes]]
    if len(store) == 1:
        cuts = [(0, slice(start, start + 220)) for start in range(0, 100, 5)]
    episodes = []
    for number, steps in cuts:
        fields, attrs = store.read(number, steps, names), store.attrs(number)
        fields = {name.removesuffix("/joints"): values for name, values in fields.items()}
        fields["timestamp"] = np.arange(len(fields.pop("masks"))) / attrs.get("fps", 10)
        attrs = {"task": attrs.get("task", "do the one task"), "fps": attrs.get("fps", 10)}
        episodes.append(epistore.Episode(fields, attrs))
    return episodes


def trials(episodes, names):
    random = np.random.default_rng(0)
    waiting = [(name, strength) for strength in range(3) for name in names]
    roomy = [number for number, episode in enumerate(episodes) if len(episode["actions"]) >= 10]
    while waiting:
        changed, planted = list(episodes), {}
        count = max(1, round(_FAULTY_SHARE * len(episodes)))
        for number in random.choice(roomy, count, replace=False).tolist():
            while waiting and number not in planted:
                name, strength = waiting.pop()
                plant, strengths, _ = FAULTS[name]
                fields = {key: values.copy() for key, values in episodes[number].items()}
                copy = epistore.Episode(fields, dict(episodes[number].attrs))
                if steps := plant(site := Site(copy, episodes, random), strengths[strength]):
                    changed[number], planted[number] = copy, (name, strength, site, steps)
        findings = epistore.info(changed, everything=True)["findings"]
        for number, (name, strength, site, steps) in planted.items():
            own = [found for found in findings if found["episode"] == number]
            yield Trial(name, strength, site.is_visible, _is_found(own, FAULTS[name][2], *steps))


def _is_found(findings, kinds, start, stop):
    """Its steps and the findings' overlap by half, or one finding has both ends within 2 steps."""
    spans = [(found["start"], found["stop"]) for found in findings if found["kind"] in kinds]
    named, planted = {step for span in spans for step in range(*span)}, set(range(start, stop))
    is_near = any(abs(first - start) <= 2 and abs(last - stop) <= 2 for first, last in spans)
    return is_near or len(named & planted) >= len(named | planted) / 2


def _found(results):
    return _percent(trial.is_found for trial in results)


def _percent(flags):
    return 100 * float(np.mean(list(flags)))


def checking(options):
    targets = []
    for codec, side, count in _CHECKED:
        path = options.work / f"checked-{codec}-{side}.zarr"
        if not path.exists():
            frames = footage.clip(options.footage, side, side) if side else None
            epistore.ingest(_arm_episodes(options.scaled(count), frames), path, codec=codec)
        warm(path)
        ratio = isolated(time_against_reading, path, options.rounds)
        what = f"{side}x{side} {codec} frames" if side else "no cameras"
        targets.append(Target(f"{what}: time of checking / of reading", ratio, at_most=1.5))
    small, large = (options.work / name for name in ("checked-raw-0.zarr", "checked-fivefold.zarr"))
    if not large.exists():
        epistore.ingest(_arm_episodes(5 * options.scaled(4800), None), large)
    growth = isolated(memory_of_checking, large) - isolated(memory_of_checking, small)
    each = growth / (4 * options.scaled(4800))
    targets.append(Target("memory for each further episode: bytes", each, at_most=1000))
    about = "`info(everything=True)` against `Store.read` of each episode, with 7 joints."
    return Section("Checking", about, targets)


def _arm_episodes(count, frames):
    """Smooth motion, which the state follows."""
    random = np.random.default_rng(0)
    for number in range(count):
        steps = np.arange(140 + number % 21)
        rates, phases = random.uniform(0.03, 0.1, 7), random.uniform(0, 7, 7)
        path = np.sin(np.r_[-1, steps][:, None] * rates + phases).astype(np.float32)
        episode = {"actions": path[1:], "observations/state": path[:-1], "timestamp": steps / 10}
        if frames is not None:
            episode["frames/top"] = frames[(number * 37 + steps) % len(frames)]
        yield episode


def time_against_reading(path, rounds):
    def read(store):
        for number in range(len(store)):
            store.read(number)

    def seconds(work):
        start = time.perf_counter()
        work(epistore.open(path))
        return time.perf_counter() - start

    check = epistore.info
    pairs = [(seconds(lambda store: check(store, True)), seconds(read)) for _ in range(rounds)]
    return float(np.divide(*np.median(pairs, axis=0)))


def memory_of_checking(path):
    """The peak of what is allocated, which leaves out the store's mapped files."""
    store, check = epistore.open(path), epistore.info
    tracemalloc.start()
    check(store, everything=True)
    return tracemalloc.get_traced_memory()[1]
