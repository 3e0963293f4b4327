"""Which dimensions of a field go with which of its reference, by number or by name."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from epistore.core.errors import UsageError, suggest
from epistore.core.fields import Field

Dims = tuple[int | str, ...] | None
"""None stands for all."""


class Pair(NamedTuple):
    """A field's reference, and the dimensions of each, in matching order."""

    reference: str
    dims: Dims
    reference_dims: Dims
    """None stands for the same as `dims`."""

    @property
    def has_names(self) -> bool:
        return any(isinstance(d, str) for d in (*(self.dims or ()), *(self.reference_dims or ())))

    def numbered(self, name: str, fields: Mapping[str, Field]) -> "Pair":
        """With numbers for names. A name that both fields have may lie elsewhere in each."""
        own, other = fields[name].names or (), fields[self.reference].names or ()
        dims, reference_dims = _numbers(self.dims, name, own), self.reference_dims
        if self.dims is None and reference_dims is None:
            if own != other and sorted(own) == sorted(other):
                raise UsageError(
                    f"{name!r} and {self.reference!r} name the same dimensions in another order. "
                    f"Give dims={list(own)}, which pairs them by name."
                )
        elif reference_dims is None and set(other).intersection(self.dims or ()):
            reference_dims = self.dims
        return Pair(self.reference, dims, _numbers(reference_dims, self.reference, other))

    def indices(self, name: str, width: int, reference_width: int) -> tuple[list[int], list[int]]:
        """For arrays of these widths. The pair must have no names."""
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


def _numbers(dims: Dims, field: str, names: tuple[str, ...]) -> Dims:
    for dim in dims or ():
        if isinstance(dim, str) and names.count(dim) != 1:
            remedy = suggest(dim, names) if names and dim not in names else "Give numbers instead."
            raise UsageError(
                f"{field!r} has {names.count(dim) or 'no'} dimensions called {dim!r}. {remedy}"
            )
    return dims and tuple(names.index(dim) if isinstance(dim, str) else dim for dim in dims)
