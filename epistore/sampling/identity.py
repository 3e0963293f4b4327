"""The bytes by which a saved loader state recognises its data.

They are a stored format: a change to any of them voids every saved checkpoint. So they are spelt
out here from plain strings and numbers, and not taken from how the samplers happen to be built. A
new option adds to them only when it is used. Text and ragged fields count only if they were asked
for by name, since there are saved states of default samples that did not hold them.
"""

import hashlib
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from epistore.core.fields import MASKS
from epistore.sampling.anchors import Anchors, FlaggedSteps
from epistore.sampling.episodes import Episodes
from epistore.sampling.rate import Rate
from epistore.sampling.window_spec import FieldWindow


def of_windows(windows: Mapping[str, FieldWindow], align: str) -> bytes:
    entries = (
        f"({str(name)!r}, {w.offsets.tolist()}, {bool(w.edge)}, '{w.fill!s}')"
        for name, w in windows.items()
    )
    return f"([{', '.join(entries)}], '{align}')".encode()


def of_transitions(keys: Iterable[str], n_step: int, gamma: float) -> bytes:
    return f"({[str(key) for key in keys]}, {int(n_step)}, {float(gamma)})".encode()


def of_mix(quotas: Sequence[int], sources: Sequence[bytes], is_exact: bool) -> bytes:
    """`sources` holds the identity of each source."""
    both = f"({[int(quota) for quota in quotas]}, {[bytes(each) for each in sources]})"
    return (f"{both}exact" if is_exact else both).encode()


def of_flagged_steps(steps: FlaggedSteps) -> bytes:
    return b"anchors" + hashlib.sha256(steps.runs.astype("<i8").tobytes()).digest()


def of_rate(rate: Rate) -> bytes:
    ratios = [f"{ratio.numerator}/{ratio.denominator}" for ratio in rate.steps_per_tick]
    episodes = hashlib.sha256(rate.fps_index.astype("<i8").tobytes()).digest()
    return f"rate{ratios}".encode() + episodes


def of_latest(counts: Mapping[str, int]) -> bytes:
    return f"latest{[[str(name), int(count)] for name, count in counts.items()]}".encode()


def of_goals(goals: Mapping[str, Iterable[float | None]]) -> bytes:
    entries = [[str(name), *(x if x is None else float(x) for x in g)] for name, g in goals.items()]
    return f"goals{entries}".encode()


def of_keys(keys: Iterable[str]) -> bytes:
    """For `map` and `rename`, which count only by their keys: a function has no lasting bytes."""
    return f"keys{sorted(map(str, keys))}".encode()


def of_data(episodes: Episodes, anchors: Anchors, names: Iterable[str]) -> bytes:
    """Where the anchors are, and the stored checksums of these fields in each episode."""
    digest = hashlib.sha256(anchors.ends.astype("<i8").tobytes())
    digest.update(np.stack([anchors.origins, episodes.lengths], axis=1).astype("<i8").tobytes())
    for name in (MASKS, *(name for name in names if name in episodes.fields)):
        digest.update(episodes.checksums(name).astype("<u4").tobytes())
    return digest.digest()


def digest_of(identity: bytes) -> str:
    return hashlib.sha256(identity).hexdigest()[:32]
