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
        weights = least_squares(inputs, outputs)
        # Faulty steps pull the fit towards them, so it is repeated without the worst.
        for _ in range(2):
            errors = (outputs - weights @ inputs) ** 2
            scores = (errors / (np.median(errors, axis=1, keepdims=True) + 1e-6)).clip(0, 100)
            sound = scores.mean(axis=0) <= np.quantile(scores.mean(axis=0), 0.85)
            weights = least_squares(inputs[:, sound], outputs[:, sound])
        inputs, outputs = inputs[:, sound], outputs[:, sound]
        unexplained = np.mean((outputs - weights @ inputs) ** 2, axis=1)
        drift = least_squares(inputs[len(commands) :], outputs) @ inputs[len(commands) :]
        explained = unexplained < 0.25 * np.mean((outputs - drift) ** 2, axis=1)
        self.curves = np.flatnonzero(state)[explained]
        self.given = weights[explained, : len(commands)] @ commands
        self.wanted = moves[explained] - weights[explained, len(commands) :] @ places


def not_following(cohort: Cohort) -> Iterator[Finding]:
    usable = cohort.follows & np.roll(cohort.follows, -1)
    if not cohort.has_peers or not len((fit := _Fit(cohort, usable)).curves):
        return
    misses = (fit.wanted - fit.given) ** 2 * usable
    means = cohort.sums(misses) / np.maximum(1, cohort.sums(usable))
    typical = np.maximum(np.median(means, axis=1), 0.002).astype(np.float32)
    # A miss counts if it is large for that curve, and also a good part of a usual move.
    excess = misses / np.maximum(25 * typical, 0.25)[:, None]
    off = excess.max(axis=0) > 1
    counts = cohort.sums(off)
    most = max(_MIN_STEPS, 3 * float(cohort.usual(counts)))
    errors = (means / typical[:, None]).mean(axis=0)
    for episode in np.flatnonzero((errors > 2) | (counts >= most)).tolist():
        own = cohort.rows_of(episode)
        curves = fit.curves[np.argsort(-means[:, episode] / typical)]
        lag, gain, error = _best_lag(cohort, fit, own, usable[own], typical)
        if gain > 2 and error < 4:
            how = "later" if lag > 0 else "sooner"
            message = f"follows the actions {counted(abs(lag), 'step')} {how} than in its peers."
            yield cohort.finding("action_lag", own, gain / 2, message, cohort.curves[curves[0]][0])
            continue
        for start, stop in spans(own.start + np.flatnonzero(off[own]), gap=cohort.second):
            if (count := np.count_nonzero(off[start:stop])) >= most:
                shares = np.mean(excess[:, start:stop] > 1, axis=1)
                worst = np.argsort(-shares)[: np.count_nonzero(shares >= shares.max() / 2)]
                message = f"does not follow the actions for {cohort.duration(stop - start)}."
                rows, about = slice(start, stop), fit.curves[worst].tolist()
                yield cohort.finding("not_following", rows, count / most, message, about)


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
