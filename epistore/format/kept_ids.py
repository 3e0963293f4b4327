"""Finding the ids that episodes keep in their attrs, without parsing the attrs of all."""

import re
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from epistore.core.fields import COUNT
from epistore.format.kinds import open_column
from epistore.format.part import ATTRS, KEPT_ID, Part

ID_PATTERN = "[0-9a-f]{16}(?:-[1-9][0-9]{0,14})?"

_KEPT = re.compile(f'"{re.escape(KEPT_ID)}":"({ID_PATTERN})"'.encode())
_EPISODES_PER_READ = 2**12


def kept_ids(part: Part) -> dict[int, str]:
    """The ids in a part's attrs, by the episode's number within the part."""
    ids = dict(_in_file(part))
    for amendment in part.amendments_to(ATTRS):
        for _, _, changes in amendment.spans:
            if found := _KEPT.search(changes):
                ids[amendment.episode] = found[1].decode()
    return ids


def _in_file(part: Part) -> Iterator[tuple[int, str]]:
    file, episodes = part.stored_column(ATTRS).file, part.entry.episodes
    ends = open_column(part.root / part.entry.path / ATTRS / "ends", COUNT, episodes).read()
    edges = np.clip([0, *ends[:-1:_EPISODES_PER_READ], file.rows], 0, file.rows)
    for start, stop in pairwise(np.unique(edges).tolist()):
        block = file.read_into(start, np.empty(stop - start, np.uint8))
        matches = list(_KEPT.finditer(block.data))
        numbers = ends.searchsorted([start + match.start() for match in matches], side="right")
        yield from zip(numbers.tolist(), (match[1].decode() for match in matches), strict=True)
