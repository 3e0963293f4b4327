"""A text field of one episode, drawn as a coloured band for each run of equal steps."""

import zlib

from matplotlib import colormaps
from matplotlib.axes import Axes

from epistore.core.fields import MASKS
from epistore.inspection.wording import printable
from epistore.reading.timeline import Timeline, spans_of
from epistore.reading.view import View, episodes_of

# Light enough for black letters. A text has the same colour in every episode.
_COLOURS = [colormaps["Set3"](number) for number in range(12) if number != 8]  # 8 is grey
_LETTER_WIDTH, _MIN_LETTERS = 6.5, 4
# More bands than this are too thin for a line between them.
_MAX_OUTLINED = 200


def draw_bands(axes: Axes, view: View, episode: int, name: str) -> None:
    length = int(view.seq_lengths[episode])
    spans = [
        (start, stop, str(text))
        for start, stop, text in Timeline(episodes_of(view), name).spans(episode)
        if text
    ]
    axes.broken_barh(
        [(start - 0.5, stop - start) for start, stop, _ in spans],
        (0, 1),
        facecolors=[
            _COLOURS[zlib.crc32(ascii(text).encode()) % len(_COLOURS)] for *_, text in spans
        ],
        edgecolor="white",
        linewidth=1 if len(spans) <= _MAX_OUTLINED else 0,
    )
    # A text may run on until the next band starts.
    letters_per_step = axes.bbox.width / abs(axes.viewLim.width) / _LETTER_WIDTH
    ends = [*(start for start, _, _ in spans[1:]), length]
    for (start, _, text), end in zip(spans, ends, strict=False):
        if (room := int((end - start) * letters_per_step) - 1) >= min(len(text), _MIN_LETTERS):
            axes.text(start - 0.5, 0.45, f" {printable(text, room)}", va="center", clip_on=True)
    masks = spans_of(view.read(episode, fields=())[MASKS])
    masked = [(start - 0.5, stop - start) for start, stop, is_valid in masks if not is_valid]
    axes.broken_barh(masked, (0, 1), color="black", alpha=0.15, linewidth=0)
    axes.set(ylim=(0, 1), yticks=[])
