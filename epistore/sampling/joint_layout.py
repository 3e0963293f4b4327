"""For a mix: one layout for the samples of all sources, and where each one's values lie in it."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np

from epistore.core.errors import UsageError
from epistore.core.fields import FLAG, MASKS, Field, is_bfloat16
from epistore.core.indices import select_fields
from epistore.sampling.keys import DIMS, camera_keys, field_of, goal_names, without_mask
from epistore.sampling.placed import Placement
from epistore.sampling.sampler import Sampler


class JointLayout:
    """`fields` has each key of the mix, large enough for every source. Other differences raise."""

    def __init__(self, sources: Mapping[str, Sampler], pad_to: Mapping[str, int]) -> None:
        self._sources = sources
        keys = dict.fromkeys(key for source in sources.values() for key in source.layout)
        self._cameras = camera_keys(keys)
        self._widths = _widths(pad_to, list(keys))
        self._dims = {key: _lined_up(self._by_source(key)) for key in keys if self._has_width(key)}
        # A field is checked before its mask, so that a message names the field.
        joint = {
            key: self._joint_field(key) for key in sorted(keys, key=lambda k: k != without_mask(k))
        }
        self.fields = {key: joint[key] for key in keys}
        for key in filter(self._is_widened, keys):
            self.fields[f"{DIMS}/{key}"] = Field(FLAG.dtype, self.fields[key].shape[-1:])

    def placements(self, name: str) -> dict[str, Placement]:
        """Where a source's values go, for the keys that they do not fill as they are."""
        placements = {}
        for key, field in self._sources[name].layout.items():
            dims = self._dims.get(key, {}).get(name)
            if dims is not None or field.shape != self.fields[key].shape:
                placements[key] = Placement(self._first_steps(key)[name], dims)
        return placements

    def _by_source(self, key: str) -> dict[str, Field]:
        """A key's type in each source that has it."""
        return {name: s.layout[key] for name, s in self._sources.items() if key in s.layout}

    def _step_axes(self, key: str) -> int:
        """How many of a key's leading axes count steps, which only its mask tells."""
        masks = self._by_source(f"{MASKS}/{without_mask(key)}").values()
        return max((len(mask.shape) for mask in masks), default=0)

    def _first_steps(self, key: str) -> dict[str, int]:
        """Where each source's steps start in the mix's window, so that their anchors line up.

        If all of a source's steps come before its anchor, its last step stands for the anchor.
        """
        having = self._by_source(key := without_mask(key))
        if not self._step_axes(key) or len({field.shape[0] for field in having.values()}) == 1:
            return dict.fromkeys(having, 0)
        counts = {name: field.shape[0] for name, field in having.items()}
        anchors = {n: min(self._sources[n].steps_before(key), c - 1) for n, c in counts.items()}
        starts = {name: max(anchors.values()) - at for name, at in anchors.items()}
        if any(starts[name] + count > max(counts.values()) for name, count in counts.items()):
            raise UsageError(
                f"the anchors of {key!r} cannot line up: one source has the most steps before its "
                "anchor, and another the most after it. Give the sources the same offsets."
            )
        return starts

    def _has_width(self, key: str) -> bool:
        """Whether a key's last axis is that of a vector, which may be padded."""
        axes = min(len(field.shape) for field in self._by_source(key).values())
        return key not in self._cameras and key == without_mask(key) and axes > self._step_axes(key)

    def _is_widened(self, key: str) -> bool:
        widths = {field.shape[-1:] for field in self._by_source(key).values()}
        return key in self._widths or (self._has_width(key) and len(widths) > 1)

    def _joint_field(self, key: str) -> Field:
        """A key's type in the mix."""
        having = self._by_source(key)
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
        return Field(dtype, shape, names=self._names(key, shape), offsets=self._offsets(key))

    def _names(self, key: str, shape: tuple[int, ...]) -> tuple[str, ...] | None:
        """The names of a key's dimensions in the mix. None unless all sources agree on them."""
        found: set[tuple[int, str]] = set()
        for source, field in self._by_source(key).items():
            if not field.names:
                return None
            own = self._dims.get(key, {}).get(source, range(len(field.names)))
            found.update(zip(own, field.names, strict=True))
        dims, names = zip(*sorted(found), strict=True)
        return names if dims == tuple(range(shape[-1] if shape else 1)) else None

    def _offsets(self, key: str) -> tuple[int, ...] | None:
        """The offsets of a key's steps in the mix. None unless all sources agree on them."""
        offsets = {name: field.offsets or () for name, field in self._by_source(key).items()}
        if not all(offsets.values()):
            return None
        longest, starts = max(offsets.values(), key=len), self._first_steps(key)
        agree = all(longest[starts[name] :][: len(own)] == own for name, own in offsets.items())
        return longest if agree else None

    def _remedy(self, key: str, fields: list[Field], dtype: np.dtype[Any] | None) -> str | None:
        """Advice for a difference that padding and a wider dtype cannot bridge, or else None."""
        masks = {mask.shape for mask in self._by_source(f"{MASKS}/{without_mask(key)}").values()}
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


def _lined_up(fields: Mapping[str, Field]) -> dict[str, list[int]]:
    """For each source whose dimensions must move to meet those of the same names, where they go.

    The widest source, or the first of them, keeps its order. Another source's dimension of a new
    name keeps its number, unless one that moves needs that, and then takes the first that is free.
    """
    places: dict[str, int] = {}
    moved = {}
    for source, field in sorted(fields.items(), key=lambda item: -item[1].shape[-1]):
        names = field.names or ()
        distinct = {own: name for own, name in enumerate(names) if names.count(name) == 1}
        owners = {places[name]: own for own, name in distinct.items() if name in places}
        rest = [own for own in range(len(names)) if own not in owners.values()]
        for own in sorted(rest, key=owners.__contains__):
            free = (place for place in (own, *range(len(names))) if place not in owners)
            owners[next(free)] = own
        dims = sorted(owners, key=owners.__getitem__)
        places = {name: dims[own] for own, name in distinct.items()} | places
        if dims != list(range(len(names))):
            moved[source] = dims
    return moved


def _widths(pad_to: Mapping[str, int], keys: list[str]) -> dict[str, int]:
    """`pad_to` by key. The width of a field holds for its next value and its goals too."""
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
