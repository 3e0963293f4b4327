"""Checking that the state follows the actions, and as promptly as in the peers.

A linear fit over the cohort predicts each move of the state from the state and the last actions.
It fits targets and velocities alike, in any units, so nothing need be known of the controller.
"""

from collections.abc import Iterator

import numpy as np

from epistore.core.errors import counted
from epistore.core.rows import Array
from epistore.inspection.checks.cohort import Cohort
from epistore.inspection.finding import Finding, spans

_ROWS_PER_WEIGHT = 8
_MAX_ROWS_TO_FIT = 4000
_MIN_STEPS = 5
# A curve follows the actions if knowing them leaves at most this share of its error.
_MOST_UNEXPLAINED = 0.4


def least_squares(inputs: Array, outputs: Array) -> Array:
    """The weights by output and input. Both have a row for each quantity, and a mean of 0."""
    inputs = inputs.astype(np.float64)
    gram = inputs @ inputs.T
    # A little ridge, since an action often repeats the state or the action before it.
    gram[np.diag_indices_from(gram)] += 1e-6 * gram.diagonal() + 1e-30
    weights: Array = np.linalg.solve(gram, inputs @ outputs.T).T.astype(np.float32)
    return weights


def rows_to_fit(usable: Array) -> Array:
    rows = np.flatnonzero(usable)
    return rows[:: len(rows) // _MAX_ROWS_TO_FIT + 1]


class _Fit:
    """The moves of those curves of the state that the actions explain, in standard deviations.

    `wanted` is what each move has beyond the state's own drift, and `given` the actions' share.
    """

    def __init__(self, cohort: Cohort, usable: Array) -> None:
        rows = rows_to_fit(usable)
        plain = cohort.turns == 0
        actions, state = cohort.is_action & plain, ~cohort.is_action & plain
        # The move into row t + 1 comes of the action at t, and of how that action had changed.
        commands = np.concatenate([cohort.values[actions], cohort.moves[actions]])
        self.curves = np.flatnonzero(state)[:0]
        if not (actions.any() and state.any()):
            return
        if len(rows) < _ROWS_PER_WEIGHT * (len(commands) + np.count_nonzero(state)):
            return
        places, moves = cohort.values[state], np.roll(cohort.moves[state], -1, axis=1)
        for each in (commands, places, moves):
            each -= each[:, rows].mean(axis=1, keepdims=True)
        moves /= moves[:, rows].std(axis=1, keepdims=True) + np.float32(1e-30)
        inputs, outputs = np.concatenate([commands[:, rows], places[:, rows]]), moves[:, rows]
        # Faulty steps pull the fit towards them, so it is repeated without the worst. Those are
        # told by the curves that fit well: an object's moves are far off at every contact.
        sound, own = np.ones(len(rows), bool), inputs[len(commands) :]
        for _ in range(3):
            weights = least_squares(inputs[:, sound], outputs[:, sound])
            errors = (outputs - weights @ inputs) ** 2
            drift = (outputs - least_squares(own[:, sound], outputs[:, sound]) @ own) ** 2
            usual, without_actions = (_trimmed_mean(each) for each in (errors, drift))
            left = usual / (without_actions + 1e-9)
            explained = left <= max(_MOST_UNEXPLAINED, 1.25 * left.min())
            scores = (errors[explained] / (usual[explained, None] + 1e-6)).max(axis=0, initial=0)
            sound = scores <= np.sort(scores)[int(len(scores) * 0.8)]
        # What hardly moves in most steps, such as an object, is not driven by the actions.
        explained &= (left <= _MOST_UNEXPLAINED) & (without_actions > 0.01)
        self.curves = np.flatnonzero(state)[explained]
        self.given = weights[explained, : len(commands)] @ commands
        self.wanted = moves[explained] - weights[explained, len(commands) :] @ places


def _trimmed_mean(errors: Array) -> Array:
    means: Array = np.sort(errors)[:, : int(errors.shape[1] * 0.8)].mean(axis=1)
    return means


def not_following(cohort: Cohort, stalled: Array) -> Iterator[Finding]:
    """Episodes whose state follows the actions late, early or not at all.

    `stalled` are the rows in which the actions move and the state does not.
    """
    if not cohort.has_peers:
        return
    usable = cohort.follows & np.roll(cohort.follows, -1)
    fit, lagging = _Fit(cohort, usable), set()
    excess = np.zeros((0, len(usable)))
    if len(fit.curves):
        misses = (fit.wanted - fit.given) ** 2 * usable
        means = cohort.sums(misses) / np.maximum(1, cohort.sums(usable))
        typical = np.maximum(np.median(means, axis=1), 0.002).astype(np.float32)
        # A miss counts if it is large for that curve, and also a good part of a usual move.
        excess = misses / np.maximum(25 * typical, 0.25)[:, None]
        for episode in np.flatnonzero((means / typical[:, None]).mean(axis=0) > 2).tolist():
            own = cohort.rows_of(episode)
            lag, gain, error = _best_lag(cohort, fit, own, usable[own], typical)
            if gain > 2 and error < 4:
                lagging.add(episode)
                how = f"{counted(abs(lag), 'step')} {'later' if lag > 0 else 'sooner'}"
                message = f"follows the actions {how} than in its peers."
                field = cohort.curves[fit.curves[0]][0]
                yield cohort.finding("action_lag", own, gain / 2, message, field)
    off = stalled | (excess.max(axis=0, initial=0) > 1)
    # A miss or two in a row is a gripper that closes, or a contact.
    lasting = off & np.roll(off, 1) & np.roll(off, -1)
    off = lasting | np.roll(lasting, 1) | np.roll(lasting, -1)
    counts = cohort.sums(off)
    most = max(min(_MIN_STEPS, cohort.moment), cohort.moment / 3, 3 * float(cohort.usual(counts)))
    for episode in sorted(set(np.flatnonzero(counts >= most).tolist()) - lagging):
        own = cohort.rows_of(episode)
        for start, stop in spans(own.start + np.flatnonzero(off[own]), gap=cohort.moment):
            if (count := np.count_nonzero(off[start:stop])) >= most:
                # The curves that miss most often, or else the state as a whole.
                shares = np.mean(excess[:, start:stop] > 1, axis=1)
                curves = fit.curves[shares > shares.max(initial=0) / 2].tolist()
                message = f"does not follow the actions for {cohort.duration(stop - start)}."
                about = curves or cohort.curves[-1][0]
                yield cohort.finding(
                    "not_following", slice(start, stop), count / most, message, about
                )


def _best_lag(
    cohort: Cohort, fit: _Fit, own: slice, usable: Array, typical: Array
) -> tuple[int, float, float]:
    """The delay of an episode's actions that fits best, by what factor, and the error it leaves."""
    reach = min(cohort.second, (len(usable) - _MIN_STEPS) // 4)
    if reach < 1:
        return 0, 1, np.inf
    lags = np.arange(-reach, reach + 1)
    inner = np.arange(reach, len(usable) - reach)[:_MAX_ROWS_TO_FIT]
    earlier = inner - lags[:, None]
    counts = usable[inner] & usable[earlier]
    misses = (fit.wanted[:, own][:, None, inner] - fit.given[:, own][:, earlier]) ** 2
    errors = (np.tensordot(1 / typical, misses, 1) * counts).sum(axis=1) / len(typical)
    errors = np.where(counts.any(axis=1), errors / counts.sum(axis=1), np.inf)
    best = int(errors.argmin())
    return int(lags[best]), float(errors[reach] / (errors[best] + 0.05)), float(errors[best])
