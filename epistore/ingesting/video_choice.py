"""Whether the codec "auto" keeps a source's video as it is, or decodes it.

Each function gives the reason to keep it, for the summary, or "" to decode it.
"""

from collections.abc import Iterator

from epistore.core.rows import EncodedImages, Rows, field_of
from epistore.core.video import EncodedVideo
from epistore.format.record import Record
from epistore.ingesting import store_source
from epistore.ingesting.settings import Settings
from epistore.sources.source import SourceEpisode

# Decoded frames are read at the speed of a copy, but only for as long as they fit in memory.
MAX_DECODED_BYTES = 8 * 2**30


def reason_in_source(settings: Settings, size: int, episodes: Iterator[SourceEpisode]) -> str:
    """Why this source's video is kept, if it is.

    `size` is that of all units, with video counted as decoded. So all shards decide alike.
    """
    if not _may_keep(settings):
        return ""
    if settings.format == store_source.FORMAT:
        return "the source is a store"
    if size <= MAX_DECODED_BYTES or (episode := next(episodes, None)) is None:
        return ""
    fields = list(filter(len, episode.fields.values()))
    video = sum(_step_bytes(rows) for rows in fields if isinstance(rows, EncodedVideo))
    is_large = size * video > MAX_DECODED_BYTES * sum(map(_step_bytes, fields))
    return f"it would take over {MAX_DECODED_BYTES / 2**30:g} GiB decoded" if is_large else ""


def reason_in_store(settings: Settings, record: Record) -> str:
    """Why an append keeps its video: the store has some, however little is appended."""
    has_video = any(part.format > 1 for part in record.parts)
    return "the store holds video" if has_video and _may_keep(settings) else ""


def _step_bytes(rows: Rows) -> int:
    """The bytes of one step, as a unit's size counts them."""
    return len(rows.files[0]) if isinstance(rows, EncodedImages) else field_of(rows).step_bytes


def _may_keep(settings: Settings) -> bool:
    return settings.codec == "auto" and settings.resize is None and settings.format is not None
