"""Writing a picture or a video of some episodes: which fields it shows, and where it goes."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from epistore.core.errors import UsageError, some_of
from epistore.core.fields import TEXT, in_group, is_frames
from epistore.core.indices import select_fields
from epistore.core.progress import Progress
from epistore.inspection.film import MAX_FRAMES, write_film
from epistore.inspection.filmstrip import draw_filmstrips
from epistore.inspection.roles import is_camera, is_floats, is_identifier, is_numbers
from epistore.reading.timeline import Timeline
from epistore.reading.view import View, episodes_of

_STILLS = (".png", ".jpg", ".jpeg")
# Of cameras, of texts, of curves and of labels.
_MAX_DEFAULT = 6
_MAX_FIELDS = 64


def fields_to_show(view: View, patterns: Sequence[str]) -> tuple[list[str], list[str]]:
    """The fields that are shown, and those that would be if there were room."""
    fields = view.fields
    texts = [name for name, field in fields.items() if field.kind == "text"]
    # 0.1 and 0.2 kept a task that changes in the attrs, and in no text field.
    texts += [
        key
        for key in ("task", "subtask")
        if key not in fields and Timeline(episodes_of(view), key).changes
    ]
    if patterns:
        names = select_fields(patterns, dict.fromkeys([*fields, *texts]))
        names = [name for name in names if name in texts or is_numbers(fields[name])]
        if not names:
            raise UsageError(f"--field {some_of(patterns)} has no frames, numbers or text to draw.")
        return names[:_MAX_FIELDS], names[_MAX_FIELDS:]
    names = [name for name, field in fields.items() if is_numbers(field)]
    labels = [name for name in names if fields[name].origin == "label"]
    bands = [name for name in texts if not in_group(name, "infos")]
    if not (names or bands):
        raise UsageError(f"{view.path}: it has nothing to draw. See `epistore info`.")
    cameras = [name for name in names if is_frames(name)]
    groups = ("actions", "rewards") if cameras else ("observations", "actions", "rewards")
    curves = [name for group in groups for name in names if in_group(name, group)]
    if not cameras and not any(in_group(name, "observations") for name in names):
        # The state goes by some name of the source's own.
        others = [n for n in names if is_floats(fields[n]) and not is_identifier(n)]
        curves = list(dict.fromkeys(curves + others)) or names
    kept = sorted(curves, key=lambda name: (name != "rewards", not in_group(name, "actions")))
    left_out = [name for group in (cameras, bands, kept, labels) for name in group[_MAX_DEFAULT:]]
    shown = dict.fromkeys(cameras + bands + curves + labels)
    return [name for name in shown if name not in left_out], left_out


@np.errstate(all="ignore")
def write_picture(
    view: View, episodes: Sequence[int], names: Sequence[str], path: Path, progress: Progress
) -> None:
    """The suffix says what kind. A file of that name is replaced only by a whole picture."""
    suffix = path.suffix.lower()
    if suffix not in (*_STILLS, *MAX_FRAMES):
        raise UsageError(f"{path}: its suffix says what to write. Use .png, .jpg, .mp4 or .gif.")
    if Path(os.path.realpath(path)).is_relative_to(view.path):
        raise UsageError(f"{path}: that is inside the store. Name another place with --output.")
    cameras = [name for name in names if is_camera(name, view.fields.get(name, TEXT))]
    curves = [name for name in names if name not in cameras]
    try:
        with tempfile.TemporaryDirectory(prefix=".epistore-", dir=path.parent) as folder:
            draft = Path(folder, f"draft{suffix}").absolute()
            if suffix in _STILLS:
                draw_filmstrips(view, episodes, cameras, curves, progress).save(draft, quality=92)
            else:
                write_film(view, episodes, cameras, curves, draft, progress)
            draft.replace(path)
    except OSError as error:
        raise UsageError(
            f"{path}: cannot be written ({error.strerror or error}). "
            "Name another place with --output."
        ) from error
