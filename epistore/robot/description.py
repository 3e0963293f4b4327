"""Writing down what the samplers of training do, as the JSON document of a `Preprocessing`."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from epistore.core.errors import UsageError, some_of, suggest
from epistore.core.fields import MASKS, in_group, is_frames, without_next
from epistore.core.resize import Resize
from epistore.core.rows import identical
from epistore.format.receipt import resizes_of
from epistore.reading.episodes import StoredEpisodes
from epistore.robot.preprocessing import FORMAT, Preprocessing
from epistore.robot.stages import SAVED_FUNCTIONS
from epistore.sampling.computed import TIMESTEPS
from epistore.sampling.goals import GoalSampler
from epistore.sampling.keys import DIMS, field_of, goal_names, is_observation, without_mask
from epistore.sampling.mapped import BatchFunction, MappedSampler
from epistore.sampling.mix import MixSampler
from epistore.sampling.placed import PlacedSampler
from epistore.sampling.plan import Batch
from epistore.sampling.rate import FPS, Rate
from epistore.sampling.renamed import RenamedSampler
from epistore.sampling.sampler import Sampler, SamplerWrapper
from epistore.sampling.saving import to_json
from epistore.sampling.sequences import SequenceSampler
from epistore.sampling.window_spec import FieldWindow
from epistore.sampling.windows import WindowSampler

Document = dict[str, Any]

# These follow from acting, so a robot cannot know them yet for its present step.
_OUTCOMES = ("actions", "rewards", "terminated", "truncated", "discount", "next")
_TRIAL_SAMPLES = 8


def preprocessing_of(
    sampler: Sampler, source: str | None, crops: Mapping[str, tuple[int, int]], fps: float | None
) -> Preprocessing:
    base, wrappers = _unwrapped(sampler, source)
    functions: dict[str, BatchFunction] = {}
    stages = [_describe_stage(wrapper, source, functions) for wrapper in wrappers]
    renames = [wrapper for wrapper in wrappers if isinstance(wrapper, RenamedSampler)]
    document = {
        "format": FORMAT,
        **_describe_fields(base, renames, fps),
        "stages": stages,
        "crops": crops,
    }
    return Preprocessing(document, functions)


def _unwrapped(sampler: Sampler, source: str | None) -> tuple[Sampler, list[SamplerWrapper]]:
    """The innermost windows or transitions with their goals, and the wrappers in order of use."""
    wrappers: list[SamplerWrapper] = []
    is_mixed = False
    while isinstance(sampler, SamplerWrapper | MixSampler) and not isinstance(sampler, GoalSampler):
        if isinstance(sampler, MixSampler):
            if source not in sampler.placed:
                raise UsageError(
                    'a mix prepares each robot in its own way. Name one, as in preprocessing("a"). '
                    f"{suggest(str(source or ''), map(str, sampler.placed))}"
                )
            sampler, is_mixed = sampler.placed[source], True
        wrappers.insert(0, sampler)
        sampler = sampler.source
    if source is not None and not is_mixed:
        raise UsageError(f"only a mix has sources such as {source!r}. Leave the name out.")
    return sampler, wrappers


def _describe_fields(base: Sampler, renames: list[RenamedSampler], fps: float | None) -> Document:
    """The document's entries on the fields that `observe` takes, and on their windows."""
    (episodes,), goals = base.stores(), goal_names(base.layout)
    assert isinstance(episodes, StoredEpisodes)
    inner = base.source if isinstance(base, GoalSampler) else base
    rate, align, windows = None, "left", dict[str, FieldWindow]()
    if isinstance(inner, WindowSampler):
        if isinstance(inner, SequenceSampler) or any(w.is_latest for w in inner.windows.values()):
            raise UsageError(
                "preprocessing covers neither sequences nor `latest`. Take it from windows of the "
                "other fields, such as windows(1), with the same resize, map and rename."
            )
        rate, align = inner.ticks_per_second, inner.align
        fps = _steps_per_second(episodes, fps) if rate else None
        windows = {
            name: _window_on_robot(window, inner, fps) for name, window in inner.windows.items()
        }
    if fps is not None and rate is None:
        raise UsageError("fps matters only to windows with a rate. Leave it out.")
    stored = episodes.snapshot.fields
    counter = TIMESTEPS if TIMESTEPS in windows and TIMESTEPS not in stored else None
    has_cameras = any(is_frames(field_of(key, goals)) for key in base.layout)
    ways = resizes_of(episodes.snapshot.origin, episodes.snapshot.record) if has_cameras else []
    fields: Document = {}
    for key, served in base.layout.items():
        if key != without_mask(key) or key in ("episode", "step"):
            continue
        if f"{MASKS}/{key}" not in base.layout:  # an attr, or which step a goal is
            fields[key] = {"type": str(served), "required": False}
            continue
        name = key if key in windows else field_of(key, goals)
        window = windows.get(key) or FieldWindow(
            episodes.fields.get(name, served), np.array(0), False, None
        )
        is_required = key == name != counter and _is_input(key, window, renames)
        fields[key] = {"type": str(stored.get(name, window.field)), "required": is_required}
        fields[key] |= _describe_window(window, fields[key]["type"]) | _describe_resizes(
            name, episodes, ways
        )
    ignored = [name for name in stored if name not in fields]
    return {
        "fps": fps,
        "rate": rate,
        "align": align,
        "fields": fields,
        "counter": counter,
        "ignored": ignored,
    }


