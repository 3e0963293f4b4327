"""Windows of steps: index arithmetic on the whole batch, and one read per field."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from epistore.core.caching import cached_property
from epistore.core.errors import UsageError
from epistore.core.fields import COUNT, FLAG, MASKS, RESERVED, TASKS, TEXT, Field, without_next
from epistore.core.rows import Array, object_rows
from epistore.core.slots import take
from epistore.sampling import identity
from epistore.sampling.anchors import (
    Anchors,
    FlaggedAnchors,
    FlaggedSteps,
    StepLocations,
    flagged_steps,
)
from epistore.sampling.computed import ComputedFields, attr_array, attr_values
from epistore.sampling.episodes import ChangingAttr, Episodes
from epistore.sampling.keys import is_observation, without_mask
from epistore.sampling.plan import Assignment, Plan
from epistore.sampling.rate import FPS, Rate
from epistore.sampling.sampler import Draw, Sampler, served_field
from epistore.sampling.window_rows import (
    FieldRequest,
    OffsetPattern,
    SampleRows,
    WindowRows,
    add_computed,
    add_latest,
    add_next,
    add_stored,
)
from epistore.sampling.window_spec import FieldWindow


class WindowSampler(Sampler):
    """One window per anchor, ordered by episode and then by step."""

    def __init__(
        self,
        episodes: Episodes,
        windows: Mapping[str, FieldWindow],
        anchors: Any,
        is_padded: bool,
        align: str,
        attrs: Iterable[str],
        rate: float | None = None,
    ) -> None:
        if align not in ("left", "right"):
            raise UsageError(f'align takes "left" or "right", not {align!r}.')
        self.episodes = episodes
        self.windows = windows
        self._anchor_choice = (
            anchors if isinstance(anchors, slice) else flagged_steps(episodes, anchors)
        )
        self.ticks_per_second = rate
        self.is_padded = is_padded
        self.align = align
        self._attr_keys = tuple(dict.fromkeys(attrs))
        self._lay_out()

    def _lay_out(self) -> None:
        """Set `layout` and the number of windows, for the present episodes."""
        self.layout = {}
        for name, window in self.windows.items():
            offsets = window.offsets if self._has_fixed_offsets(window.offsets) else None
            self.layout[name] = served_field(window.field, window.offsets.shape, offsets)
            samples = window.field.shape[:1] if window.is_latest else ()
            self.layout[f"{MASKS}/{name}"] = served_field(FLAG, window.offsets.shape + samples)
        self.layout |= {"episode": COUNT, "step": COUNT}
        for key in self._attr_keys:
            if key in self.layout or key in RESERVED:
                raise UsageError(f"the attr {key!r} cannot be served: a batch has its own {key!r}.")
            self.layout[key] = Field(self._attrs[key].dtype if key in self._attrs else TEXT.dtype)
        self._count = self.anchors.count
        self._adders  # noqa: B018  (so that what cannot be served is refused now)

    def _has_fixed_offsets(self, offsets: Array) -> bool:
        """Whether each slot has one offset in all windows, which `align="right"` may undo."""
        is_history = offsets.max() <= 0 and (np.diff(offsets.reshape(-1)) >= 0).all()
        return bool(self.align == "left" or not self.is_padded or is_history)

    def __len__(self) -> int:
        return self._count

    @property
    def observed(self) -> list[str]:
        """What a goal is made of: the window's observations and frames, or else the store's."""
        own = list(filter(is_observation, self.windows))
        has_numbers = any(self.windows[name].field.kind == "array" for name in own)
        return own if has_numbers else list(filter(is_observation, self.episodes.fields))

    def plan(self, draw: Draw) -> Plan:
        return self.plan_at(self.anchors.locate(draw.indices))

    def plan_at(self, places: StepLocations) -> Plan:
        return self._plan_rows(places, partial(WindowRows, places))

    def _plan_rows(
        self, places: StepLocations, rows_of: Callable[[OffsetPattern], SampleRows]
    ) -> Plan:
        episodes = self.episodes
        writes = [Assignment("episode", places.episode), Assignment("step", places.step)]
        plan = Plan(len(places.step), self.layout, [], writes)
        for pattern, names in self._patterns:
            rows = rows_of(pattern)
            valid = rows.inside
            if episodes.has_masked_steps:
                valid = take(episodes.values(MASKS), rows.slots(edge=False))
            for name in names:
                add, agent = self._adders[name]
                is_present = None
                if agent is not None:
                    is_present = self._computed.are_present(rows.places())[..., agent]
                add(plan, FieldRequest(episodes, name, self.windows[name], rows, valid, is_present))
        writes += [Assignment(key, values[places.episode]) for key, values in self._attrs.items()]
        for key, timeline in self._timelines.items():
            texts = [text or "" for text in timeline.at(places.episode, places.step)]
            writes.append(Assignment(key, object_rows(texts)))
        return plan

    def episode_ends(self) -> Array:
        return self.anchors.ends

    def steps_before(self, key: str) -> int:
        if (window := self.windows.get(key)) is None:
            return 0
        return window.offsets.size if self.align == "right" else int((window.offsets < 0).sum())

    def implied_keys(self) -> set[str]:
        implied = {name for name, window in self.windows.items() if window.is_implied}
        return {key for key in self.layout if without_mask(key) in implied}

    def stores(self) -> list[Episodes]:
        return [self.episodes]

    def with_episodes(self, stores: Sequence[Episodes]) -> Sampler:
        other = copy.copy(self)  # which leaves out all that is cached
        (other.episodes,) = (episodes,) = stores
        if episodes.history is self.episodes.history:
            self._pass_cache_to(other)
        elif isinstance(self._anchor_choice, FlaggedSteps):
            other._anchor_choice = self._anchor_choice.read_again(episodes)  # noqa: SLF001
        other._lay_out()  # noqa: SLF001
        return other

    def _pass_cache_to(self, other: "WindowSampler") -> None:
        """Pass on what is cached of the episodes that both have, so that only new ones are read."""
        episodes, cached = other.episodes, vars(other)
        known = ((k, v) for k, v in self._attr_values.items() if k not in other._timelines)  # noqa: SLF001
        cached["_attr_values"] = {key: attr_values(episodes, key, values) for key, values in known}
        if self.ticks_per_second is not None:
            cached["_fps"] = attr_values(episodes, FPS, self._fps)
        if isinstance(self._anchor_choice, FlaggedSteps):
            cached["_anchor_choice"] = self._anchor_choice.with_episodes(episodes)
        if other.episode_counts() >= self.episode_counts():
            cached["_computed"] = ComputedFields(episodes, self._computed)

    def identity(self) -> bytes:
        windows = {name: window for name, window in self.windows.items() if not window.is_implied}
        stored = [name if name in self.episodes.fields else without_next(name) for name in windows]
        data = identity.of_data(self.episodes, self.anchors, stored)
        if latest := {name: w.field.shape[0] for name, w in windows.items() if w.is_latest}:
            data += identity.of_latest(latest)
        if isinstance(self._anchor_choice, FlaggedSteps):
            data += identity.of_flagged_steps(self._anchor_choice)
        if self._rate is not None:
            data += identity.of_rate(self._rate)
        return identity.of_windows(windows, self.align) + data

    @cached_property
    def anchors(self) -> Anchors:
        offsets = np.concatenate([window.offsets.reshape(-1) for window in self.windows.values()])
        reach = np.array([0, 0] if self.is_padded else [offsets.min(), offsets.max()])
        low, high = reach if self._rate is None else self._rate.steps(reach)[self._rate.fps_index].T
        if isinstance(self._anchor_choice, FlaggedSteps):
            return FlaggedAnchors(self.episodes, self._anchor_choice, -low, high)
        return Anchors(self.episodes, self._anchor_choice, -low, high)

    @cached_property
    def _computed(self) -> ComputedFields:
        return ComputedFields(self.episodes)

    @cached_property
    def _adders(self) -> dict[str, tuple[Callable[[Plan, FieldRequest], None], int | None]]:
        """For each field, the function that adds it to a plan, and the agent that it belongs to."""
        return {name: (self._adder(name), self._agent_of(name)) for name in self.windows}

    def _agent_of(self, name: str) -> int | None:
        """The agent whose leaving makes this field's mask false, if there is one."""
        return self._computed.owner_that_may_leave(name)

    def _adder(self, name: str) -> Callable[[Plan, FieldRequest], None]:
        if name in self.episodes.fields:
            return add_latest if self.windows[name].is_latest else add_stored
        if name == without_next(name):
            return partial(add_computed, computed=self._computed)
        strides = set(self._rate.steps_per_tick if self._rate else ()) or {Fraction(1)}
        if len(strides) > 1 or (stride := strides.pop()).denominator != 1:
            raise UsageError(
                f"{name!r} needs a tick of `rate` to be the same whole number of steps in every "
                f"episode. Choose such a rate, or ask for {without_next(name)!r} one offset later."
            )
        has_final = self.episodes.has_final(without_next(name))
        return partial(
            add_next, stride=int(stride), has_final=has_final if has_final.any() else None
        )

    @cached_property
    def _patterns(self) -> list[tuple[OffsetPattern, list[str]]]:
        """Each distinct pattern and its fields, which share their index arithmetic."""
        groups: dict[object, tuple[OffsetPattern, list[str]]] = {}
        for name, window in self.windows.items():
            pattern = self._pattern(window.offsets.reshape(-1))
            groups.setdefault(window.offsets.tobytes(), (pattern, []))[1].append(name)
        return list(groups.values())

    def _pattern(self, offsets: Array) -> OffsetPattern:
        is_right = self.align == "right"
        if self._rate is None or not len(steps := self._rate.steps(offsets)):
            return OffsetPattern(offsets, is_right)
        if (steps == steps[0]).all():
            return OffsetPattern(steps[0], is_right)
        return OffsetPattern(steps, is_right, self._rate.fps_index)

    @cached_property
    def _rate(self) -> Rate | None:
        return None if self.ticks_per_second is None else Rate(self.ticks_per_second, self._fps)

    @cached_property
    def _fps(self) -> list[Any]:
        try:
            return self.episodes.attr_values(FPS)
        except UsageError:  # no episode has it, and `Rate` says what to do about that
            return [None] * len(self.episodes.lengths)

    @cached_property
    def _attrs(self) -> dict[str, Array]:
        """The served attrs that do not change within an episode, with an entry per episode."""
        return {key: attr_array(values) for key, values in self._attr_values.items()}

    @cached_property
    def _attr_values(self) -> dict[str, list[Any]]:
        keys = (key for key in self._attr_keys if key not in self._timelines)
        return {key: attr_values(self.episodes, key) for key in keys}

    @cached_property
    def _timelines(self) -> dict[str, ChangingAttr]:
        """The attrs that change within an episode."""
        fields = self.episodes.fields
        keys = (key for key in self._attr_keys if key in TASKS or fields.get(key) == TEXT)
        return {key: line for key in keys if (line := self.episodes.timeline(key)).changes}
