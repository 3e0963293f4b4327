"""Windows of steps: index arithmetic on the whole batch, and one read per field."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from epistore.core.caching import cached_property
from epistore.core.errors import UsageError
from epistore.core.fields import COUNT, FLAG, MASKS, RESERVED, TASKS, TEXT, Field
from epistore.core.rows import Array, object_rows
from epistore.core.slots import Values, take
from epistore.sampling import identity
from epistore.sampling.anchors import Anchors, FlaggedAnchors, FlaggedSteps, Places, flagged_steps
from epistore.sampling.computed import attr_array, attr_values, computed_values
from epistore.sampling.episodes import Episodes, Timeline
from epistore.sampling.keys import is_observation, without_mask
from epistore.sampling.plan import Entry, Plan, StoredRows
from epistore.sampling.rate import FPS, Rate
from epistore.sampling.sampler import Draw, Sampler, served
from epistore.sampling.window_rows import Pattern, WindowRows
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
        self._chosen = anchors if isinstance(anchors, slice) else flagged_steps(episodes, anchors)
        self.ticks_per_second = rate
        self.is_padded = is_padded
        self.align = align
        self._attr_keys = tuple(dict.fromkeys(attrs))
        self._lay_out()

    def _lay_out(self) -> None:
        self.layout = {}
        for name, window in self.windows.items():
            offsets = window.offsets if self._stays_in_place(window.offsets) else None
            self.layout[name] = served(window.field, window.offsets.shape, offsets)
            self.layout[f"{MASKS}/{name}"] = served(FLAG, window.offsets.shape)
        self.layout |= {"episode": COUNT, "step": COUNT}
        for key in self._attr_keys:
            if key in self.layout or key in RESERVED:
                raise UsageError(f"the attr {key!r} cannot be served: a batch has its own {key!r}.")
            self.layout[key] = Field(self._attrs[key].dtype if key in self._attrs else TEXT.dtype)
        self._count = self.anchors.count

    def _stays_in_place(self, offsets: Array) -> bool:
        """Aligning right moves steps, unless all padding comes before them anyway."""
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

    def plan_at(self, places: Places) -> Plan:
        episodes, size = self.episodes, len(places.step)
        reads, writes = [], [Entry("episode", places.episode), Entry("step", places.step)]
        for pattern, names in self._patterns:
            rows = WindowRows(places, pattern)
            valid = rows.inside
            if episodes.has_masked_steps:
                valid = take(episodes.values(MASKS), rows.slots(edge=False))
            for name in names:
                window = self.windows[name]
                slots, shape = rows.slots(window.edge), (size, *window.offsets.shape)
                writes.append(Entry(f"{MASKS}/{name}", valid.reshape(shape)))
                if name in self._computed:
                    values = take(self._computed[name], slots)
                    if window.fill is not None:
                        values[~rows.inside] = window.fill
                    writes.append(Entry(name, values.reshape(shape)))
                else:
                    reads.append(Entry(name, StoredRows(episodes, name, slots, window.fill)))
        writes += [Entry(key, values[places.episode]) for key, values in self._attrs.items()]
        for key, timeline in self._timelines.items():
            texts = [text or "" for text in timeline.at(places.episode, places.step)]
            writes.append(Entry(key, object_rows(texts)))
        return Plan(size, self.layout, reads, writes)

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

    def over(self, stores: Sequence[Episodes]) -> Sampler:
        other = copy.copy(self)  # which leaves out all that is cached
        (other.episodes,) = (episodes,) = stores
        known = ((k, v) for k, v in self._attr_values.items() if k not in other._timelines)  # noqa: SLF001
        other._attr_values = {k: attr_values(episodes, k, v) for k, v in known}  # noqa: SLF001
        if self.ticks_per_second is not None:
            other._fps = attr_values(episodes, FPS, self._fps)  # noqa: SLF001
        if isinstance(self._chosen, FlaggedSteps):
            other._chosen = self._chosen.over(episodes)  # noqa: SLF001
        if "_computed" in vars(self) and other.sizes() >= self.sizes():
            earlier = self._computed.items()
            other._computed = {n: computed_values(episodes, n, known) for n, known in earlier}  # noqa: SLF001
        other._lay_out()  # noqa: SLF001
        return other

    def identity(self) -> bytes:
        windows = {name: window for name, window in self.windows.items() if not window.is_implied}
        data = identity.of_data(self.episodes, self.anchors, windows)
        if isinstance(self._chosen, FlaggedSteps):
            data += identity.of_flagged_steps(self._chosen)
        if self._rate is not None:
            data += identity.of_rate(self._rate)
        return identity.of_windows(windows, self.align) + data

    @cached_property
    def anchors(self) -> Anchors:
        offsets = np.concatenate([window.offsets.reshape(-1) for window in self.windows.values()])
        reach = np.array([0, 0] if self.is_padded else [offsets.min(), offsets.max()])
        low, high = reach if self._rate is None else self._rate.steps(reach)[self._rate.number_of].T
        if isinstance(self._chosen, FlaggedSteps):
            return FlaggedAnchors(self.episodes, self._chosen, -low, high)
        return Anchors(self.episodes, self._chosen, -low, high)

    @cached_property
    def _computed(self) -> dict[str, Values]:
        names = (name for name in self.windows if name not in self.episodes.fields)
        return {name: computed_values(self.episodes, name) for name in names}

    @cached_property
    def _patterns(self) -> list[tuple[Pattern, list[str]]]:
        """Fields with the same offsets share their index arithmetic."""
        groups: dict[object, tuple[Pattern, list[str]]] = {}
        for name, window in self.windows.items():
            pattern = self._pattern(window.offsets.reshape(-1))
            groups.setdefault(window.offsets.tobytes(), (pattern, []))[1].append(name)
        return list(groups.values())

    def _pattern(self, offsets: Array) -> Pattern:
        is_right = self.align == "right"
        if self._rate is None or not len(steps := self._rate.steps(offsets)):
            return Pattern(offsets, is_right)
        if (steps == steps[0]).all():
            return Pattern(steps[0], is_right)
        return Pattern(steps, is_right, self._rate.number_of)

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
        return {key: attr_array(values) for key, values in self._attr_values.items()}

    @cached_property
    def _attr_values(self) -> dict[str, list[Any]]:
        keys = (key for key in self._attr_keys if key not in self._timelines)
        return {key: attr_values(self.episodes, key) for key in keys}

    @cached_property
    def _timelines(self) -> dict[str, Timeline]:
        """The attrs that change within an episode."""
        fields = self.episodes.fields
        keys = (key for key in self._attr_keys if key in TASKS or fields.get(key) == TEXT)
        return {key: line for key in keys if (line := self.episodes.timeline(key)).changes}
