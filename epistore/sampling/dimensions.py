"""For `Relative`: which step of the reference it takes, and which dimensions go with which."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from epistore.core.errors import UsageError, some_of, suggest
from epistore.core.fields import Field

Dims = tuple[int | str, ...] | None
"""Dimensions by number or by name. None stands for all."""
Names = tuple[str, ...]


class WindowStep(NamedTuple):
    """The step `number` of a window that has `total` steps."""

    number: int
    total: int


class ReferencePair(NamedTuple):
    """A field's reference, and the dimensions of each, in matching order."""

    reference: str
    dims: Dims
    reference_dims: Dims
    """None stands for the same as `dims`."""
    step: WindowStep | None = None
    """Which of the reference's steps is subtracted. None stands for the last."""

    @property
    def has_names(self) -> bool:
        return any(isinstance(d, str) for d in (*(self.dims or ()), *(self.reference_dims or ())))

    def numbered(self, name: str, fields: Mapping[str, Field]) -> "ReferencePair":
        """This pair for the field `name`, with numbers in place of the names of dimensions.

        A name that both fields have may lie elsewhere in each.
        """
        own, other = fields[name].names or (), fields[self.reference].names or ()
        dims = _numbers(self.dims, name, own)
        if self.reference_dims is not None or not (own and other):
            reference_dims = _numbers(self.reference_dims, self.reference, other)
            return self._replace(dims=dims, reference_dims=reference_dims)
        if dims is None and own != other and sorted(own) == sorted(other):
            raise UsageError(
                f"{name!r} and {self.reference!r} name the same dimensions in another order. "
                f"Give dims={list(own)}, which pairs them by name."
            )
        # Numbers count the field's own dimensions, so they may lie beyond a narrower reference.
        width = len(other if dims is None else own)
        chosen, _ = self._replace(dims=dims).indices(name, len(own), width)
        matches = tuple(self._same_name_in_reference(name, own, other, dim) for dim in chosen)
        return self._replace(
            dims=dims, reference_dims=None if matches == tuple(chosen) else matches
        )

    def _same_name_in_reference(self, name: str, own: Names, other: Names, dim: int) -> int:
        """The dimension of the reference that has the same name as the field's dimension `dim`."""
        if other[dim : dim + 1] == (own[dim],):
            return dim
        if own.count(own[dim]) == other.count(own[dim]) == 1:
            return other.index(own[dim])
        raise UsageError(
            f"dimension {dim} of {name!r} has the name {own[dim]!r}, and that does not pick one of "
            f"{self.reference!r}, whose names are {some_of(other, 20)}. Say which go together, "
            "with dims= and reference_dims=."
        )

    def indices(self, name: str, width: int, reference_width: int) -> tuple[list[int], list[int]]:
        """The chosen dimensions of the field and of the reference, for arrays of these widths.

        The pair must be `numbered` already.
        """
        own = range(width) if self.dims is None else self.dims
        other = self.reference_dims or self.dims or range(reference_width)
        if len(own) != len(other):
            raise UsageError(
                f"{len(own)} dimensions of {name!r} do not pair with {len(other)} of "
                f"{self.reference!r}. Choose as many of each, with dims= and reference_dims=."
            )
        for field, dims, size in ((name, own, width), (self.reference, other, reference_width)):
            if max(map(int, dims), default=0) >= size:
                raise UsageError(f"{field!r} has {size} dimensions, so none is {max(dims)}.")
        return list(map(int, own)), list(map(int, other))


def anchor_step(name: str, field: Field) -> WindowStep | None:
    """Which step of a served reference is at the anchor, or else the last one before the anchor.

    None if that is the window's last step.
    """
    count = math.prod(field.shape[:-1])
    if field.offsets is None and count == 1:
        return None
    if field.offsets is None:
        raise UsageError(
            f"{name!r} is {field}, and it is not known which of its {count} rows is the anchor's. "
            "Give the reference one vector a step, and offsets that end at 0. Map the Relative "
            "before a mix, and before a function that picks steps."
        )
    if len(field.offsets) != count:
        raise UsageError(
            f"{name!r} is {field} for {len(field.offsets)} steps, and the steps of a reference "
            "must be vectors. Reshape it with `map`."
        )
    earlier = [(offset, number) for number, offset in enumerate(field.offsets) if offset <= 0]
    if not earlier:
        raise UsageError(
            f"every step of {name!r} in these windows comes after the anchor, so a robot could "
            "not know it. Give the reference the offset 0."
        )
    _, number = max(earlier)
    return None if number == len(field.offsets) - 1 else WindowStep(number, count)


def as_dims(values: Iterable[Any] | None) -> Dims:
    if values is None:
        return None
    dims = tuple(values) if isinstance(values, Iterable) and not isinstance(values, str) else ()
    is_valid = all(
        isinstance(dim, str)
        or (isinstance(dim, int | np.integer) and type(dim) is not bool and dim >= 0)
        for dim in dims
    )
    if not dims or not is_valid or len(set(dims)) < len(dims):
        raise UsageError(
            f"dims is a list of distinct names, or of numbers from 0, such as range(6), "
            f"not {values!r}."
        )
    return tuple(str(dim) if isinstance(dim, str) else int(dim) for dim in dims)


def _numbers(dims: Dims, field: str, names: Names) -> Dims:
    for dim in dims or ():
        if isinstance(dim, str) and names.count(dim) != 1:
            remedy = suggest(dim, names) if names and dim not in names else "Give numbers instead."
            raise UsageError(
                f"{field!r} has {names.count(dim) or 'no'} dimensions called {dim!r}. {remedy}"
            )
    return dims and tuple(names.index(dim) if isinstance(dim, str) else dim for dim in dims)
