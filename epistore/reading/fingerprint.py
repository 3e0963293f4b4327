"""A short name for exactly what a view holds, made from its checksums."""

import hashlib

import numpy as np

from epistore.core.fields import FINAL, MASKS
from epistore.core.rows import Array
from epistore.format.part import ATTRS, Part
from epistore.reading.episodes import StoredEpisodes


def fingerprint_of(episodes: StoredEpisodes) -> str:
    """The same wherever the store lies, and however its episodes are laid out in parts."""
    fields = sorted((name, str(field), field.names) for name, field in episodes.fields.items())
    digest = hashlib.sha256(ascii(fields).encode())
    if len(episodes):
        digest.update(episodes.lengths.astype("<i8").tobytes())
        for name in (ATTRS, MASKS, *sorted(episodes.fields)):
            digest.update(episodes.checksums(name).astype("<u4").tobytes())
            digest.update(_final_checksums(episodes, name).astype("<i8").tobytes())
    return digest.hexdigest()[:16]


def _final_checksums(episodes: StoredEpisodes, name: str) -> Array:
    """The checksum of each episode's final observation in a field, or -1 where it has none."""

    def of_part(part: Part) -> Array:
        if name not in part.has_final:
            return np.full(part.entry.episodes, -1)
        checksums = part.checksums(f"{FINAL}/{name}").astype(np.int64)
        return np.where(part.has_final[name], checksums, -1)

    checksums: Array = np.concatenate(episodes.snapshot.each_part(of_part))[episodes.indices]
    return checksums
