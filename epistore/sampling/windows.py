"""Windows of steps: index arithmetic on the whole batch, then one gather per field."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from epistore.core.caching import cached_property
from epistore.core.errors import UsageError
from epistore.core.fields import COUNT, FLAG, MASKS, RESERVED, Field
from epistore.core.rows import Array
from epistore.core.slots import Read, Values, all_or
from epistore.sampling import identity
from epistore.sampling.anchors import Anchors, FlaggedAnchors, FlaggedSteps, Places, flagged_steps
from epistore.sampling.computed import attr_array, attr_values, values_of
from epistore.sampling.episodes import Episodes
from epistore.sampling.keys import observations_among
from epistore.sampling.rate import FPS, Rate
from epistore.sampling.sampler import Batch, Draw, Need, Sampler, served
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
        self._ticks_per_second = rate
        self._is_padded = is_padded
        self._align = align
        self._attr_keys = tuple(attrs)
        self._lay_out()

    def _lay_out(self) -> None:
        self.layout = {}
        for name, window in self.windows.items():
            self.layout[name] = served(window.field, window.offsets.shape)
            self.layout[f"{MASKS}/{name}"] = served(FLAG, window.offsets.shape)
        self.layout |= {"episode": COUNT, "step": COUNT}
        for key, values in self._attrs.items():
            if key in self.layout or key in RESERVED:
                raise UsageError(f"the attr {key!r} cannot be served: a batch has its own {key!r}.")
            self.layout[key] = Field(values.dtype)
        self._count = self.anchors.count

    def __len__(self) -> int:
        return self._count

    @property
    def observed(self) -> list[str]:
        """What a goal is made of: the window's observations and frames, or else the store's."""
        stored = self.episodes.fields
        return observations_among(
            {n: w.field for n, w in self.windows.items()}
        ) or observations_among(stored)

    def fill(self, draw: Draw, out: Batch, at: Array | None = None) -> None:
        self.fill_located(self.anchors.locate(draw.indices), draw, out, at)

    def fill_located(self, places: Places, draw: Draw, out: Batch, at: Array | None) -> None:
        target = all_or(at)
        for pattern, names in self._patterns:
            rows = WindowRows(places, pattern)
            valid = rows.inside
            if self.episodes.has_masked_steps:
                valid = np.empty_like(valid)
                self.episodes.values(MASKS).gather(Read(rows.slots(edge=False), valid))
            for name in names:
                if name in out:
                    self._fill_field(name, draw.through(self.values[name]), rows, out[name], at)
                masks = out[f"{MASKS}/{name}"]
                masks[target] = valid.reshape(-1, *masks.shape[1:])
        out["episode"][target] = places.episode
        out["step"][target] = places.step
        for key, values in self._attrs.items():
            out[key][target] = values[places.episode]

    def _fill_field(
        self, name: str, values: Values, rows: WindowRows, out: Array, at: Array | None
    ) -> None:
        window = self.windows[name]
        if window.offsets.ndim > 1:
            out = out.reshape(len(out), window.offsets.size, *out.shape[1 + window.offsets.ndim :])
        values.gather(Read(rows.slots(window.edge), out, at))
        if window.fill is not None and rows.has_padding:
            out[rows.padding(at)] = window.fill

    def needs(self, draw: Draw) -> Iterator[Need]:
        places = self.anchors.locate(draw.indices)
        for pattern, names in self._patterns:
            rows = WindowRows(places, pattern)
            yield from (Need(self.values[n], rows.slots(self.windows[n].edge)) for n in names)

    def episode_ends(self) -> Array:
        return self.anchors.ends

    def steps_before(self, key: str) -> int:
        if (window := self.windows.get(key)) is None:
            return 0
        return window.offsets.size if self._align == "right" else int((window.offsets < 0).sum())

    def stores(self) -> list[Episodes]:
        return [self.episodes]

    def over(self, stores: Sequence[Episodes]) -> Sampler:
        other = copy.copy(self)  # which leaves out all that is cached
        (other.episodes,) = (episodes,) = stores
        other._attr_values = {k: attr_values(episodes, k, v) for k, v in self._attr_values.items()}  # noqa: SLF001
        if self._ticks_per_second is not None:
            other._fps = attr_values(episodes, FPS, self._fps)  # noqa: SLF001
        if isinstance(self._chosen, FlaggedSteps):
            other._chosen = self._chosen.over(episodes)  # noqa: SLF001
        if "values" in vars(self) and other.sizes() >= self.sizes():
            other.values = {n: values_of(episodes, n, known) for n, known in self.values.items()}
        other._lay_out()  # noqa: SLF001
        return other

    def identity(self) -> bytes:
        data = identity.of_data(self.episodes, self.anchors, self.windows)
        if isinstance(self._chosen, FlaggedSteps):
            data += identity.of_flagged_steps(self._chosen)
        if self._rate is not None:
            data += identity.of_rate(self._rate)
        return identity.of_windows(self.windows, self._align) + data

    @cached_property
    def anchors(self) -> Anchors:
        offsets = np.concatenate([window.offsets.reshape(-1) for window in self.windows.values()])
        reach = np.array([0, 0] if self._is_padded else [offsets.min(), offsets.max()])
        low, high = reach if self._rate is None else self._rate.steps(reach)[self._rate.number_of].T
        if isinstance(self._chosen, FlaggedSteps):
            return FlaggedAnchors(self.episodes, self._chosen, -low, high)
        return Anchors(self.episodes, self._chosen, -low, high)

    @cached_property
    def values(self) -> dict[str, Values]:
        return {name: values_of(self.episodes, name) for name in self.windows}

    @cached_property
    def _patterns(self) -> list[tuple[Pattern, list[str]]]:
        """Fields with the same offsets share their index arithmetic."""
        groups: dict[object, tuple[Pattern, list[str]]] = {}
        for name, window in self.windows.items():
            pattern = self._pattern(window.offsets.reshape(-1))
            groups.setdefault(window.offsets.tobytes(), (pattern, []))[1].append(name)
        return list(groups.values())

    def _pattern(self, offsets: Array) -> Pattern:
        is_right = self._align == "right"
        if self._rate is None or not len(steps := self._rate.steps(offsets)):
            return Pattern(offsets, is_right)
        if (steps == steps[0]).all():
            return Pattern(steps[0], is_right)
        return Pattern(steps, is_right, self._rate.number_of)

    @cached_property
    def _rate(self) -> Rate | None:
        return None if self._ticks_per_second is None else Rate(self._ticks_per_second, self._fps)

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
        return {key: attr_values(self.episodes, key) for key in self._attr_keys}
