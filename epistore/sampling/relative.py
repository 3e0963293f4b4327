"""Actions relative to the robot's state, in training and on the robot."""

import copy
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from epistore.core.errors import UnknownFieldError, UsageError, suggest
from epistore.core.fields import MASKS, Field
from epistore.core.rows import Array, to_numpy
from epistore.sampling import rotations
from epistore.sampling.dimensions import ReferencePair, WindowStep, anchor_step, as_dims
from epistore.sampling.keys import DIMS
from epistore.sampling.saving import JsonSavable

_ABSOLUTE = "absolute"
# Logged quaternions are rounded, but one that is further than this from length 1 is something else.
_UNIT_TOLERANCE = 0.05


class Relative(JsonSavable):
    """Makes every step of a field relative to a reference field's step at the window's anchor.

    Give it to `Windows.map` before any `Normalizer`, or call it with a batch. A reference without
    the offset 0 gives its last step before the anchor, and never a later one. Padding is moved like
    any value. Tensors are computed on the host, without gradients.

    Args:
        fields: For each field, the name of its reference.
        dims: The dimensions to make relative, as numbers or names. By default all. The others, such
            as a gripper, stay absolute.
        reference_dims: The reference's dimensions, if they lie elsewhere. By default those of the
            same names, or of the same numbers if either field has no names.
        pose: By default the reference is subtracted. With the form of a rotation, `dims` are one or
            more poses, each 3 of position and then the rotation, and become `inverse(reference) @
            pose`. The forms are `"quaternion_xyzw"`, `"quaternion_wxyz"`, `"rotation_vector"`,
            `"rotation_6d"`, and Euler angles with SciPy's axes, such as `"euler_xyz"` or
            `"euler_ZYX"`.

    Examples:
        >>> relative = epistore.Relative({"actions": "observations"}, dims=[0, 1])
        >>> windows = store.windows({"observations": [0], "actions": 16})
        >>> before, after = windows[0], windows.map(relative)[0]
        >>> np.allclose(after["actions"], before["actions"] - before["observations"][0, :2])
        True
    """

    def __init__(
        self,
        fields: Mapping[str, str],
        dims: Iterable[int | str] | None = None,
        *,
        reference_dims: Iterable[int | str] | None = None,
        pose: str | None = None,
    ) -> None:
        is_dict = isinstance(fields, Mapping) and fields
        if not is_dict or not all(isinstance(name, str) for name in (*fields, *fields.values())):
            raise UsageError('Relative takes a dict, such as {"actions": "observations/state"}.')
        if pose is not None and pose not in rotations.FORMS:
            raise UsageError(f"there is no pose {pose!r}. {suggest(str(pose), rotations.FORMS)}")
        chosen = as_dims(dims), as_dims(reference_dims)
        self._pairs = {
            name: ReferencePair(reference, *chosen) for name, reference in fields.items()
        }
        self._pose = pose
        self._resolved: list[dict[str, ReferencePair]] = []
        """The distinct results of `for_fields`. If there is just one, this object uses it."""
        self._is_for_windows = False
        """Whether its references have had an axis of steps, as in windows and not transitions."""

    def for_fields(self, fields: Mapping[str, Field]) -> Self:
        """A copy for one robot, in which the dimensions and the anchor's step are looked up.

        Mapping does this by itself. Call it if the Relative was never mapped, or was mapped over
        several robots whose dimensions or anchors lie in different places.

        Args:
            fields: That robot's `windows.fields`. `store.fields` will do, unless the windows
                renamed them.

        Examples:
            >>> windows = store.windows({"observations": [0, 1], "actions": 16})
            >>> relative = epistore.Relative({"actions": "observations"}, dims=[0, 1])
            >>> batch = {"observations": [[[1, 1], [5, 5]]], "actions": [[[3, 3]]]}
            >>> relative.for_fields(windows.fields)(batch)["actions"].tolist()  # from offset 0
            [[[2.0, 2.0]]]
        """
        for name in self:
            if name not in fields:
                raise UnknownFieldError(
                    f"there is no field {name!r}. {suggest(name, fields)} "
                    "After `rename`, the fields to give are the `fields` of the renamed windows."
                )
        pairs = {
            name: pair.numbered(name, fields)._replace(step=self._step_in(fields, name))
            for name, pair in self._pairs.items()
        }
        masks = (fields.get(f"{MASKS}/{pair.reference}") for pair in pairs.values())
        is_for_windows = any(mask is not None and mask.shape != () for mask in masks)
        self._is_for_windows |= is_for_windows
        if pairs not in self._resolved:
            self._resolved.append(pairs)
        resolved = copy.copy(self)
        vars(resolved).update(_pairs=pairs, _resolved=[], _is_for_windows=is_for_windows)
        return resolved

    def __iter__(self) -> Iterator[str]:
        """The names of its fields and their references."""
        return iter([*self._pairs, *(pair.reference for pair in self._pairs.values())])

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """A new dict. Where a reference step is not real, the field's mask becomes false.

        A reference that is itself made relative leaves that step in "absolute/<reference>".
        """
        pairs, changed = self._pairs_in(batch), dict(batch)
        for name, pair in pairs.items():
            axes = self._sample_axes(batch, name, pair.reference)
            origin = _reference_step(to_numpy(batch[pair.reference]), axes, pair)
            is_real = np.ones(origin.shape[:-1], bool)
            if (mask := batch.get(f"{MASKS}/{pair.reference}")) is not None:
                is_real = _reference_step(to_numpy(mask)[..., None], axes, pair)[..., 0]
                if (own := batch.get(f"{MASKS}/{name}")) is not None:
                    spread = is_real.reshape(is_real.shape + (1,) * (np.ndim(own) - axes))
                    changed[f"{MASKS}/{name}"] = _like(own, to_numpy(own) & spread)
            changed[name] = self._converted(batch, name, pair, origin, is_real)
            if pair.reference in pairs:
                changed[f"{_ABSOLUTE}/{pair.reference}"] = _like(batch[pair.reference], origin)
        return changed

    def invert(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """A new dict in which the fields are absolute again.

        A rotation comes back as the same one, but may have the other sign of its quaternion, or
        other Euler angles.

        Args:
            batch: The relative fields and their references, all in their own units, so with any
                `Normalizer` undone.

        Examples:
            >>> relative = epistore.Relative({"actions": "state"})
            >>> batch = {"state": np.array([10.0, 20.0]), "actions": np.array([[1.0, 2.0]])}
            >>> relative.invert(batch)["actions"].tolist()
            [[11.0, 22.0]]
        """
        pairs, changed = self._pairs_in(batch), dict(batch)
        references = {pair.reference for pair in pairs.values()}
        for name, pair in pairs.items():
            if (key := f"{_ABSOLUTE}/{pair.reference}") in batch:
                origin = to_numpy(batch[key])
                changed.pop(key, None)
            else:
                axes = self._sample_axes(batch, name, pair.reference)
                origin = _reference_step(to_numpy(batch[pair.reference]), axes, pair)
            if name not in references or f"{_ABSOLUTE}/{name}" in batch:
                changed[name] = self._converted(batch, name, pair, origin, None)
        return changed

    @classmethod
    def _from_json(cls, saved: Mapping[str, Any]) -> Self:
        pairs = {
            name: ReferencePair(
                pair["reference"],
                as_dims(pair["dims"]),
                as_dims(pair["reference_dims"]),
                WindowStep(*pair["step"]) if pair.get("step") else None,
            )
            for name, pair in saved["fields"].items()
        }
        loaded = cls({name: pair.reference for name, pair in pairs.items()}, pose=saved["pose"])
        loaded._pairs, loaded._is_for_windows = pairs, saved["windows"]
        return loaded

    def _to_json(self) -> dict[str, Any]:
        fields = {name: pair._asdict() for name, pair in self._resolved_pairs().items()}
        return {"fields": fields, "pose": self._pose, "windows": self._is_for_windows}

    def _step_in(self, fields: Mapping[str, Field], name: str) -> WindowStep | None:
        """Which step of the reference of `name` is the anchor's, in samples with these fields."""
        reference = self._pairs[name].reference
        if "step" in fields:
            return anchor_step(reference, fields[reference])
        # These are a store's fields, which have no offsets. So the step stays as it was mapped.
        steps = {pairs[name].step for pairs in self._resolved or [self._pairs]}
        if len(steps) > 1:
            raise UsageError(
                f"the anchor is another step of {reference!r} in each source. "
                "Give for_fields the `fields` of the windows in question."
            )
        return steps.pop()

    def _resolved_pairs(self) -> dict[str, ReferencePair]:
        """The pairs with numbers for dimensions. Raises if those are unknown or ambiguous."""
        if len(self._resolved) == 1:
            return self._resolved[0]
        if not self._resolved and not any(pair.has_names for pair in self._pairs.values()):
            return self._pairs
        cause = "lie elsewhere in each source" if self._resolved else "are not known yet"
        raise UsageError(
            f"the dimensions or the step that this Relative takes {cause}. "
            "Use relative.for_fields(windows.fields), with the windows of the robot in question."
        )

    def _pairs_in(self, batch: Mapping[str, Any]) -> dict[str, ReferencePair]:
        """The pairs whose field the batch has. A next action pairs with the next observation."""
        if not isinstance(batch, Mapping):
            raise UsageError('a Relative takes a dict, such as {"actions": ..., "state": ...}.')
        own = self._resolved_pairs()
        following = {
            f"next/{name}": pair._replace(reference=f"next/{pair.reference}")
            for name, pair in own.items()
            if f"next/{name}" in batch and name != pair.reference
        }
        pairs = {name: pair for name, pair in (following | own).items() if name in batch}
        if not pairs:
            raise UnknownFieldError(f"{list(batch)} has none of the fields {list(own)}.")
        for name, (reference, *_) in pairs.items():
            if reference not in batch and f"{_ABSOLUTE}/{reference}" not in batch:
                raise UnknownFieldError(f"{name!r} is relative to {reference!r}, which is absent.")
        return pairs

    def _sample_axes(self, batch: Mapping[str, Any], name: str, reference: str) -> int:
        """How many axes count samples: 1 in a batch, and 0 in a single sample."""
        if "step" in batch:
            return int(np.ndim(batch["step"]))
        own, other = np.shape(batch[name]), np.shape(batch[reference])
        if len(own) != 2 or len(other) != 2:
            return int(min(len(own), len(other)) > 1)
        if own[0] == other[0] > 1 and self._is_for_windows:
            raise UsageError(
                f"{name!r} and {reference!r} both have {own[0]} rows, which may be samples or "
                "steps. Give both the axes (samples, steps, dimensions)."
            )
        return int(own[0] == other[0])

    def _converted(
        self,
        batch: Mapping[str, Any],
        name: str,
        pair: ReferencePair,
        origin: Array,
        is_real: Array | None,
    ) -> Any:
        """A field made relative to `origin`, or absolute again if `is_real` is None.

        `is_real` says which samples' origins are real steps, and so must be valid rotations.
        """
        values, samples = to_numpy(batch[name]), origin.shape[:-1]
        has_no_width = np.shape(batch.get(f"{MASKS}/{name}", True)) == values.shape
        if has_no_width or values.shape[:-1][: len(samples)] != samples:
            raise UsageError(
                f"{name!r} has the shape {values.shape}, and {pair.reference!r} has "
                f"{origin.shape} without its steps. Both must be vectors, of the same samples."
            )
        own, other = pair.indices(name, values.shape[-1], origin.shape[-1])
        self._refuse_padding(batch, name, pair.reference, own, other)
        moved: Array = values.astype(np.float64 if values.dtype == np.float64 else np.float32)
        origin = origin[..., other]
        spread = origin.reshape(*samples, *(1,) * (values.ndim - origin.ndim), len(other))
        chosen = slice(own[0], own[-1] + 1) if own == list(range(own[0], own[-1] + 1)) else own
        if self._pose is not None:
            form = rotations.FORMS[self._pose]
            poses, origins = (_as_poses(name, v, form) for v in (values[..., chosen], spread))
            if is_real is not None and form.width == 4:
                _check_quaternions(pair.reference, origins[is_real][..., 3:])
            poses = _converted_poses(poses, origins, form, is_back=is_real is None)
            moved[..., chosen] = poses.reshape(*values.shape[:-1], len(own))
        elif is_real is None:
            moved[..., chosen] += spread
        else:
            moved[..., chosen] -= spread
        return _like(batch[name], moved)

    def _refuse_padding(
        self, batch: Mapping[str, Any], name: str, reference: str, own: list[int], other: list[int]
    ) -> None:
        """Raise if a mix has padded only one of two paired dimensions, or a part of a pose."""
        masks = [(batch.get(f"{DIMS}/{name}"), own), (batch.get(f"{DIMS}/{reference}"), other)]
        if any(mask is not None for mask, _ in masks):
            a, b = (True if mask is None else to_numpy(mask)[..., dims] for mask, dims in masks)
            if not np.all(a == b if self._pose is None else a & b):
                raise UsageError(
                    f"some of these dimensions of {name!r} or {reference!r} are a mix's padding. "
                    "Map the Relative over each source, before the mix."
                )


def _reference_step(values: Array, sample_axes: int, pair: ReferencePair) -> Array:
    """The reference's step at the anchor, from a whole window of it or from that step alone."""
    count = math.prod(values.shape[sample_axes:-1])
    if pair.step is not None and count not in (1, pair.step.total):
        raise UsageError(
            f"{pair.reference!r} has {count} steps. Give the {pair.step.total} of a window, or "
            "only the one at its anchor."
        )
    steps = values.reshape(*values.shape[:sample_axes], count, *values.shape[sample_axes:][-1:])
    number = -1 if pair.step is None or count == 1 else pair.step.number
    step: Array = steps[..., number, :]
    return step


def _as_poses(name: str, values: Array, form: rotations.RotationForm) -> Array:
    count, rest = divmod(values.shape[-1], 3 + form.width)
    if rest:
        raise UsageError(
            f"a pose has 3 dimensions of position and then {form.width} of rotation, and "
            f"{values.shape[-1]} of {name!r} are chosen. Choose whole poses with dims=."
        )
    return values.astype(np.float64).reshape(*values.shape[:-1], count, 3 + form.width)


def _check_quaternions(name: str, quaternions: Array) -> None:
    lengths = np.linalg.norm(quaternions, axis=-1)
    for length in lengths[abs(lengths - 1) > _UNIT_TOLERANCE]:
        raise UsageError(
            f"{name!r} has a quaternion of length {length:.3g}, not 1. Check that dims= gives the "
            "position and then the rotation, and that the values are not normalised yet."
        )


def _converted_poses(
    poses: Array, origins: Array, form: rotations.RotationForm, is_back: bool
) -> Array:
    """`inverse(origin) @ pose`, or with `is_back`, `origin @ pose`."""
    rotation, turn = form.to_quaternion(poses[..., 3:]), form.to_quaternion(origins[..., 3:])
    if is_back:
        position = rotations.rotate(turn, poses[..., :3]) + origins[..., :3]
        rotation = rotations.multiply(turn, rotation)
    else:
        turn = rotations.inverse(turn)
        position = rotations.rotate(turn, poses[..., :3] - origins[..., :3])
        # A log may flip a quaternion's sign at any step, which a policy should not learn.
        rotation = rotations.shorter_way(rotations.multiply(turn, rotation))
    return np.concatenate([position, form.from_quaternion(rotation)], axis=-1)


def _like(original: Any, values: Array) -> Any:
    """The values as a tensor on the original's device if that is a tensor, and else as they are."""
    if not hasattr(original, "new_tensor"):
        return values
    import torch  # whoever gave a tensor has imported it

    return torch.tensor(values, device=original.device)
