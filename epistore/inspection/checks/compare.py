"""All the checks that compare the episodes of a cohort."""

from collections.abc import Mapping
from itertools import chain

import numpy as np

from epistore.inspection.checks.cohort import Cohort
from epistore.inspection.checks.following import not_following
from epistore.inspection.checks.footage import Footage, is_photo
from epistore.inspection.checks.leaps import clock_faults, spikes_and_jumps, stuck_actions
from epistore.inspection.checks.pace import idle, never_moving, odd_lengths, rests_and_stalls
from epistore.inspection.checks.playback import Playback
from epistore.inspection.checks.views import CameraStills, odd_views
from epistore.inspection.finding import Finding


class Comparison:
    """Numbers and cameras are checked apart, since numbers are read so much sooner."""

    @np.errstate(all="ignore")
    def __init__(self, cohort: Cohort) -> None:
        self._cohort = cohort
        self._resting, self._stalled = rests_and_stalls(cohort)

    @np.errstate(all="ignore")
    def of_numbers(self) -> list[Finding]:
        cohort, resting = self._cohort, self._resting
        if not len(cohort):
            return []
        checks = (
            odd_lengths(cohort),
            idle(cohort, resting),
            never_moving(cohort, resting),
            spikes_and_jumps(cohort),
            stuck_actions(cohort, resting),
            not_following(cohort, self._stalled),
            clock_faults(cohort),
        )
        return list(chain.from_iterable(checks))

    @np.errstate(all="ignore")
    def of_cameras(self, footage: Mapping[str, Mapping[int, Footage]]) -> list[Finding]:
        """`footage` is by camera, and then by the store's own episode number."""
        cohort, found, views = self._cohort, list[Finding](), []
        for name, shots in footage.items() if len(cohort) else ():
            playback = Playback(cohort, name, shots)
            found += playback.findings(self._resting)
            if is_photo(cohort.fields[name]):
                views.append(CameraStills(cohort, name, shots, playback))
        return [*found, *odd_views(cohort, views)]
