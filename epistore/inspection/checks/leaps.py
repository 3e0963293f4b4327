"""Checking single curves: spikes, jumps, actions stuck at a limit, and faults of the clock."""

from collections.abc import Iterator

import numpy as np

from epistore.core.rows import Array
from epistore.inspection.checks.cohort import Cohort
from epistore.inspection.finding import Finding

# A leap that is undone within so many steps is a spike.
_MAX_SPIKE_STEPS = 5
# Without peers, so many stretches of the rows stand in for them.
_STRETCHES, _MIN_STRETCH = 8, 8


def spikes_and_jumps(cohort: Cohort) -> Iterator[Finding]:
    if not cohort.curves:
        return
    # A leap is what a move has beyond both its neighbours, so setting off quickly is none.
    moves = np.pad(cohort.moves, ((0, 0), (1, 1)))
    before, after = moves[:, :-2], moves[:, 2:]
    leaps = cohort.moves - np.maximum(before, after)
    np.maximum(leaps, np.minimum(before, after) - cohort.moves, out=leaps)
    np.minimum(leaps, cohort.speeds, out=leaps)
    # What precedes an episode's first move is unknown, so it may only be setting off.
    leaps[:, ~np.roll(cohort.follows, 1)] /= 2
    if cohort.has_peers:
        usual = cohort.usual(np.maximum.reduceat(leaps, cohort.starts, axis=1))
    elif (size := leaps.shape[1] // _STRETCHES) >= _MIN_STRETCH:
        greatest = leaps[:, : size * _STRETCHES].reshape(len(leaps), _STRETCHES, size).max(axis=2)
        # A gripper may close only once, and does so abruptly.
        usual = np.where(cohort.is_gripper, np.inf, np.sort(greatest)[:, -3])
    else:
        return
    limits = np.maximum(3 * usual, 0.1 * cohort.ranges)
    found: dict[int, list[tuple[float, int]]] = {}
    for curve in np.flatnonzero(leaps.max(axis=1) > limits).tolist():
        if not _is_switch(cohort, curve):
            for row in np.flatnonzero(leaps[curve] > limits[curve]).tolist():
                if _stands_out(cohort, curve, row):
                    found.setdefault(row, []).append((leaps[curve, row] / limits[curve], curve))
    yield from _paired(cohort, found)


def _is_switch(cohort: Cohort, curve: int) -> bool:
    """Whether it takes only two or three values and stays at them, as many grippers do."""
    values = cohort.values[curve]
    between = values[(values != cohort.low[curve]) & (values != cohort.high[curve])]
    return not len(between) or between.min() == between.max()


def _stands_out(cohort: Cohort, curve: int, row: int) -> bool:
    """Whether a move is much larger than those around it, apart from one that may undo it."""
    own = cohort.rows_of(cohort.owners[row])
    around = np.sort(cohort.speeds[curve, max(own.start, row - 5) : min(own.stop, row + 6)])
    return bool(cohort.speeds[curve, row] > 2 * around[:-2].max(initial=0))


def _paired(cohort: Cohort, found: dict[int, list[tuple[float, int]]]) -> list[Finding]:
    """A spike for each leap that is soon undone, and a jump for each other.

    `found` has, by row, each curve that leaps into it and by what multiple of its limit.
    """
    done = 0
    findings: dict[int, Finding] = {}  # by the row of the first leap
    for row in sorted(found):
        if row < done:
            continue
        excess, curve = max(found[row])
        curves = [each for _, each in sorted(found[row], reverse=True)]
        own, size = cohort.rows_of(cohort.owners[row]), abs(float(cohort.moves[curve, row]))
        # The other edge of a spike may have stayed just below the limit.
        first = max(own.start + 1, row - _MAX_SPIKE_STEPS, done)
        near = cohort.moves[curve, first : min(own.stop, row + _MAX_SPIKE_STEPS + 1)]
        back = near / -cohort.moves[curve, row]
        if back.max() > 0.6:
            start, stop = sorted([row, first + int(back.argmax())])
            # A spike that is only partly undone was first taken for a jump, which this replaces.
            leaps = sorted({*found[row], *found.get(start, ())}, reverse=True)
            size = float(cohort.speeds[curve, [start, stop]].max())
            message = f"leaps by {size:.3g} and back, far more than is usual for it."
            curves = list(dict.fromkeys(each for _, each in leaps))
            findings[start] = cohort.finding(
                "spike", slice(start, stop), leaps[0][0], message, curves
            )
            done = stop + 1
        else:
            message = f"jumps by {size:.3g} in one step, far more than is usual for it."
            findings[row] = cohort.finding("jump", slice(row - 1, row + 1), excess, message, curves)
    return list(findings.values())


def stuck_actions(cohort: Cohort, resting: Array) -> Iterator[Finding]:
    """An action that holds one value, as far out as any peer goes, while the robot is not idle."""
    if not cohort.has_peers:
        return
    least = max(3, cohort.moment * 2 // 3)
    for curve in np.flatnonzero(cohort.is_action).tolist():
        held = (cohort.speeds[curve] == 0) & cohort.follows & ~resting
        if np.count_nonzero(held) < least or _is_switch(cohort, curve):
            continue
        values = cohort.values[curve]
        for limit, signed in (("upper", values), ("lower", -values)):
            edge = np.quantile(np.maximum.reduceat(signed, cohort.starts), 0.9, method="lower")
            starts, stops = cohort.runs(held & (signed >= edge))
            sizes = stops - starts + 1
            longest = max(least, 3 * cohort.usual_greatest(starts, sizes))
            # One that glides to its limit, as a joint does that folds away, may stay twice as long.
            edges = cohort.speeds[curve].take([starts - 1, stops], mode="clip").max(axis=0)
            is_long = sizes > longest * np.where(edges > cohort.ranges[curve] / 10, 1, 2)
            for start, size in zip(starts[is_long], sizes[is_long], strict=True):
                time = cohort.duration(int(size))
                message = f"stays at its {limit} limit, {values[start]:.4g}, for {time}."
                rows = slice(start - 1, start - 1 + size)
                yield cohort.finding("stuck", rows, size / longest, message, [curve])


def clock_faults(cohort: Cohort) -> Iterator[Finding]:
    for name, times in cohort.clocks.items():
        # Whole numbers are subtracted as such: nanoseconds since 1970 do not fit a float.
        exact = times.astype(np.int64 if times.dtype.kind in "iub" else np.float64)
        ticks = np.diff(exact, prepend=exact[:1]).astype(np.float64)
        known = cohort.follows & np.isfinite(ticks)
        if not known.any():
            continue
        short, tick, long = np.quantile(ticks[known], [0.1, 0.5, 0.9]).tolist()
        if tick <= 0:  # it is no clock, or one too coarse to tell steps apart
            continue
        limit = max(1.75 * tick, tick + 5 * (long - tick))
        for start, stop in zip(*cohort.runs(known & (ticks > limit)), strict=True):
            gap = ticks[start:stop].max()
            message = f"advances by {gap:.3g} in one step, and usually by {tick:.3g}."
            yield cohort.finding("time_gap", slice(start - 1, stop), gap / limit, message, name)
        wrong = known & (ticks <= 0 if short > 0 else ticks < 0)
        for start, stop in zip(*cohort.runs(wrong), strict=True):
            back = -ticks[start:stop].sum()
            message = f"runs back by {back:.3g}." if back else "stands still."
            rows = slice(start - 1, stop)
            yield cohort.finding("time_reversal", rows, 1 + back / tick, message, name)