def _steps_per_second(episodes: StoredEpisodes, fps: float | None) -> float:
    rates = sorted(set(episodes.attr_values(FPS))) if fps is None else [fps]
    if len(rates) != 1:
        raise UsageError(
            f"these episodes have {some_of(rates)} steps a second. Say how often the robot will "
            "call observe, as in preprocessing(fps=30)."
        )
    return float(rates[0])


def _window_on_robot(window: FieldWindow, sampler: WindowSampler, fps: float | None) -> FieldWindow:
    """A field's window with offsets in steps. A robot needs padding, even if training had none."""
    offsets = window.offsets
    if sampler.ticks_per_second is not None:
        steps = Rate(sampler.ticks_per_second, [fps]).steps(offsets.reshape(-1))
        offsets = steps.reshape(offsets.shape)
    return dataclasses.replace(window, offsets=offsets, edge=window.edge or not sampler.is_padded)


def _is_input(key: str, window: FieldWindow, renames: list[RenamedSampler]) -> bool:
    """Whether the robot must give this field, because it is an input of the policy.

    Actions, outcomes, and fields that reach past the anchor and are no observations, are targets.
    """
    names = [key]
    for rename in renames:
        names.append(rename.new_keys.get(names[-1], names[-1]))
    if window.offsets.min() > 0 or any(in_group(n, group) for n in names for group in _OUTCOMES):
        return False
    return bool(window.offsets.max() <= 0) or any(map(is_observation, names))


def _describe_window(window: FieldWindow, stored_type: str) -> Document:
    entry: Document = {"pad": "edge" if window.edge else "zeros"}
    if window.fill is not None:
        number = np.real(window.fill).item()
        entry["pad"] = number if np.isfinite(number) else str(number)  # JSON has no NaN
    if window.offsets.ndim:
        entry["offsets"] = window.offsets.tolist()
    if str(window.field) != stored_type:
        entry["served"] = str(window.field)
    return entry | ({"names": window.field.names} if window.field.names else {})


def _describe_resizes(
    name: str, episodes: StoredEpisodes, ways: list[tuple[Resize, ...]]
) -> Document:
    """The resizes that the robot repeats on a camera: the ingest's, and then the windows'.

    `ways` lists how the store's ingests resized. If they differ, or the frames were changed since,
    the ingest's resize is not repeated.
    """
    stored, entry = episodes.snapshot.fields.get(name), dict[str, Any]()
    if stored is None or not is_frames(without_next(name)) or len(stored.shape) != 3:
        return entry
    if len(ways) == 1 and ways[0][-1].field(stored) == stored:
        entry["ingest_resizes"] = [dataclasses.asdict(resize) for resize in ways[0]]
    if episodes.resize is not None and episodes.fields[name] != stored:
        entry["resize"] = dataclasses.asdict(episodes.resize)
    return entry


