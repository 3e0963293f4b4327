"""What the records show of leaves that `features.json` does not declare, or not fully."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from epistore.core.errors import EpisodeError, some_of
from epistore.core.images import is_image
from epistore.core.rows import Array, decode_text
from epistore.sources.formats.rlds.example import Example
from epistore.sources.formats.rlds.features import STEPS, UNKNOWN, Leaf
from epistore.sources.source import Note

_FLAGS = ("steps/is_first", "steps/is_last", "steps/is_terminal")
_RAGGED = re.compile(r"/ragged_(flat_values|row_lengths_[0-9]+)$")
# Control characters, and the surrogates that stand for bytes that are not UTF-8.
_NOT_TEXT = re.compile(r"[\x00-\x08\x0e-\x1f\udc80-\udcff]")
# Language Table spells its sentence as UTF-8 bytes, one per integer and filled up with zeros.
_INSTRUCTION_IN_BYTES = "steps/observation/instruction", (512,)


def step_count(example: Example) -> int:
    """An episode's number of steps. A record holds no shapes, but its flags have one value per
    step, and two of them outvote a wrong one."""
    if lengths := [len(example[key]) for key in _FLAGS if key in example]:
        return max(lengths, key=lengths.count)
    if any(key.startswith(STEPS) for key in example):
        raise EpisodeError(f"the record has no {_FLAGS[0]}, which RLDS needs to count the steps.")
    raise EpisodeError(
        f"the record is not an RLDS episode: it has no {STEPS} keys, only "
        f"{some_of(sorted(example)) or 'nothing'}. Read other TFRecords yourself, and pass the "
        "episodes to epistore.ingest."
    )


def complete(declared: Sequence[Leaf], samples: Sequence[Example], note: Note) -> list[Leaf]:
    """The declared leaves, and one for each other key of the steps. Every sample has steps."""
    known = {key for leaf in declared for key in leaf.keys}
    keys = {_RAGGED.sub("", key) for sample in samples for key in sample if key not in known}
    inferred = []
    for key in sorted(key for key in keys if key.startswith(STEPS)):
        if leaf := next(filter(None, (_step_leaf(key, sample) for sample in samples)), None):
            inferred.append(leaf)
    leaves = [_refined(leaf, samples, note) for leaf in (*declared, *inferred)]
    _note_guesses(leaves[len(declared) :], note)
    return leaves


def episode_leaf(key: str, values: Array) -> Leaf:
    """The leaf of an undeclared key outside the steps."""
    shape = () if len(values) == 1 else (len(values),)
    return Leaf(key, _dtype(values), shape, inferred=True)


def _step_leaf(key: str, example: Example) -> Leaf | None:
    leaf = Leaf(key, "", lengths=(UNKNOWN,), inferred=True)
    count = step_count(example)
    while (counts := f"{key}/ragged_row_lengths_{len(leaf.lengths) - 1}") in example:
        if example[counts].dtype != np.int64:
            return None
        leaf, count = replace(leaf, lengths=(*leaf.lengths, UNKNOWN)), int(example[counts].sum())
    values = example.get(leaf.values_key)
    if values is None or count <= 0 or not len(values) or len(values) % count:
        return None
    shape = () if len(values) == count else (len(values) // count,)
    return replace(leaf, dtype="bool" if key in _FLAGS else _dtype(values), shape=shape)


def _dtype(values: Array) -> str:
    return "string" if values.dtype == object else values.dtype.name


def _refined(leaf: Leaf, samples: Sequence[Example], note: Note) -> Leaf:
    """Decide, once for all episodes, whether strings or integers hold text, images or neither."""
    is_spelt = (leaf.key, leaf.shape) == _INSTRUCTION_IN_BYTES and leaf.encoding == "none"
    if len(leaf.lengths) != 1 or not (is_spelt or (leaf.dtype, leaf.shape) == ("string", ())):
        return leaf
    lists = [sample[leaf.key] for sample in samples if leaf.key in sample]
    if is_spelt:
        if all(each.dtype == np.int64 and not (each >> 8).any() for each in lists):
            note(f"{leaf.key} is a sentence spelt in bytes; it is stored as text")
            return replace(leaf, encoding="characters")
        return leaf
    strings = [string for each in lists if each.dtype == object for string in each if string]
    if strings and is_image(strings[0]):
        return replace(leaf, dtype="uint8", shape=(UNKNOWN,) * 3, encoding="image", inferred=True)
    # A declared string is text even if it is not UTF-8: the store keeps such bytes as they are.
    if leaf.inferred and any(_NOT_TEXT.search(decode_text(string)) for string in strings):
        return replace(leaf, dtype="binary")
    return leaf


def _note_guesses(leaves: Sequence[Leaf], note: Note) -> None:
    numbers = [leaf for leaf in leaves if leaf.dtype != "bool" and leaf.encoding == "none"]
    guesses = {
        "dtypes and shapes cannot be inferred, so these are flat float32 or int64": [
            leaf.key for leaf in numbers if leaf.is_numeric
        ],
        "these may be encoded tensors, and are kept as bytes": [
            leaf.key for leaf in leaves if leaf.dtype == "binary"
        ],
        "these are taken as their image files say (float32 depth would look like RGBA)": [
            leaf.key for leaf in leaves if leaf.encoding == "image"
        ],
    }
    for guess, keys in guesses.items():
        if keys:
            note(f"with no entry in a features.json, {guess}: {some_of(keys, 40)}")
