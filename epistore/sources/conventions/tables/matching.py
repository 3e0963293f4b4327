"""Which frame of a camera goes with each row of its table."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

import numpy as np

from epistore.core.caching import cached_property
from epistore.core.errors import SourceError
from epistore.core.rows import Array
from epistore.sources.conventions.step_table import squeezed
from epistore.sources.conventions.tables.cameras import TableCamera
from epistore.sources.conventions.tables.steps import StepArrays
from epistore.sources.source import Note

_TIME_NAME = re.compile(
    r"(?:t|times?|(?:time_?)?stamps?)(?:[_ (\[]+(?:[mun]?s|sec\w*)[)\]]?)?", re.I
)
_UNITS = {"seconds": 1.0, "milliseconds": 1e-3, "microseconds": 1e-6, "nanoseconds": 1e-9}
# Containers round a frame's time, some of them to a millisecond.
_ROUNDING_SECONDS = 1e-3
_MAX_OVERRUN_SECONDS = 1.0
# A camera has dropped out once its latest frame is older than both of these. MCAP has the same
# rule.
_SILENT_INTERVALS, _SILENT_SECONDS = 3, 0.2


class FrameMatches(NamedTuple):
    """The frame of each row, followed by that of the final observation if it has one."""

    positions: Array
    """Each row's frame, by its position in the video or among the images."""
    is_fresh: Array
    """False where the camera had dropped out, so that the frame is an earlier step's."""


