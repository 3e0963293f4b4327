"""Checking how much happens: idle stretches, dimensions that never move, and odd lengths."""

from collections.abc import Iterator

import numpy as np

from epistore.core.errors import counted
from epistore.core.rows import Array
from epistore.inspection.checks.cohort import Cohort, spread
from epistore.inspection.finding import Finding

# Motion is measured across two pairs of steps, over which it adds up and a sensor's noise does not.
_WINDOW = 4
# The robot is at rest below this share of its mean pace.
_RESTING_PACE = 0.08
_LONG_WAIT_SECONDS = 2


def rests_and_stalls(cohort: Cohort) -> Array:
    """Two flags for each row: whether nothing moves, and whether only the actions do."""
    count = len(cohort.steps) - _WINDOW
    flags = np.zeros((2, len(cohort.steps)), bool)
    if count <= 0 or not cohort.curves:
        return flags
    unbroken = np.logical_and.reduce([cohort.follows[n : n + count] for n in range(1, _WINDOW + 1)])
    pairs = cohort.moves[:, 1:-1] + cohort.moves[:, 2:]
    reach = np.abs(pairs[:, :-2] + pairs[:, 2:])
    means = reach @ unbroken.astype(np.float32) / max(1, np.count_nonzero(unbroken))
    # A curve that gets no further in several steps than in one is only noise, or else a velocity.
    travels = means > 1.3 * cohort.speeds.sum(axis=1) / np.count_nonzero(cohort.follows)
    # What swings to and fro may be back where it was, but not also half-way through.
    np.maximum(reach, np.abs(pairs[:, :-2]), out=reach)
    reach /= np.maximum(means, 1e-30)[:, None]
    reach *= reach

    def pace(role: Array) -> Array:
        """A cohort that lacks actions or a state has the other's pace for both."""
        curves = next((c for c in (role & travels, role, travels) if c.any()), means >= 0)
        paces: Array = np.sqrt((curves / np.count_nonzero(curves)).astype(np.float32) @ reach)
        return paces

    actions, state = pace(cohort.is_action), pace(~cohort.is_action)
    either = np.maximum(actions, state)
    # Much rest lowers the mean pace, against which a sensor's noise would pass for motion.
    rests = either * np.clip(np.mean(either > 0.3) / 0.75, 0.2, 1) < _RESTING_PACE
    stalls = ~rests & (state < np.minimum(actions / 10, _RESTING_PACE))
    # A state always sets off a few steps after its actions, so a stall must outlast a window.
    lasts = np.convolve(stalls, np.ones(_WINDOW), "full") == _WINDOW
    stalls = np.convolve(lasts, np.ones(_WINDOW), "valid") > 0
    for n in range(_WINDOW + 1):
        flags[:, n : n + count] |= np.stack([rests, stalls]) & unbroken
    # A live sensor never repeats itself exactly, so there even a short stall is sure.
    if not cohort.is_action.all():
        repeats = ~cohort.speeds[~cohort.is_action].any(axis=0) & cohort.follows
        flags[1] |= repeats & ~flags[0]
    return flags


def idle(cohort: Cohort, resting: Array) -> Iterator[Finding]:
    """Long rests. Starts, ends and pauses are each compared with the same in the peers."""
    starts, stops = cohort.runs(resting)
    sizes, owners = stops - starts, cohort.owners[starts]
    is_start = starts == cohort.starts[owners]
    is_end = stops == (cohort.starts + cohort.counts)[owners]
    places = {
        "at the start": is_start,
        "at the end": is_end & ~is_start,
        "in mid-episode": ~is_start & ~is_end,
    }
    least = max(cohort.moment, min(cohort.usual_length / 8, 3 * cohort.second))
    for place, there in places.items():
        usual = cohort.usual_greatest(starts[there], sizes[there])
        limit = max(least, 2.5 * usual)
        # A long wait teaches a policy to wait, however many episodes have it. Without a state,
        # a steady action may as well be a velocity.
        if place != "in mid-episode" and not cohort.is_action.all():
            limit = min(limit, _LONG_WAIT_SECONDS * cohort.second)
        for run in np.flatnonzero(there & (sizes > limit)):
            size, rows = int(sizes[run]), slice(starts[run], stops[run])
            where = "in the whole episode" if is_start[run] and is_end[run] else place
            peers = f", where most peers rest for {usual:.0f} at most" if usual else ""
            message = f"Nothing moves for {cohort.duration(size)} {where}{peers}."
            yield cohort.finding("idle", rows, size / limit, message)


def never_moving(cohort: Cohort, resting: Array) -> Iterator[Finding]:
    """Curves that stay still in an episode and move in its peers, as an unused gripper does."""
    if not cohort.has_peers:
        return
    highest = np.maximum.reduceat(cohort.values, cohort.starts, axis=1)
    ranges = highest - np.minimum.reduceat(cohort.values, cohort.starts, axis=1)
    typical = np.median(ranges, axis=1, keepdims=True)
    shares = np.mean(ranges > typical / 4, axis=1, keepdims=True)
    # An episode that is cut short or idle has that finding instead.
    had_time = cohort.sums(~resting) >= cohort.usual_length / 3
    tremble = typical / 50
    # A gripper goes about as far in every episode. How far a hand goes along one axis depends on
    # where the target lies: many peers then go only a short way, and some will hardly go at all.
    goes_alike = np.mean((ranges > tremble) & (ranges < typical / 2), axis=1) <= 0.1
    # Any other curve must be exactly still, which a live sensor or controller never is.
    may_tremble = cohort.is_gripper | (cohort.is_action & goes_alike)
    unmoved = (ranges <= tremble * may_tremble[:, None]) & (shares >= 0.8) & had_time
    for episode in np.flatnonzero(unmoved.any(axis=0)).tolist():
        curves = np.flatnonzero(unmoved[:, episode]).tolist()
        message = f"never moves, though it does in {shares[curves[0], 0]:.0%} of the peers."
        yield cohort.finding("never_moves", cohort.rows_of(episode), np.inf, message, curves)


def odd_lengths(cohort: Cohort) -> Iterator[Finding]:
    if not cohort.has_peers:
        return
    # Masking a part of an episode does not make it short, and is the remedy for a long one.
    middle, deviation = spread(np.log(cohort.lengths))
    limit = max(np.log(1.8), 3 * deviation)
    for kind, sign, counts in (("short", -1, cohort.lengths), ("long", 1, cohort.counts)):
        excess = sign * (np.log(counts) - middle) / limit
        for episode in np.flatnonzero(excess > 1).tolist():
            size = counted(int(counts[episode]), "step")
            message = f"It has {size}, and its peers have about {np.exp(middle):,.0f}."
            yield cohort.finding(kind, cohort.rows_of(episode), excess[episode], message)
