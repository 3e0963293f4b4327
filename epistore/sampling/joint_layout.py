"""One layout for the samples of unlike sources, and where each source's values lie in it."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from epistore.core.errors import UsageError
from epistore.core.fields import FLAG, MASKS, Field, is_bfloat16
from epistore.core.indices import select_fields
from epistore.core.rows import Array
from epistore.sampling.keys import DIMS, camera_keys, field_of, goal_names, without_mask
from epistore.sampling.sampler import Sampler

Index = tuple[Any, ...]


class Placement(NamedTuple):
    """Of a source's key that is smaller than the mix's. Each index leaves out the samples' axis."""

    own: Index
    padding: list[Index]


class JointLayout:
    def __init__(self, sources: Mapping[str, Sampler], pad_to: Mapping[str, int]) -> None:
        self._sources = sources
        keys = dict.fromkeys(key for source in sources.values() for key in source.layout)
        self._cameras = camera_keys(keys)
        self._widths = _widths(pad_to, list(keys))
        # A field is checked before its mask, so that a message names the field.
        joint = {key: self._joint(key) for key in sorted(keys, key=lambda k: k != without_mask(k))}
        self.fields = {key: joint[key] for key in keys}
        self.widened = [key for key in keys if self._is_widened(key)]
        """The keys that get a mask of their dimensions."""
        for key in self.widened:
            self.fields[f"{DIMS}/{key}"] = Field(FLAG.dtype, self.fields[key].shape[-1:])

    def placements(self, source: Sampler) -> dict[str, Placement]:
        """Steps are padded on either side, so that the anchors of all sources line up."""
        placements = {}
        for key, field in source.layout.items():
            if field.shape == (shape := self.fields[key].shape):
                continue
            own, padding = [], list[Index]()
            for axis, (size, full) in enumerate(zip(field.shape, shape, strict=True)):
                is_padded_steps = axis < self._step_axes(key) and size < full
                start = self._first_steps(key)[source] if is_padded_steps else 0
                own.append(slice(start, start + size))
                sides = (slice(0, start), slice(start + size, full))
                padding += [(*[slice(None)] * axis, s) for s in sides if s.start < s.stop]
            placements[key] = Placement(tuple(own), padding)
        return placements

    def dims_masks(self, source: Sampler) -> dict[str, Array]:
        return {
            f"{DIMS}/{key}": np.arange(self.fields[key].shape[-1]) < source.layout[key].shape[-1]
            for key in self.widened
        }

    def _having(self, key: str) -> dict[str, Field]:
        return {name: s.layout[key] for name, s in self._sources.items() if key in s.layout}

    def _step_axes(self, key: str) -> int:
        """Only a mask tells which axes are steps."""
        masks = self._having(f"{MASKS}/{without_mask(key)}").values()
        return max((len(mask.shape) for mask in masks), default=0)

    def _first_steps(self, key: str) -> dict[Sampler, int]:
        """Where each source's steps start. Without an anchor, the latest step stands for it."""
        key = without_mask(key)
        counts = {self._sources[name]: f.shape[0] for name, f in self._having(key).items()}
        anchors = {source: min(source.steps_before(key), n - 1) for source, n in counts.items()}
        starts = {source: max(anchors.values()) - at for source, at in anchors.items()}
        if any(starts[source] + n > max(counts.values()) for source, n in counts.items()):
            raise UsageError(
                f"the anchors of {key!r} cannot line up: one source has the most steps before its "
                "anchor, and another the most after it. Give the sources the same offsets."
            )
        return starts

    def _has_width(self, key: str) -> bool:
        axes = min(len(field.shape) for field in self._having(key).values())
        return key not in self._cameras and key == without_mask(key) and axes > self._step_axes(key)

    def _is_widened(self, key: str) -> bool:
        widths = {field.shape[-1:] for field in self._having(key).values()}
        return key in self._widths or (self._has_width(key) and len(widths) > 1)

    def _joint(self, key: str) -> Field:
        having = self._having(key)
        lacking = [name for name in self._sources if name not in having]
        if lacking and key not in self._cameras:
            raise UsageError(
                f"{key!r} is in the source {next(iter(having))!r} but not in {lacking[0]!r}, and "
                "only cameras may be absent. Choose the same `fields` for each source, or give "
                "them one name with `rename`."
            )
        fields = list(having.values())
        dtype = _promoted([field.dtype for field in fields])
        if remedy := self._remedy(key, fields, dtype):
            found = ", ".join(f"{field} in {name!r}" for name, field in having.items())
            raise UsageError(f"{key!r} is {found}. {remedy}, or leave the field out.")
        shape = tuple(map(max, zip(*(field.shape for field in fields), strict=True)))
        if (width := self._widths.get(key)) is not None:
            if not self._has_width(key) or width < shape[-1]:
                raise UsageError(
                    f"pad_to cannot make {key!r} {width} wide: it pads vectors and never cuts "
                    f"them, and the field is {Field(fields[0].dtype, shape)}."
                )
            shape = (*shape[:-1], width)
        assert dtype is not None
        names = {field.names for field in fields}
        return Field(dtype, shape, names=names.pop() if len(names) == 1 else None)

    def _remedy(self, key: str, fields: list[Field], dtype: np.dtype[Any] | None) -> str | None:
        """What to do about a difference that padding and promotion cannot bridge."""
        masks = {mask.shape for mask in self._having(f"{MASKS}/{without_mask(key)}").values()}
        steps, is_camera = self._step_axes(key), key in self._cameras
        if len(masks) > 1 and any(len(shape) != 1 for shape in masks):
            return "Give the sources the same offsets"
        if dtype is None or (is_camera and len({field.dtype for field in fields}) > 1):
            return "No dtype serves both without loss. Convert it to one dtype with `map`"
        fixed = slice(steps, -1 if self._has_width(key) else None)
        if len({(len(field.shape), field.shape[fixed]) for field in fields}) == 1:
            return None
        if is_camera:
            return "Give the frames one size, with resize= on the windows or --resize at ingest"
        return "Only the number of steps and the last axis may differ. Reshape it with `map`"


def _widths(pad_to: Mapping[str, int], keys: list[str]) -> dict[str, int]:
    """The width of a field holds for its next value and its goals too."""
    if not isinstance(pad_to, Mapping) or not all(isinstance(w, Integral) for w in pad_to.values()):
        raise UsageError(f'pad_to takes a dict of widths, such as {{"actions": 32}}, not {pad_to}.')
    goals, keys = goal_names(keys), [key for key in keys if key == without_mask(key)]
    named = {name: int(w) for pattern, w in pad_to.items() for name in select_fields(pattern, keys)}
    return {key: named[name] for key in keys if (name := field_of(key, goals)) in named} | named


def _promoted(dtypes: list[np.dtype[Any]]) -> np.dtype[Any] | None:
    """The smallest dtype that holds every value of each, if there is one."""
    if len(set(dtypes)) == 1:
        return dtypes[0]
    promoted = np.result_type(*(np.float32 if is_bfloat16(dtype) else dtype for dtype in dtypes))
    # NumPy counts float64 as safe for integers of 64 bits, although it holds only 53.
    is_rounded = promoted.kind in "fc" and any(d.kind in "iu" and d.itemsize == 8 for d in dtypes)
    return None if is_rounded or promoted.hasobject else promoted