@dataclass
class FrameMatcher:
    """Matches the frames of a camera to rows: by position, by the images' numbers, or by time."""

    steps: StepArrays
    span: range
    """The rows that the camera covers: those of one episode, or all."""
    final_rows: int
    """How many final observations the table has for those rows, beyond one observation for each
    row."""
    note: Note

    def frames_of(self, camera: TableCamera, times: Array) -> FrameMatches:
        """The frame of each row. `times` has the seconds of each frame of a video, or the number of
        each image."""
        count, length, extra = len(times), len(self.span), self.steps.options.extra_frames
        are_frame_numbers = bool(camera.numbers) and np.diff(times).min() == 1
        has_frame_per_row = count == length or (count == length + 1 and self.final_rows == 1)
        if has_frame_per_row and self.steps.options.timestamps in (None, "none"):
            self._note_match(camera, "position")
            if are_frame_numbers and times[-1] - times[0] >= count:
                self.note(f"the images of {camera.field} skip some numbers. Check for lost ones")
            return FrameMatches(np.arange(count), np.ones(count, bool))
        if are_frame_numbers and count < length == times[-1] - times[0] + 1:
            self._note_match(camera, "their numbers")
            wanted = times[0] + np.arange(length)
            return FrameMatches(times.searchsorted(wanted, "right") - 1, np.isin(wanted, times))
        if self._time_key and min(count, length) > 1 and not are_frame_numbers:
            return self._by_time(camera, times)
        if count > length and extra:
            self._note_match(camera, f"position, without the {extra} frames that have no step")
            kept = np.arange(count - length, count) if extra == "first" else np.arange(length + 1)
            return FrameMatches(kept, np.ones(len(kept), bool))
        remedy = (
            "If the frames that have no step are all at one end, say which with "
            "-o extra_frames=first or last; if the table has times, -o timestamps=KEY"
            if count > length
            else "Mend it, pass over such episodes with --skip-bad"
        )
        raise self._error(camera, f"it has {count} frames for {length} steps", remedy)

    @cached_property
    def _time_key(self) -> str | None:
        """The key of the rows' times, if any. Whole numbers called `t` or `time` count steps, and
        are no times."""
        if (key := self.steps.options.timestamps) is not None:
            self.steps.require_arrays("timestamps", {key} - {"none"})
            return None if key == "none" else key
        for key, array in self.steps.arrays.items():
            is_counter = array.dtype.kind in "iu" and key.lower() in ("t", "time")
            if _TIME_NAME.fullmatch(key) and array.shape[1:] in ((), (1,)) and not is_counter:
                return key
        return None

    def _by_time(self, camera: TableCamera, times: Array) -> FrameMatches:
        """Gives each row the last frame at or before its time."""
        counts = f"it has {len(times)} frames for {len(self.span)} steps"
        stamps = _as_numbers(
            self.steps.arrays[str(self._time_key)][self.span.start : self.span.stop]
        )
        if stamps.ndim != 1 or not (np.diff(stamps) > 0).all():
            cause = f"{counts}, and {self._time_key} is no rising time to match them by"
            raise self._error(camera, cause, "Name another with -o timestamps=KEY or none")
        # Units are a thousand times apart, so only one of them can make the durations agree.
        ratio = (times[-1] - times[0]) / (stamps[-1] - stamps[0])
        if camera.numbers:
            stamps, how = stamps * 1000 ** np.round(np.log10(ratio) / 3), "the images' names"
            wanted, rounding = stamps, 0.0
        else:
            unit = min(_UNITS, key=lambda unit: abs(np.log(_UNITS[unit] / ratio)))
            stamps = stamps * _UNITS[unit]
            start, how = self._start_of_video(stamps, times)
            wanted, rounding, how = stamps - start, _ROUNDING_SECONDS, f"{unit} {how}"
        period = np.median(np.diff(times))
        if not (times[0] - period < wanted[0] and wanted[-1] + rounding < times[-1] + period):
            cause = (
                f"{counts}, and their times do not agree: the frames span "
                f"{times[-1] - times[0]:.6g} and {self._time_key} {stamps[-1] - stamps[0]:.6g}"
            )
            remedy = (
                "If the camera ran longer at one end, say which with -o extra_frames=first or "
                "last, and add -o timestamps=none if it has one frame a step; else use --skip-bad"
            )
            raise self._error(camera, cause, remedy)
        self._note_match(
            camera, f"time: each step has the last frame up to its {self._time_key}, in {how}"
        )
        positions = (np.searchsorted(times, wanted + rounding, "right") - 1).clip(0)
        # Images may be numbered in any unit of time. No camera takes over 2 s for a frame.
        second = 1000.0 ** max(0, np.ceil(np.log10(period / 2) / 3)) if camera.numbers else 1
        usual = np.quantile(np.diff(times), 0.5, method="lower")
        max_age = max(_SILENT_INTERVALS * usual / second, _SILENT_SECONDS)
        ages = (wanted - rounding - times[positions]) / second
        return FrameMatches(positions, ages <= (self.steps.options.max_age or max_age))

    def _start_of_video(self, stamps: Array, times: Array) -> tuple[float, str]:
        """The table's time at the video's first frame, and words for a note on that. NaN if the
        video is so much longer than the table that it is unknown."""
        slack = np.median(np.diff(stamps)) + np.median(np.diff(times)) + _ROUNDING_SECONDS
        if self.steps.options.extra_frames == "first":
            return stamps[-1] - times[-1], "with the last step at the last frame"
        if self.steps.options.extra_frames or times[-1] - (stamps[-1] - stamps[0]) <= slack:
            return stamps[0], "with the first step at the first frame"
        # The times may count from the first frame. But with about one frame for each row, it is
        # more likely that the video states a wrong rate.
        has_frame_per_row = abs(len(times) - len(stamps)) <= 1
        if (
            stamps[0] >= 0
            and times[-1] - stamps[-1] <= _MAX_OVERRUN_SECONDS
            and not has_frame_per_row
        ):
            return 0, "from the first frame"
        return np.nan, ""

    def _note_match(self, camera: TableCamera, how: str) -> None:
        kind = "numbered images" if camera.numbers else "video"
        self.note(f"{camera.field} is the {kind} beside the table, matched by {how}")

    def _error(self, camera: TableCamera, cause: str, remedy: str) -> SourceError:
        return SourceError(
            f"{camera}, the camera of {self.steps.place}: {cause}. {remedy}, or leave the "
            f"camera out with --drop {camera.field}."
        )


def _as_numbers(cells: Array) -> Array:
    """Times as floats, with dates in seconds. Anything else gives an array that is not
    one-dimensional."""
    if cells.dtype.kind in "OU":
        dates: Sequence[str] = cells.tolist()
        with suppress(ValueError, TypeError):
            return np.array([datetime.fromisoformat(date).timestamp() for date in dates])
    return squeezed(cells).astype(np.float64) if cells.dtype.kind in "iuf" else np.empty((0, 0))
