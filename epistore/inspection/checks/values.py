"""Checking numbers: NaN and infinite values, and dimensions that never change."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from epistore.core.errors import counted
from epistore.core.fields import Field, in_group, is_frames
from epistore.core.rows import Array
from epistore.inspection.finding import Finding, severity, spans, warning
from epistore.inspection.roles import is_flag, is_floats, is_identifier, is_observed
from epistore.inspection.wording import dimension_names, numbered, of_dimensions


class ValueCheck:
    """Finds one field's range and its values that are not finite, from blocks of valid steps."""

    def __init__(self, name: str, field: Field) -> None:
        self.name = name
        self.field = field
        self.steps = 0
        # The dimensions of an image are its channels, as in `Store.stats`.
        self._dimensions = field.shape[-1] if is_frames(name) else math.prod(field.shape)
        self._low = np.full(self._dimensions, np.inf)
        self._high = np.full(self._dimensions, -np.inf)
        self._non_finite = np.zeros(self._dimensions, np.int64)
        self._nan = 0
        self._episodes: set[int] = set()
        self._unreported: defaultdict[int, list[tuple[Array, Array]]] = defaultdict(list)
        """By episode, the steps and the dimensions that are not finite in each block."""

    def add(self, episodes: Array, steps: Array, values: Array) -> None:
        """Each array has one entry per step."""
        if not len(values):
            return
        self.steps += len(values)
        # NumPy reduces along a contiguous axis many times faster.
        dtype = np.float32 if values.dtype.itemsize <= 4 and is_floats(self.field) else np.float64
        by_dimension = np.array(values.reshape(-1, self._dimensions).T, dtype, order="C")
        if not (finite := np.isfinite(by_dimension)).all():
            self._non_finite += np.count_nonzero(~finite, axis=1)
            self._nan += int(np.count_nonzero(np.isnan(by_dimension)))
            faulty = ~finite.reshape(self._dimensions, len(values), -1).all(axis=2)
            rows = np.flatnonzero(faulty.any(axis=0))
            for own in np.split(rows, np.flatnonzero(np.diff(episodes[rows])) + 1):
                dimensions = np.flatnonzero(faulty[:, own].any(axis=1))
                self._unreported[int(episodes[own[0]])].append((steps[own], dimensions))
            self._episodes.update(self._unreported)
            by_dimension[~finite] = np.nan
        np.fmin(self._low, np.fmin.reduce(by_dimension, axis=1), out=self._low)
        np.fmax(self._high, np.fmax.reduce(by_dimension, axis=1), out=self._high)

    @property
    def range(self) -> list[float] | None:
        """The least and the greatest finite value."""
        low, high = float(self._low.min()), float(self._high.max())
        return [low, high] if low <= high else None

    def new_findings(self) -> Iterator[Finding]:
        """The findings of the episodes that were added since the last call.

        Each must have been added whole.
        """
        unreported, self._unreported = self._unreported, defaultdict(list)
        for episode, blocks in unreported.items():
            steps, faulty = map(np.concatenate, zip(*blocks, strict=True))
            dimensions = np.unique(faulty).tolist()
            subject = of_dimensions(self.name, self.field, dimensions)
            for start, stop in spans(steps):
                yield Finding(
                    "non_finite",
                    episode,
                    start,
                    stop,
                    f"{subject} is NaN or infinite in {counted(stop - start, 'step')}.",
                    severity("non_finite"),
                    self.name,
                    dimensions,
                    dimension_names(self.field, dimensions),
                )

    def warnings(self) -> Iterator[dict[str, Any]]:
        if self._episodes:
            yield self._non_finite_warning()
        constant = np.flatnonzero(self._low == self._high)
        if len(constant) and self.steps > 1 and self._should_vary(len(constant)):
            yield self._constant_warning(constant)

    def _should_vary(self, constant: int) -> bool:
        """Whether constant dimensions deserve a warning.

        Ids, flags, rewards and a task's embedding are often constant, and rightly so.
        """
        if is_frames(self.name) or is_identifier(self.name) or is_flag(self.name):
            return False
        if not is_floats(self.field):
            return self.name == "actions"
        if in_group(self.name, "actions") or is_observed(self.name):
            return "embedding" not in self.name
        return "/" not in self.name and constant < self._dimensions

    def _non_finite_warning(self) -> dict[str, Any]:
        counts = {"NaN": self._nan, "infinite": int(self._non_finite.sum()) - self._nan}
        what = " and ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
        dimensions, episodes = np.flatnonzero(self._non_finite).tolist(), sorted(self._episodes)
        where = f"{numbered('dimension', dimensions)} of " if self._dimensions > 1 else ""
        message = (
            f"{self.name} has {what} value{'s' * (sum(counts.values()) > 1)}, "
            f"in {where}{numbered('episode', episodes)}."
        )
        return warning("non_finite", message, self.name, dimensions, episodes)

    def _constant_warning(self, constant: Array) -> dict[str, Any]:
        values, dimensions = np.unique(self._low[constant]), constant.tolist()
        what = f"always {values[0] + 0:g}" if len(values) == 1 else "constant"
        where = f" in {numbered('dimension', dimensions)}" if self._dimensions > 1 else ""
        return warning("constant", f"{self.name} is {what}{where}.", self.name, dimensions)
