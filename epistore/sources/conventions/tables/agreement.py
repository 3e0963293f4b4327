"""What is decided for many tables at once, so that all of their episodes have the same fields."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from epistore.core.errors import SourceError, some_of
from epistore.sources.containers.arrays import BadArray, converted
from epistore.sources.conventions.columns import is_core
from epistore.sources.conventions.series import Series, wanted
from epistore.sources.conventions.tables.options import AmbiguousError
from epistore.sources.conventions.tables.table import Table
from epistore.sources.source import Request


@dataclass
class FieldAgreement:
    """What all tables of a source must agree on. Planning adds each table, and reading then follows
    the result."""

    needing_next: set[str] = field(default_factory=set)
    """The fields that get a `next/<field>`, since somewhere their next observation is not just
    their following row."""
    dtypes: dict[tuple[str, tuple[int, ...]], np.dtype[Any]] = field(default_factory=dict)
    """The widest dtype of each field, by its name and shape. One CSV file may have only whole
    numbers in a column where another has fractions."""
    dimension_names: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """For each vector that is joined from columns, their names. All tables must have them in one
    order."""
    place_by_final_row: dict[bool, str] = field(default_factory=dict)
    """The first table with a final row (under True), and the first without. A source must not have
    both."""
    faults: dict[str, str] = field(default_factory=dict)
    """For each kept field that cannot be stored, the message that says why."""

    def add(self, table: Table, request: Request) -> None:
        """Takes in one table. Raises `AmbiguousError` if it contradicts those before it."""
        place = table.steps.place
        has_final_row = table.steps.has_final_row
        if other := self.place_by_final_row.get(not has_final_row):
            first, second = (place, other) if has_final_row else (other, place)
            raise AmbiguousError(
                f"{first} looks as if it had a row for the reset or for the final observation, and "
                f"{second} does not. Say which holds for all with -o reset_row=true or false."
            )
        self.place_by_final_row.setdefault(has_final_row, place)
        for each in wanted(table.fields.series, request).values():
            if (
                each.names
                and (usual := self.dimension_names.setdefault(each.name, each.names)) != each.names
            ):
                raise AmbiguousError(
                    f"{place}: {each.name} is joined from {some_of(each.names, 20)}, but "
                    f"elsewhere from {some_of(usual, 20)}. Name the columns in one order with "
                    f"-o {each.name.partition('/')[0]}=A,B."
                )
            if isinstance(each.array, BadArray):
                self.faults.setdefault(each.name, each.array.message)
            elif each.dtype.kind in "iuf" and each.shape[0]:
                known = self.dtypes.get(form := (each.name, each.shape[1:]), each.dtype)
                self.dtypes[form] = np.promote_types(known, each.dtype)
            if remark := getattr(each.array, "remark", None):
                request.note(remark)
        for each in wanted(table.fields.nexts, request).values():
            if isinstance(each.array, BadArray):
                self.faults.setdefault(each.name, each.array.message)
        try:
            edges = table.bounds.edges
            self.needing_next |= table.fields.needing_next(request, edges, self.needing_next)
        except SourceError:
            if not (request.skip_bad or self.faults):
                raise
            # Keeping every next observation loses nothing, and the damage is reported when its
            # episode is read.
            self.needing_next |= {each.name for each in table.fields.series.values()}

    def refuse_faults(self) -> None:
        """Raises one error for all fields that cannot be stored, so that the user needs only one
        more try."""
        if self.faults:
            causes = "\n".join(self.faults.values())
            drops = " ".join(f"--drop {name}" for name in self.faults)
            which = "\nOr leave these fields" if len(self.faults) > 1 else " Or leave the field"
            raise SourceError(f"{causes}{which} out with {drops}.")

    def widen(self, table: Table) -> None:
        """Gives a table's numbers the widest dtype that their field has in any table."""

        def widened(each: Series) -> Series:
            dtype = self.dtypes.get((each.name.removeprefix("next/"), each.shape[1:]), each.dtype)
            is_number = each.dtype.kind in "iuf"
            is_narrower = is_number and np.promote_types(each.dtype, dtype) != each.dtype
            return replace(each, array=converted(each.array, dtype)) if is_narrower else each

        table.fields.map(widened)


class UsualFields:
    """The fields and shapes that most tables of one file have, as its groups do. A table that
    differs is a bad episode."""

    def __init__(self) -> None:
        self._tables = 0
        self._arrays: Counter[str] = Counter()
        self._shapes: dict[str, Counter[tuple[int, ...]]] = defaultdict(Counter)
        self._keys: dict[str, str] = {}

    def add(self, table: Table, request: Request) -> None:
        if table.length:
            self._tables += 1
            self._arrays.update(table.steps.arrays.keys())
            for key, each in wanted(table.fields.series, request).items():
                self._shapes[each.name][each.shape[1:]] += 1
                self._keys[each.name] = key

    def not_per_step(self) -> set[str]:
        """The keys of arrays that have a row per step only by chance, as a goal of 3 numbers does
        in an episode of 3 steps."""
        return {
            key
            for name, key in self._keys.items()
            if 2 * self._shapes[name].total() <= self._arrays[key] and not is_core(name)
        }

    def check(self, table: Table) -> None:
        """Raises if a table lacks a usual field, has a rare one, or has one in another shape."""
        series = {each.name: each for each in table.fields.series.values()}
        for name, shapes in self._shapes.items() if table.length else ():
            found, shape = series.get(name), shapes.most_common(1)[0][0]
            if 2 * shapes.total() <= self._tables and not is_core(name):
                cause = found and "is in few other episodes"
            elif found is None:
                cause = "is missing, though other episodes have it"
            elif found.shape[1:] != shape and not isinstance(found.array, BadArray):
                cause = f"is {found.dtype}{list(found.shape[1:])}, but elsewhere {list(shape)}"
            else:
                continue
            if cause:
                raise SourceError(
                    f"{table.steps.place}: {name} {cause}. Mend it, or go on without it with "
                    f"--skip-bad. Or leave the field out with --drop {name}."
                )
