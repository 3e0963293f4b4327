"""What a part says about itself when no record describes it."""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from epistore.core.caching import cached_property
from epistore.core.errors import StoreError
from epistore.core.fields import BYTES, COUNT, FLAG, MASKS, TEXT, Field, dtype_named
from epistore.format import disk, nodes
from epistore.format.kinds import open_column
from epistore.format.part import CHECKSUMS, SEQ_LENGTHS, Part, PartHeader, is_per_step, pack_lengths
from epistore.format.record import PARTS, PartEntry, is_generated

_SAMPLED_CELLS = 1000


class FoundPart:
    def __init__(self, root: Path, path: str) -> None:
        self.path = path
        self._root, self._folder = root, root / path
        attributes = nodes.attributes_of(nodes.read_document(self._folder))
        header = nodes.parse(self._folder, attributes, PartHeader)
        self.written = header.written if "written" in attributes else None
        """When the part was written. None for a part of 0.1."""
        self.time = self.written or (self._folder / nodes.METADATA).stat().st_mtime
        self.is_addition = SEQ_LENGTHS not in header.columns
        self.names = [name for name in header.columns if is_per_step(name) and name != MASKS]
        self.counts = self._rows(CHECKSUMS), self._rows(self.names[0])
        """The numbers of the part's episodes and steps."""

    @property
    def size(self) -> int:
        return disk.size(self._folder)

    @cached_property
    def marks(self) -> list[bytes]:
        """For each episode, bytes that are the same wherever it was copied to."""
        part = Part(self._root, PartEntry(self.path, *self.counts), {})
        table = np.stack([part.checksums(name) for name in sorted(self.names)], axis=1)
        return [row.tobytes() for row in table]

    def entry(self) -> PartEntry:
        episodes, steps = self.counts
        lengths = open_column(self._folder / SEQ_LENGTHS, COUNT, episodes).read()
        masked = steps - np.count_nonzero(open_column(self._folder / MASKS, FLAG, steps).read())
        fields = self.fields({}, lambda line: None)
        columns = (open_column(self._folder / name, fields[name], steps) for name in fields)
        format = max(column.codec.format for column in columns)
        return PartEntry(self.path, episodes, steps, int(masked), {}, format, pack_lengths(lengths))

    def fields(self, known: Mapping[str, Field], note: Callable[[str], None]) -> dict[str, Field]:
        return {name: known.get(name) or self._field(name, note) for name in self.names}

    def _field(self, name: str, note: Callable[[str], None]) -> Field:
        document = nodes.read_document(self._folder / name)
        if document["node_type"] == "array":
            dtype = (nodes.attributes_of(document) or {}).get("dtype", document["data_type"])
            return Field(dtype_named(dtype), tuple(document["shape"][1:]))
        steps = self.counts[1]
        cells = open_column(self._folder / name, BYTES, steps).read(0, min(steps, _SAMPLED_CELLS))
        is_text = all(cell.decode(errors="ignore").encode() == cell for cell in cells)
        field = TEXT if is_text and not any(b"\0" in cell for cell in cells) else BYTES
        note(f"{name} may be text, bytes or ragged: the parts do not say. It is taken as {field}")
        return field

    def _rows(self, name: str) -> int:
        folder = self._folder / name
        if nodes.read_document(folder)["node_type"] == "group":
            folder /= "ends"
        return int(nodes.read_document(folder)["shape"][0])


def find_parts(
    root: Path, is_wanted: Callable[[str], bool], note: Callable[[str], None]
) -> list[FoundPart]:
    """The wanted parts that are whole, in the order in which they were written."""
    found = []
    for document in sorted(root.glob(f"{PARTS}/*/{nodes.METADATA}")):
        path = f"{PARTS}/{document.parent.name}"
        if is_generated(document.parent.name) and is_wanted(path):
            try:
                part = FoundPart(root, path)
                if not part.is_addition:
                    part.entry()
                found.append(part)
            except (StoreError, LookupError, TypeError, ValueError) as error:
                cause = str(error).removesuffix(nodes.DAMAGE_REMEDY)
                note(f"{path} cannot be read, so it is left out, and `clean` deletes it: {cause}")
    return sorted(found, key=lambda part: part.time)
