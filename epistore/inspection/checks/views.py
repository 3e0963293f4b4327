"""Checking what cameras show: swapped cameras, swapped colours, and a view that was moved."""

from collections.abc import Iterator, Mapping
from itertools import combinations

import numpy as np

from epistore.core.rows import Array
from epistore.inspection.checks.cohort import MIN_PEERS, Cohort, spread
from epistore.inspection.checks.footage import GRID, SAMPLE_FRAMES, Footage
from epistore.inspection.checks.playback import Playback
from epistore.inspection.finding import Finding

# So many stills tell the usual view.
_MAX_STILLS = 96
# A pixel is unusual if it lies so many levels outside what the peers show there.
_MARGIN = 12
# An arm or an object passes by, and a moved camera stays so for this many stills in a row.
_LASTING = 3


class CameraStills:
    """One camera's stills, of those episodes of a cohort in which it is mostly not blind."""

    def __init__(
        self, cohort: Cohort, name: str, footage: Mapping[int, Footage], playback: Playback
    ) -> None:
        self.name, self._cohort, self._playback = name, cohort, playback
        sees = cohort.sums(playback.is_blind) < cohort.sums(playback.seen) / 2
        shots = {e: footage[int(cohort.numbers[e])] for e in np.flatnonzero(sees).tolist()}
        self._shots = {e: shot for e, shot in shots.items() if len(shot.stills) == SAMPLE_FRAMES}
        self.episodes = list(self._shots)
        if self.has_peers:
            self._stills = np.stack([shot.stills for shot in self._shots.values()])
            self.means: Array = self._stills.sum(axis=1, dtype=np.uint16) / np.float32(
                SAMPLE_FRAMES
            )
            """The mean of each episode's stills, by episode, colour and pixel."""

    @property
    def has_peers(self) -> bool:
        return len(self.episodes) >= MIN_PEERS

    def swapped_colours(self) -> Iterator[Finding]:
        """Where the peers are reddish an episode is bluish, and the other way round."""
        for at in _reversed(self.means[:, 0] - self.means[:, 2]):
            rows = self._cohort.rows_of(self.episodes[at])
            message = "has red and blue swapped, compared with its peers."
            yield self._cohort.finding("colours_swapped", rows, np.inf, message, self.name)

    def moved(self) -> Iterator[Finding]:
        """Pixels in which the peers agree, such as the table's edge, differ for a long time."""
        flat = self._stills.reshape(-1, *self._stills.shape[2:])
        # An odd stride, so that the sample has stills from all parts of the episodes.
        some = np.sort(flat[:: len(flat) // _MAX_STILLS | 1], axis=0, kind="stable")
        low, high = (
            some[len(some) // 4].astype(np.int16),
            some[-1 - len(some) // 4].astype(np.int16),
        )
        margin = _MARGIN + high - low
        low, high = ((edge).clip(0, 255).astype(np.uint8) for edge in (low - margin, high + margin))
        unusual = ((self._stills < low) | (self._stills > high)).any(axis=2)
        count = SAMPLE_FRAMES - _LASTING + 1
        lasting = np.logical_and.reduce([unusual[:, n : n + count] for n in range(_LASTING)])
        shares = lasting.mean(axis=2, dtype=np.float32)
        usual = np.quantile(shares.max(axis=1), 0.75, method="lower")
        limit = max(0.02, 3 * float(usual))
        for at in np.flatnonzero(shares.max(axis=1) > limit).tolist():
            share = float(shares[at].max())
            # An arm that lingers changes one patch, and a moved camera the whole picture.
            patches = lasting[at, shares[at].argmax()].reshape(4, GRID // 4, 4, GRID // 4)
            if share < 0.15 and np.count_nonzero(patches.sum(axis=(1, 3)) > 1) < 7:
                continue
            first, last = np.flatnonzero(shares[at] > max(share / 2, usual))[[0, -1]].tolist()
            rows = self._rows(self.episodes[at], first, last + _LASTING - 1)
            if self._playback.is_blind[rows].mean() < 0.5:
                message = f"was moved or partly covered: {share:.0%} of it is unlike its peers."
                yield self._cohort.finding("camera_moved", rows, share / limit, message, self.name)

    def _rows(self, episode: int, first: int, last: int) -> slice:
        """The rows from one still to another, extended to the sharpest change on either side."""
        own, shot = self._cohort.rows_of(episode), self._shots[episode]
        stills = np.searchsorted(self._cohort.steps[own], shot.steps[shot.still_frames])
        stills = own.start + stills.clip(0, own.stop - own.start - 1)

        def edge(still: int) -> int:
            after = int(stills[still]) + 1
            return after + int(
                np.r_[self._playback.motion[after : stills[still + 1] + 1], 0].argmax()
            )

        start = min(edge(first - 1), own.stop - 1) if first else own.start
        return slice(start, max(start + 1, edge(last)) if last < SAMPLE_FRAMES - 1 else own.stop)


def odd_views(cohort: Cohort, views: list[CameraStills]) -> Iterator[Finding]:
    """A camera gets one of these findings in an episode, as either swap also changes its view."""
    views = [view for view in views if view.has_peers]
    found = [each for pair in combinations(views, 2) for each in _swapped(cohort, *pair)]
    found += [each for view in views for each in (*view.swapped_colours(), *view.moved())]
    yield from {(each.episode, each.field): each for each in reversed(found)}.values()


def _swapped(cohort: Cohort, one: CameraStills, other: CameraStills) -> Iterator[Finding]:
    """The difference between two cameras' pictures is the reverse of that in the peers."""
    episodes, ones, others = np.intersect1d(one.episodes, other.episodes, True, True)
    for at in _reversed(one.means[ones] - other.means[others]) if len(ones) >= MIN_PEERS else ():
        for own, foreign in ((one, other), (other, one)):
            rows = cohort.rows_of(episodes[at])
            message = f"shows what {foreign.name} does in its peers, and the other way round."
            yield cohort.finding("cameras_swapped", rows, np.inf, message, own.name)


def _reversed(differences: Array) -> list[int]:
    """The episodes whose differences have the opposite signs to those of most others."""
    flat = differences.reshape(len(differences), -1)
    norms = np.linalg.norm(flat, axis=1)
    if np.median(norms) < np.sqrt(flat.shape[1]):  # there are none, to within a level
        return []
    flat /= norms[:, None] + 1e-9
    agreement = (flat @ flat.sum(axis=0) - 1) / (len(flat) - 1)
    middle, deviation = spread(agreement)
    limit = min(-middle / 2, middle - 4 * deviation)
    return np.flatnonzero((agreement < limit) & (middle > 0)).tolist()
