"""What the summary of an ingest says about its cameras."""

from collections.abc import Mapping, Sequence

from epistore.core.errors import some_of
from epistore.core.fields import is_frames, without_next
from epistore.core.sizes import byte_size
from epistore.format.codecs import VIDEO
from epistore.format.column import Column
from epistore.format.part import Part
from epistore.ingesting.plan import IngestPlan

# From so many frames decoded in vain for each one that is read, shuffled reads are slow.
_LONG_LEAD_IN = 5
# A store so many times its source is worth a note, unless the difference is too small to matter.
_INFLATED_RATIO, _INFLATED_BYTES = 2, 2**18
_VIDEO_SUFFIXES = (".mp4", ".mov", ".mkv", ".webm", ".avi")


def camera_summary(plan: IngestPlan, parts: Sequence[Part]) -> tuple[list[str], list[str]]:
    """The lines and the notes for the parts that an ingest wrote. No frame is decoded."""
    names = list(parts[0].fields) if parts else []
    cameras = {n: [part.column(n) for part in parts] for n in names if is_frames(without_next(n))}
    if not cameras:
        return [], []
    has_video = any(column.codec is VIDEO for columns in cameras.values() for column in columns)
    notes = keyframe_notes(cameras)
    if has_video and plan.keeps_video:
        notes.insert(0, keeping_note(plan))
    size = sum(part.column(name).size for part in parts for name in names)
    lines, remarks = _compared(size, plan.file_sizes(), has_video)
    return lines, [*notes, *remarks]


def keeping_note(plan: IngestPlan) -> str:
    return f"the video is kept as it is, since {plan.keeps_video}; --codec raw decodes it"


def keyframe_notes(cameras: Mapping[str, Sequence[Column]]) -> list[str]:
    """One note for all cameras whose keyframes are far apart, if there are any."""
    lead_ins = {
        name: sum(c.lead_in * c.rows for c in columns) / max(1, sum(c.rows for c in columns))
        for name, columns in cameras.items()
    }
    if not (slow := [name for name, lead_in in lead_ins.items() if lead_in >= _LONG_LEAD_IN]):
        return []
    return [
        f"the keyframes of {some_of(slow)} are far apart, so a read at random first decodes about "
        f"{max(lead_ins.values()):.0f} other frames. Train with Loader(shuffle_buffer=...), or "
        "ingest the store again with --codec h264"
    ]


def _compared(size: int, files: dict[str, int], has_video: bool) -> tuple[list[str], list[str]]:
    """The lines and the notes on the size. Only notes reach a caller in Python."""
    if not (source := sum(files.values())):
        return [], []
    ratio = f"{size / source:,.0f}" if size >= 100 * source else f"{size / source:.3g}"
    sizes = f"{byte_size(size)}: {ratio} times their source files' {byte_size(source)}"
    video = sum(size for name, size in files.items() if name.lower().endswith(_VIDEO_SUFFIXES))
    remedy = f"The source's video was decoded; --codec keep stores its {byte_size(video)}"
    remedies = [remedy] if video and not has_video else []
    if size > _INFLATED_RATIO * source + _INFLATED_BYTES:
        return [], [". ".join([f"the new episodes take {sizes}", *remedies])]
    return [f"{line}." for line in (f"They take {sizes}", *remedies)], []
