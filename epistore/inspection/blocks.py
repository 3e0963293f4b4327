"""Reading chosen steps of one field of a stored episode, a block at a time."""

from collections.abc import Iterator

from epistore.core.rows import BLOCK_BYTES, Array
from epistore.format.codecs import VIDEO
from epistore.reading.view import View, episodes_of

# Each block has a fixed cost, so this holds a usual episode of small frames.
_STEP_BLOCK_BYTES = 2**23
# Each read of video starts again at a keyframe, so its blocks are much larger.
_VIDEO_BLOCK_BYTES = 2**27
_MAX_BLOCK_ROWS = 2**15


def read_blocks(view: View, episode: int, name: str, steps: Array) -> Iterator[Array]:
    stored = episodes_of(view)
    part, _ = stored.snapshot.locate(int(stored.indices[episode]))
    size = _VIDEO_BLOCK_BYTES if part.column(name).codec is VIDEO else _STEP_BLOCK_BYTES
    for block in in_blocks(steps, view.fields[name].step_bytes, size):
        yield view.read(episode, block, [name])[name]


def in_blocks(rows: Array, row_bytes: int, size: int = BLOCK_BYTES) -> Iterator[Array]:
    stride = min(max(1, size // max(1, row_bytes)), _MAX_BLOCK_ROWS)
    return (rows[at : at + stride] for at in range(0, len(rows), stride))
