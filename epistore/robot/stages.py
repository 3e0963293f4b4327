"""What `rename`, `map` and `mix` did to the windows: done again on the robot, and undone."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from epistore.core.errors import UsageError, some_of
from epistore.robot.inputs import parse_field
from epistore.sampling.keys import DIMS, without_mask
from epistore.sampling.mapped import BatchFunction, MappedSampler
from epistore.sampling.normalizer import Normalizer
from epistore.sampling.placed import PlacedSampler, Placement
from epistore.sampling.plan import Batch
from epistore.sampling.relative import Relative
from epistore.sampling.renamed import RenamedSampler
from epistore.sampling.sampler import Sampler
from epistore.sampling.saving import JsonSavable, from_json

SAVED_FUNCTIONS: dict[str, type[JsonSavable]] = {"Relative": Relative, "Normalizer": Normalizer}


class Stage(Protocol):
    @property
    def sampler(self) -> Sampler:
        """The same sampler as in training, wrapped around the earlier stages."""

    def start(self, known: set[str]) -> set[str]:
        """Begin an episode. From the keys that are known before this stage, to those after it."""

    def undo(self, commands: Batch) -> Batch:
        """Reverse this stage for a batch of the policy's outputs."""


def stage_of(
    entry: Mapping[str, Any], source: Sampler, functions: Mapping[str, BatchFunction]
) -> Stage:
    """`entry` is one of the document's "stages"."""
    if "rename" in entry:
        return RenameStage(entry, source)
    if "mix" in entry:
        return MixStage(entry, source)
    if "settings" in entry:
        return MapStage(entry, source, from_json(SAVED_FUNCTIONS[entry["map"]], entry["settings"]))
    return MapStage(entry, source, functions[entry["map"]])


class RenameStage:
    def __init__(self, entry: Mapping[str, Any], source: Sampler) -> None:
        self.sampler = RenamedSampler(source, entry["rename"])

    def start(self, known: set[str]) -> set[str]:
        return {new for new, old in self.sampler.old_keys.items() if old in known}

    def undo(self, commands: Batch) -> Batch:
        return {self.sampler.old_keys.get(key, key): values for key, values in commands.items()}


class MixStage:
    """One source's samples in the layout of its mix."""

    def __init__(self, entry: Mapping[str, Any], source: Sampler) -> None:
        layout = {key: parse_field(text) for key, text in entry["returns"].items()}
        placements = {key: Placement(**each) for key, each in entry["placements"].items()}
        self.sampler = PlacedSampler(source, layout, placements, entry["number"])

    def start(self, known: set[str]) -> set[str]:
        """The keys that the mix adds are constants, and so are always known."""
        return known | (self.sampler.layout.keys() - self.sampler.source.layout.keys())

    def undo(self, commands: Batch) -> Batch:
        return {key: self.sampler.own_values(key, values) for key, values in commands.items()}


class MapStage:
    """One `map`. Its function gets every key that it had in training, padded if it is unknown."""

    def __init__(self, entry: Mapping[str, Any], source: Sampler, function: BatchFunction) -> None:
        self._name, self._function, self._is_saved = entry["map"], function, "settings" in entry
        self._made_from: dict[str, list[str]] = entry["made_from"]
        """For each returned key, the keys that it depends on. By default that is itself."""
        self._changed: list[str] = entry.get("changes", [])
        self._made = {key: parse_field(text) for key, text in entry["returns"].items()}
        self.sampler = MappedSampler(source, self._call, entry["takes"], self._made)
        self._known: set[str] = set()
        self._latest: Mapping[str, Any] = {}
        """What the function returned for the latest step."""

    def start(self, known: set[str]) -> set[str]:
        self._known = known
        self._latest = {key: np.zeros((1, *f.shape), f.dtype) for key, f in self._made.items()}
        for key in known.intersection(self._made):
            self._require_sources(key, known)
        made = {key for key in self._made if known.issuperset(self._sources_of(key))}
        return made | known.intersection(self.sampler.layout)

    def undo(self, commands: Batch) -> Batch:
        own = {key: values for key, values in commands.items() if key in self._made}
        invert = getattr(self._function, "invert", None)
        if invert is None and (changed := [key for key in own if key in self._changed]):
            raise UsageError(
                f"the function {self._name!r} of map changes {changed[0]!r}, and act cannot undo "
                "that. Give the function an attribute `invert`: the function that undoes it."
            )
        if invert is None or not own:
            return commands
        batch = dict(self._latest)
        if (count := len(next(iter(own.values())))) != 1:
            batch = {key: np.broadcast_to(v, (count, *np.shape(v)[1:])) for key, v in batch.items()}
        undone = invert(batch | own)
        if self._is_saved:
            for key in own:
                self._require_sources(key, self._known | own.keys())
            return commands | {key: undone[key] for key in own}
        # A user's function may have made a key from others, which then take its place.
        passed = {key: values for key, values in commands.items() if key not in own}
        changed = [key for key in undone if key in own or undone[key] is not batch.get(key)]
        return passed | {key: np.asarray(undone[key]) for key in changed}

    def _call(self, batch: dict[str, Any]) -> Mapping[str, Any]:
        self._latest = self._function(batch)
        return self._latest

    def _sources_of(self, key: str) -> list[str]:
        """The keys that a returned key is made from. A mask has those of its field."""
        field = key if key.startswith(f"{DIMS}/") else without_mask(key)
        return self._made_from.get(field, [field])

    def _require_sources(self, key: str, known: set[str]) -> None:
        if lacking := [repr(name) for name in self._sources_of(key) if name not in known]:
            raise UsageError(
                f"the {self._name!r} of map makes {without_mask(key)!r} from {some_of(lacking)}, "
                "which the steps that observe is given do not hold. Give that too."
            )
