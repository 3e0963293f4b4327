"""From one record to an episode under the store's names."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from epistore.core.errors import EpisodeError
from epistore.core.fields import Field, dtype_named, in_group
from epistore.core.rows import Array, Rows, field_of, to_array
from epistore.sources.conventions.columns import OWN_ATTRS
from epistore.sources.conventions.observations import Observation, classify
from epistore.sources.formats.rlds.example import Example
from epistore.sources.formats.rlds.features import STEPS, UNKNOWN, Leaf
from epistore.sources.formats.rlds.inference import episode_leaf, step_count
from epistore.sources.formats.rlds.values import episode_value, step_rows
from epistore.sources.source import Request, SourceEpisode

_GROUPS = {"action": "actions", "reward": "rewards", "is_terminal": "terminated"}
_INSTRUCTIONS = ("language_instruction", "natural_language_instruction", "instruction")
_METADATA = "episode_metadata/"


class EpisodeDecoder:
    def __init__(self, leaves: Sequence[Leaf], request: Request) -> None:
        self._request = request
        self._keys = {key for leaf in leaves for key in leaf.keys}
        self._per_episode = [leaf for leaf in leaves if not leaf.is_per_step]
        per_step = [leaf for leaf in leaves if leaf.is_per_step]
        self._fields = self._named(per_step)
        self._instructions = [
            leaf
            for name in _INSTRUCTIONS
            for leaf in per_step
            if _is_text(leaf) and leaf.key in (STEPS + name, f"{STEPS}observation/{name}")
        ]

    def decode(self, payload: bytes, place: str) -> SourceEpisode:
        example = Example(payload)
        steps = step_count(example)
        if steps == 0:
            return SourceEpisode(place, {"is_first": np.empty(0, bool)})
        return SourceEpisode(place, self._steps(example, steps), self._attrs(example, steps))

    def _named(self, leaves: list[Leaf]) -> dict[Leaf, Observation]:
        # Where two leaves would have one name, it goes to the one whose key RLDS defines.
        fields: dict[Leaf, Observation] = {}
        taken = (
            {"truncated"} if any(leaf.key == f"{STEPS}is_terminal" for leaf in leaves) else set()
        )
        for leaf in sorted(leaves, key=_rank):
            field = self._field(leaf)
            if field.name in taken:
                other = f"frames/{leaf.key}" if field.layout else f"extra/{leaf.key}"
                self._request.note(f"{field.name} is taken, so {leaf.key} is stored as {other}")
                field = replace(field, name=other)
            fields[leaf] = field
            taken.add(field.name)
        return fields

    def _field(self, leaf: Leaf) -> Observation:
        path = leaf.key.removeprefix(STEPS)
        head, slash, rest = path.partition("/")
        is_flat = len(leaf.lengths) == 1
        if is_flat and leaf.encoding == "image":
            return Observation(
                f"frames/{rest or 'image' if head == 'observation' else path}", "HWC"
            )
        if head != "observation":
            return Observation(_GROUPS.get(head, head) + slash + rest)
        if is_flat and leaf.is_numeric and UNKNOWN not in leaf.shape:
            return classify(rest, Field(dtype_named(leaf.dtype), leaf.shape), self._request.note)
        return Observation("observations" + slash + rest)

    def _steps(self, example: Example, steps: int) -> dict[str, Rows]:
        wants, note = self._request.wants, self._request.note
        fields: dict[str, Rows] = {}
        for leaf, field in self._fields.items():
            ends = field.name == "terminated" and leaf.key == f"{STEPS}is_terminal"
            if not (wants(field.name) | (ends and wants("truncated"))):
                continue
            if leaf.optional and leaf.values_key not in example:
                note(f"the optional {leaf.key} is absent")
                continue
            with _reporting_errors(leaf, field.name):
                rows = field.rows(step_rows(leaf, example, steps))
                if leaf.encoding == "image" and not leaf.inferred and len(leaf.lengths) == 1:
                    self._compare(leaf, field_of(rows))
            if leaf.shape == (1,) and field.name in ("rewards", "terminated"):
                rows = to_array(rows).reshape(steps)
            fields[field.name] = rows
            if ends:
                fields["terminated"], fields["truncated"] = _endings(to_array(rows))
        return fields

    def _compare(self, leaf: Leaf, found: Field) -> None:
        """Notes if a camera's images differ from what `features.json` declares."""
        declared = Field(dtype_named(leaf.dtype), leaf.shape)
        if found != declared and UNKNOWN not in leaf.shape:
            self._request.note(f"{leaf.key} is declared as {declared}, but its files hold {found}")

    def _attrs(self, example: Example, steps: int) -> dict[str, Any]:
        leaves = [
            leaf for leaf in self._per_episode if not leaf.optional or leaf.values_key in example
        ]
        for key in sorted(example.keys() - self._keys):
            if key.startswith(STEPS):
                self._request.note(
                    f"{key} is left out: no features.json declares it, and its shape cannot be "
                    "inferred from the first records"
                )
            else:
                leaves.append(episode_leaf(key, example[key]))
        attrs: dict[str, Any] = {}
        if self._instructions:
            attrs["task"] = self._task(example, steps)
        for leaf in sorted(leaves, key=lambda leaf: leaf.key.startswith(_METADATA)):
            name = leaf.key.removeprefix(_METADATA)
            if name in attrs or name in OWN_ATTRS:
                name = f"extra/{leaf.key}"
                self._request.note(f"the episode's {leaf.key} is stored in attrs as {name!r}")
            if leaf.encoding == "image" or leaf.dtype == "binary":
                self._request.note(f"the file in {leaf.key} is stored in attrs, in base64")
            with _reporting_errors(leaf):
                attrs[name] = episode_value(leaf, example)
        for name in _INSTRUCTIONS:
            if isinstance(attrs.get(name), str):
                attrs.setdefault("task", attrs[name])
        return attrs

    def _task(self, example: Example, steps: int) -> str:
        """The first instruction that is not empty. Its field keeps any that follow."""
        for leaf in self._instructions:
            with suppress(EpisodeError):  # already raised for the field, unless that is dropped
                for sentence in filter(None, to_array(step_rows(leaf, example, steps))):
                    return str(sentence)
        return ""


def _rank(leaf: Leaf) -> int:
    groups = ("observation", *_GROUPS)
    return next((at for at, g in enumerate(groups) if in_group(leaf.key, STEPS + g)), len(groups))


def _is_text(leaf: Leaf) -> bool:
    is_string = (leaf.dtype, leaf.shape) == ("string", ())
    return len(leaf.lengths) == 1 and (is_string or leaf.encoding == "characters")


def _endings(is_terminal: Array) -> tuple[Array, Array]:
    """`terminated` and `truncated`. The record's end is the episode's, since `is_last` may never be
    true, or be true twice."""
    terminated = is_terminal.astype(bool)
    truncated = np.zeros_like(terminated)
    truncated[-1] = ~terminated[-1]
    return terminated, truncated


@contextmanager
def _reporting_errors(leaf: Leaf, field: str | None = None) -> Iterator[None]:
    try:
        yield
    except EpisodeError as error:
        remedies = ["Leave such episodes out with --skip-bad"]
        if field is not None:
            remedies.append(f"the field with --drop {field}")
        if leaf.encoding != "image":
            verb = "put" if leaf.inferred else "check that it is"
            remedies.append(f"{verb} this dataset's own features.json beside the shards")
        cause = str(error).rstrip(".")
        raise EpisodeError(f"{leaf.key}: {cause}. {', or '.join(remedies)}.") from error