def _describe_stage(
    sampler: SamplerWrapper, source: str | None, functions: dict[str, BatchFunction]
) -> Document:
    """One entry of "stages". A user's function cannot be saved, and is added to `functions`."""
    if isinstance(sampler, RenamedSampler):
        return {"rename": sampler.names}
    if isinstance(sampler, PlacedSampler):
        return {
            "mix": str(source),
            "number": sampler.number,
            "placements": {key: each._asdict() for key, each in sampler.placements.items()},
            "returns": {key: str(field) for key, field in sampler.layout.items()},
        }
    assert isinstance(sampler, MappedSampler)
    function: Any = sampler.function
    keys = {"takes": sampler.given, "returns": {k: str(field) for k, field in sampler.made.items()}}
    if type(function) in SAVED_FUNCTIONS.values():
        name, settings = type(function).__name__, to_json(function)
        made_from = _relative_sources(settings, sampler) if name == "Relative" else {}
        return {"map": name, "settings": settings, "made_from": made_from, **keys}
    name = _name_of(function, functions)
    functions[name] = function
    return {"map": name, **_describe_function(sampler), **keys}


def _relative_sources(settings: Document, sampler: MappedSampler) -> dict[str, list[str]]:
    """For each key that a `Relative` makes, the keys that it makes it from."""
    made_from = {}
    for name, pair in settings["fields"].items():
        made_from[name] = [name, pair["reference"]]
        made_from[f"absolute/{name}"] = [name]
    return {key: sources for key, sources in made_from.items() if key in sampler.made}


def _name_of(function: Any, taken: Mapping[str, BatchFunction]) -> str:
    """The name to save a function under. Lambdas, and others that share one, get numbers."""
    named = getattr(function, "func", function)  # of a functools.partial
    name = str(getattr(named, "__name__", type(named).__name__))
    numbered = (name, *(f"{name} {number}" for number in range(2, len(taken) + 2)))
    return next(each for each in numbered if taken.get(each, function) is function)


def _describe_function(sampler: MappedSampler) -> Document:
    """Which keys a user's function changes, and what it makes each from, as trials show.

    It is given real samples, and then the same with one key blank, as on a robot that lacks it.
    """
    given = sampler.trial_batch(_TRIAL_SAMPLES)
    made = sampler.call(copy.deepcopy(given))
    at_random = _differing(made, sampler.call, given)
    made_from = {key: [key] if key in given else [] for key in made if key == without_mask(key)}
    for name in (key for key in given if key == without_mask(key)):
        blank = {key: _blank(given, key) for key in (name, f"{MASKS}/{name}") if key in given}
        for key in _differing(made, sampler.call, given | blank) - at_random:
            if not key.startswith(f"{DIMS}/"):
                made_from.setdefault(without_mask(key), []).append(name)
    distinct = {key: list(dict.fromkeys(sources)) for key, sources in made_from.items()}
    return {
        "changes": [
            key for key in made if key not in given or not identical(made[key], given[key])
        ],
        "made_from": {key: sources for key, sources in distinct.items() if sources != [key]},
    }


def _blank(batch: Batch, key: str) -> Any:
    return np.full_like(batch[key], "" if batch[key].dtype.hasobject else 0)


def _differing(expected: Batch, function: Callable[[Batch], Batch], batch: Batch) -> set[str]:
    """The keys in which the function's result for this batch differs from `expected`."""
    try:
        with np.errstate(all="ignore"):
            found = function(copy.deepcopy(batch))
    except Exception:  # it cannot do without what is blank, so all that it returns depends on that
        return set(expected)
    return {key for key in expected if key not in found or not identical(found[key], expected[key])}
