"""The bytes by which a saved loader state recognises its data.

They are a stored format: a change to any of them voids every saved checkpoint. So they are spelt
out here from plain strings and numbers, and not taken from how the samplers happen to be built. A
new option adds to them only when it is used.
"""

import hashlib
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from epistore.core.fields import MASKS
from epistore.sampling.anchors import Anchors
from epistore.sampling.episodes import Episodes
from epistore.sampling.window_spec import FieldWindow


def of_windows(windows: Mapping[str, FieldWindow], align: str) -> bytes:
    entries = (
        f"({str(name)!r}, {w.offsets.tolist()}, {bool(w.edge)}, '{w.fill!s}')"
        for name, w in windows.items()
    )
    return f"([{', '.join(entries)}], '{align}')".encode()


def of_transitions(keys: Iterable[str], n_step: int, gamma: float) -> bytes:
    return f"({[str(key) for key in keys]}, {int(n_step)}, {float(gamma)})".encode()


def of_mix(quotas: Sequence[int], sources: Sequence[bytes]) -> bytes:
    return f"({[int(quota) for quota in quotas]}, {[bytes(each) for each in sources]})".encode()


def of_data(episodes: Episodes, anchors: Anchors, names: Iterable[str]) -> bytes:
    """Where the anchors are, and the stored checksums of these fields in each episode."""
    digest = hashlib.sha256(anchors.ends.astype("<i8").tobytes())
    digest.update(np.stack([anchors.origins, episodes.lengths], axis=1).astype("<i8").tobytes())
    for name in (MASKS, *(name for name in names if name in episodes.fields)):
        digest.update(episodes.checksums(name).astype("<u4").tobytes())
    return digest.digest()


def digest_of(identity: bytes) -> str:
    return hashlib.sha256(identity).hexdigest()[:32]
