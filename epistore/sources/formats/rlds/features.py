"""TFDS's `features.json`, in each of its dialects, as a flat list of leaves."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from epistore.core.errors import SourceError
from epistore.core.fields import dtype_named
from epistore.io.file import File
from epistore.sources.containers.json_lines import parse_json, read_json

UNKNOWN = -1
STEPS = "steps/"

Encoding = Literal["none", "bytes", "zlib", "image", "characters"]

_ENCODINGS: dict[str, Encoding] = {"none": "none", "bytes": "bytes", "zlib": "zlib"}
# The older dialect has only the class name to go by.
_KINDS = {
    "FeaturesDict": "featuresDict", "Dataset": "sequence", "Sequence": "sequence",
    "Tensor": "tensor", "Scalar": "tensor", "Audio": "audio", "Image": "image", "Video": "video",
    "Text": "text", "ClassLabel": "classLabel", "BBoxFeature": "boundingBox",
}  # fmt: skip


@dataclass(frozen=True)
class Leaf:
    """A feature that holds values, as opposed to other features."""

    key: str
    dtype: str
    """A NumPy name, "string" for text, or "binary" for strings that are not text."""
    shape: tuple[int, ...] = ()
    encoding: Encoding = "none"
    """One of TFDS's own three, "image" for an image file, or "characters" for text with one integer
    per byte."""
    lengths: tuple[int, ...] = ()
    """The lengths of the sequences that it lies in, outermost first. An episode's steps are such a
    sequence."""
    optional: bool = False
    inferred: bool = False

    @property
    def is_per_step(self) -> bool:
        return self.key.startswith(STEPS) and bool(self.lengths)

    @property
    def is_numeric(self) -> bool:
        return self.dtype not in ("string", "binary")

    @property
    def values_key(self) -> str:
        return self._flat(f"{self.key}/value" if self.shapes_key else self.key)

    @property
    def shapes_key(self) -> str | None:
        """The key under which a record stores each value's shape. None if at most one dimension is
        unknown, since the size then tells it."""
        is_stored = self.encoding in ("bytes", "zlib") and self.shape.count(UNKNOWN) > 1
        return self._flat(f"{self.key}/shape") if is_stored else None

    @property
    def row_lengths_keys(self) -> list[str]:
        """The keys of the lengths of each sequence inside another, outermost first."""
        return self._row_lengths(f"{self.key}/value" if self.shapes_key else self.key)

    @property
    def keys(self) -> list[str]:
        """All the keys of a record that belong to it."""
        shapes = [self.shapes_key, *self._row_lengths(f"{self.key}/shape")]
        return [self.values_key, *self.row_lengths_keys, *filter(None, shapes)]

    def _flat(self, key: str) -> str:
        return f"{key}/ragged_flat_values" if len(self.lengths) > 1 else key

    def _row_lengths(self, key: str) -> list[str]:
        return [f"{key}/ragged_row_lengths_{level}" for level in range(len(self.lengths) - 1)]


def read_features(file: File) -> list[Leaf]:
    """The declared leaves. A kind of feature that is not known here is left to inference."""
    root = read_json(file)
    try:
        if _content(root)[0] != "featuresDict":
            raise ValueError("its top level is not a FeaturesDict")
        return sorted(_leaves(root, ""), key=lambda leaf: leaf.key)
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        cause = error if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"
        raise SourceError(
            f"{file}: not a feature description as TFDS writes them ({cause}). Fetch it again, "
            "or move it away to have the fields inferred from the records."
        ) from error


def _leaves(node: Any, key: str) -> Iterator[Leaf]:
    kind, content = _content(node)
    match kind:
        case "featuresDict":
            # A name may hold "/" itself, so keys are built up and never taken apart.
            for name, child in content.get("features", {}).items():
                yield from _leaves(child, f"{key}/{name}" if key else name)
        case "sequence":
            length = _dimension(content.get("length"))
            for leaf in _leaves(content["feature"], key):
                yield replace(leaf, lengths=(length, *leaf.lengths))
        case "audio" if content.get("lazyDecode") or content.get("lazy_decode"):
            yield Leaf(key, "binary")
        case "tensor" | "audio":
            encoding = _ENCODINGS[(content.get("encoding") or "none").lower()]
            optional = bool(content.get("optional"))
            yield Leaf(key, _dtype(content), _shape(content), encoding, optional=optional)
        case "image" | "video":
            shape = _shape(content)
            lengths, shape = (shape[:1], shape[1:]) if kind == "video" else ((), shape)
            yield Leaf(key, _dtype({"dtype": "uint8"} | content), shape, "image", lengths)
        case "text":
            yield Leaf(key, "string")
        case "classLabel":
            yield Leaf(key, "int64")
        case "boundingBox":
            yield Leaf(key, "float32", (4,))


def _content(node: Any) -> tuple[str | None, Any]:
    """The kind of a node, and what it says of itself."""
    if "type" not in node:
        return next(((kind, node[kind]) for kind in _KINDS.values() if kind in node), (None, None))
    kind, content = _KINDS.get(node["type"].rpartition(".")[2]), node["content"]
    if isinstance(content, str):
        content = parse_json(content.encode(), node["type"])
    is_bare_dict = kind == "featuresDict" and not node.get("proto_cls")
    return kind, {"features": content} if is_bare_dict else content


def _dtype(content: Any) -> str:
    name = content["dtype"]
    return "string" if name in ("string", "str", "object") else dtype_named(name).name


def _shape(content: Any) -> tuple[int, ...]:
    shape = content.get("shape", ())
    return tuple(map(_dimension, shape.get("dimensions", ()) if isinstance(shape, dict) else shape))


def _dimension(size: Any) -> int:
    if size is not None and int(size) < UNKNOWN:
        raise ValueError(f"a dimension is {size}")
    return UNKNOWN if size is None else int(size)
