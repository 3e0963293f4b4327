"""Checking a camera over time: black, covered or frozen frames, and lag behind the robot."""

from collections.abc import Iterator, Mapping

import numpy as np

from epistore.core.errors import counted
from epistore.core.rows import Array
from epistore.inspection.checks.cohort import MIN_PEERS, Cohort
from epistore.inspection.checks.following import least_squares, rows_to_fit
from epistore.inspection.checks.footage import Footage, is_photo
from epistore.inspection.finding import Finding, spans

# Fewer equal frames are a pause, or an episode too short to tell.
_MIN_FROZEN_FRAMES = 4
_MIN_STEPS_FOR_LAG = 24


class Playback:
    """One camera's measures on the rows of a cohort."""

    def __init__(self, cohort: Cohort, name: str, footage: Mapping[int, Footage]) -> None:
        """`footage` is by the store's own episode numbers, and may lack some."""
        self._cohort, self._name = cohort, name
        count = len(cohort.steps)
        self.seen, self._black, self._repeat = np.zeros((3, count), bool)
        self.motion, self._contrast = np.zeros((2, count), np.float32)
        for episode, number in enumerate(cohort.numbers.tolist()):
            if (shot := footage.get(number)) is not None:
                own = cohort.rows_of(episode)
                _, rows, frames = np.intersect1d(cohort.steps[own], shot.steps, True, True)
                rows += own.start
                self.seen[rows] = True
                self.motion[rows] = shot.motion[frames]
                self._black[rows] = shot.is_black[frames]
                self._repeat[rows] = shot.is_repeat[frames]
                self._contrast[rows] = shot.contrast[frames]
        self._frames = cohort.sums(self.seen)
        self._covered = np.zeros(count, bool)
        if is_photo(cohort.fields[name]) and (lit := self.seen & ~self._black).any():
            is_flat = self._contrast[lit] < np.median(self._contrast[lit]) / 4
            # Nothing covers a lens for one frame only.
            self._covered[lit] = is_flat & (np.roll(is_flat, 1) | np.roll(is_flat, -1))
        self.is_blind: Array = self._black | self._covered
        sees = self.seen & ~self.is_blind
        self._in_motion = cohort.follows & sees & np.roll(sees, 1)
        """The rows whose `motion` is that of one step."""

    def findings(self, resting: Array) -> Iterator[Finding]:
        yield from self._blind("black", self._black, "is black")
        yield from self._blind("covered", self._covered, "shows next to nothing, as if covered,")
        if "goal" in self._name:
            return
        expected = self._expected_motion()
        frozen = self._frozen_rows(expected, resting)
        for own, rows in self._stretches(frozen):
            message = f"is frozen for {self._cohort.duration(rows.stop - rows.start)}."
            excess = 1 + 10 * (rows.stop - rows.start) / (own.stop - own.start)
            yield self._cohort.finding("frozen", rows, excess, message, self._name)
        if expected is not None:
            yield from self._lags(expected, self._in_motion & ~frozen)

    def _stretches(self, flags: Array) -> Iterator[tuple[slice, slice]]:
        """The rows of an episode, and those from one flagged frame to the last in a row."""
        for episode in np.flatnonzero(self._cohort.sums(flags)).tolist():
            own = self._cohort.rows_of(episode)
            rows = own.start + np.flatnonzero(self.seen[own])
            for start, stop in spans(np.flatnonzero(flags[rows])):
                yield own, slice(int(rows[start]), int(rows[stop - 1]) + 1)

    def _blind(self, kind: str, flags: Array, text: str) -> Iterator[Finding]:
        cohort = self._cohort
        counts = cohort.sums(flags)
        is_much = (counts == self._frames) | (counts >= np.maximum(2, self._frames / 4))
        # A blank frame is normal in depth and labels, in a game that flickers, and as the first
        # picture of a simulator.
        is_rare = is_photo(cohort.fields[self._name]) and not cohort.usual(counts > 2)
        for own, rows in self._stretches(flags):
            if is_much[cohort.owners[own.start]] or (is_rare and rows.stop > own.start + 2):
                size = rows.stop - rows.start
                message = f"{text} for {cohort.duration(size)}."
                excess = 1 + 10 * size / (own.stop - own.start)
                yield cohort.finding(kind, rows, excess, message, self._name)

    def _expected_motion(self) -> Array | None:
        """The root of the motion that the robot's own would explain, by a fit over the cohort."""
        cohort = self._cohort
        curves = cohort.is_action if cohort.is_action.all() else ~cohort.is_action
        rows = rows_to_fit(self._in_motion & (self.motion > 0))
        if not curves.any() or len(rows) < max(_MIN_STEPS_FOR_LAG, 4 * int(curves.sum())):
            return None
        # Roots, as the change of a picture levels off with speed. The fit has no constant
        # term, so a robot at rest explains no motion.
        speeds = np.sqrt(cohort.speeds[curves])
        if cohort.is_action.all():  # they may be velocities, which move the arm into the next step
            speeds = np.r_[speeds, np.roll(np.sqrt(np.abs(cohort.values)), 1, axis=1)]
        (weights,) = least_squares(speeds[:, rows], np.sqrt(self.motion[None, rows]))
        expected: Array = (weights @ speeds).clip(0)
        return expected

    def _frozen_rows(self, expected: Array | None, resting: Array) -> Array:
        """Frames that repeat for half an episode, or for longer than usual as the robot moves."""
        cohort, frozen = self._cohort, np.zeros(len(self.seen), bool)
        repeats = self._repeat & ~self._black
        for own, rows in self._stretches(repeats & (cohort.sums(repeats) >= 3)[cohort.owners]):
            count = 1 + np.count_nonzero(self.seen[rows])
            enough = max(_MIN_FROZEN_FRAMES, self._frames[cohort.owners[own.start]] / 2)
            frozen[rows] = count >= enough and not resting[rows].all()
        if not self._in_motion.any():
            return frozen
        motion = np.sqrt(self.motion) * self._in_motion
        typical = max(float(motion[self._in_motion].mean()), 1e-6)
        still = self._in_motion & (motion <= typical / 8)
        # In video, a keyframe changes even a frozen picture a little.
        is_slight = self._in_motion & (motion < 0.75 * typical)
        still |= is_slight & np.roll(still, 1) & np.roll(still, -1)
        starts, stops = cohort.runs(still)
        # A picture also comes to rest as the arm leaves it, but gradually.
        # A frozen one catches up with a leap, or else it stopped dead.
        resumes = np.r_[self._in_motion, False][stops]
        edges = motion[np.where(resumes, stops, starts - 1)]
        is_abrupt = edges > max(0.75 * typical, 0.05)
        suspects = [(starts[is_abrupt], stops[is_abrupt])]
        if cohort.has_peers:
            suspects.append(cohort.runs(repeats & self._in_motion))
        # Each step counts by how much the picture should have changed in it.
        missed = np.maximum(repeats / 2, 0 if expected is None else (expected / typical).clip(0, 1))
        running = np.r_[0, np.cumsum(missed * ~resting)]
        for starts, stops in suspects:
            sizes = running[stops] - running[starts]
            limit = max(_MIN_FROZEN_FRAMES - 1, 3 * cohort.usual_greatest(starts, sizes))
            for start, stop in zip(starts[sizes > limit], stops[sizes > limit], strict=True):
                frozen[start:stop] = True
        return frozen

    def _lags(self, expected: Array, usable: Array) -> Iterator[Finding]:
        """The delay at which the picture's motion best matches the robot's, against the peers'."""
        cohort = self._cohort
        counts = cohort.sums(usable)
        long_enough = np.flatnonzero(counts >= _MIN_STEPS_FOR_LAG)
        if len(long_enough) < MIN_PEERS:
            return
        reach = cohort.second
        shown, made = (
            _changes(cohort, values, usable, reach) for values in (np.sqrt(self.motion), expected)
        )
        # Episodes are set apart, so that no delay reaches into another.
        places = np.arange(len(usable)) + reach * (cohort.owners + 1)
        padded = np.zeros(places[-1] + reach + 1, np.float32)
        padded[places] = made
        lags = np.arange(-reach, reach + 1)
        fits = np.stack([cohort.sums(shown * padded[places - lag]) for lag in lags], axis=1)
        usual = int(fits[long_enough].mean(axis=0).argmax())
        if (usual_fit := float(np.median(fits[long_enough, usual]))) < 0.2:
            return  # this camera does not show the robot's motion well enough to tell
        best = fits.argmax(axis=1)
        # How far a correlation over so many steps strays by chance.
        chance = 1 / np.sqrt(np.maximum(counts, 1))
        # In Fisher's z, as a step from 0.8 to 0.9 says more than one from 0.3 to 0.4.
        scores = np.arctanh(fits.clip(-0.99, 0.99))
        excess = (scores.max(axis=1) - scores[:, usual]) / np.maximum(0.15, 2.5 * chance)
        is_clear = scores.max(axis=1) > np.maximum(0.6 * usual_fit, 3.3 * chance)
        for episode in long_enough[(is_clear & (excess > 1))[long_enough]].tolist():
            lag = int(best[episode]) - usual
            how = "behind" if lag > 0 else "ahead of"
            message = f"is {counted(abs(lag), 'step')} {how} the robot, compared with its peers."
            rows = cohort.rows_of(episode)
            yield cohort.finding("camera_lag", rows, excess[episode], message, self._name)


def _changes(cohort: Cohort, values: Array, usable: Array, reach: int) -> Array:
    """The values less their running mean, which any delay would match, at unit norm by episode."""
    window = np.ones(reach // 2 * 2 + 1, np.float32)
    means = np.convolve(values * usable, window, "same") / np.convolve(usable, window, "same")
    changes = np.where(usable, values - means, 0)
    norms = np.sqrt(cohort.sums(changes**2)) + 1e-9
    scaled: Array = (changes / norms[cohort.owners]).astype(np.float32)
    return scaled
