"""What tables decide together, so that all of their episodes have the same fields."""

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
    """Among all tables of a source."""

    needing_next: set[str] = field(default_factory=set)
    """The fields whose next observations are more than their following row."""
    dtypes: dict[tuple[str, tuple[int, ...]], np.dtype[Any]] = field(default_factory=dict)
    """The widest of each field, by its name and shape: text does not tell 1 from 1.0."""
    dimension_names: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The dimensions of each joined vector, which must be in one order throughout."""
    place_by_final_row: dict[bool, str] = field(default_factory=dict)
    """A table whose episodes end in a final row, and one whose episodes do not."""
    faults: dict[str, str] = field(default_factory=dict)
    """What is wrong with each kept field that cannot be stored."""

    def add(self, table: Table, request: Request) -> None:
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
            # Keeping them all loses nothing, and reading finds the damaged episodes.
            self.needing_next |= {each.name for each in table.fields.series.values()}

    def refuse_faults(self) -> None:
        """Names them all at once, so that one more command is enough."""
        if self.faults:
            causes = "\n".join(self.faults.values())
            drops = " ".join(f"--drop {name}" for name in self.faults)
            which = "\nOr leave these fields" if len(self.faults) > 1 else " Or leave the field"
            raise SourceError(f"{causes}{which} out with {drops}.")

    def widen(self, table: Table) -> None:
        def widened(each: Series) -> Series:
            dtype = self.dtypes.get((each.name.removeprefix("next/"), each.shape[1:]), each.dtype)
            is_number = each.dtype.kind in "iuf"
            is_narrower = is_number and np.promote_types(each.dtype, dtype) != each.dtype
            return replace(each, array=converted(each.array, dtype)) if is_narrower else each

        table.fields.map(widened)


class UsualFields:
    """Among the tables of one file, such as its groups. An odd one is a bad episode."""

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
        """The arrays that only now and then have a row per step, as a goal of 3 numbers may."""
        return {
            key
            for name, key in self._keys.items()
            if 2 * self._shapes[name].total() <= self._arrays[key] and not is_core(name)
        }

    def check(self, table: Table) -> None:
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
