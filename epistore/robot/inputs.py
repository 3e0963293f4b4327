"""One field as the robot gives it: checked, and brought to the size that training saw."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from epistore.core.errors import UsageError
from epistore.core.fields import BYTES, TEXT, Field, dtype_named, is_bfloat16
from epistore.core.resize import Resize
from epistore.core.rows import Array, to_numpy
from epistore.sampling.window_spec import FieldWindow


def parse_field(text: str) -> Field:
    """The reverse of `str(field)`, as in "float32[16, 2]"."""
    if text in ("text", "bytes"):
        return TEXT if text == "text" else BYTES
    found = re.fullmatch(r"(\w+)\[([-0-9, ]*)\]", text)
    if found is None:
        raise ValueError(f"{text!r} is not a type such as float32[7]")
    dtype = np.dtype(object) if found[1] == "object" else dtype_named(found[1])
    shape = tuple(int(edge) for edge in found[2].split(",") if edge)
    return Field(dtype, shape, "ragged" if -1 in shape else "array")


class RobotInput:
    def __init__(self, name: str, entry: Mapping[str, Any]) -> None:
        """`entry` is one of the document's "fields"."""
        self.name = name
        self.stored = parse_field(entry["type"])
        self.is_required = bool(entry["required"])
        self.has_mask = "pad" in entry
        self._ingest_resizes = [Resize(**each) for each in entry.get("ingest_resizes", ())]
        self._resize = Resize(**entry["resize"]) if "resize" in entry else None
        served, pad = parse_field(entry.get("served", entry["type"])), entry.get("pad", "zeros")
        if served.kind == "array" and served.dtype.hasobject:
            served = TEXT  # an attr, so that a function of map gets "" where the robot gives none
        fill = None
        if pad not in ("zeros", "edge"):
            fill = np.array(float(pad) if isinstance(pad, str) else pad).astype(served.dtype)
        offsets = np.array(entry.get("offsets", 0), np.int64)
        self.window = FieldWindow(served, offsets, pad == "edge", fill)

    def prepare(self, value: Any) -> Any:
        """The value as a window holds it. It is a copy, since a camera may reuse its buffer."""
        field = self.stored
        if field.dtype.hasobject:
            if not isinstance(value, {"text": str, "bytes": bytes}.get(field.kind, object)):
                raise self._wrong_value_error(f"a {type(value).__name__}")
            return value
        array = self._with_dtype(value)
        resizes = [self._resize] if self._resize else []
        if self._ingest_resizes and array.shape != field.shape:
            fits = array.shape[2:] == field.shape[2:] and array.size > 0
            resizes = self._ingest_resizes + resizes
        else:
            pairs = zip(array.shape, field.shape, strict=False)
            fits = array.ndim == len(field.shape) and all(edge in (n, -1) for n, edge in pairs)
        if not fits:
            raise self._wrong_value_error(Field(array.dtype, array.shape))
        for resize in resizes:
            size = resize.height, resize.width, *array.shape[2:]
            array = resize.apply(array, np.empty(size, array.dtype))
        return array if resizes else array.copy()

    def __str__(self) -> str:
        return f"{self.stored}{' of any height and width' if self._ingest_resizes else ''}"

    def _with_dtype(self, value: Any) -> Array:
        """The value in the store's dtype. Another width will do, since simulators give float64.

        Another kind of number is refused: it is likely in other units too, as frames from 0 to 1
        are.
        """
        dtype = self.stored.dtype
        try:
            array = to_numpy(value)
        except ValueError:
            raise self._wrong_value_error("rows of several lengths") from None
        if array.dtype == dtype:
            return array
        found, wanted = (_kind_of(each) for each in (array.dtype, dtype))
        is_plain = isinstance(value, int | list | tuple)  # Python's 0 may stand for 0.0
        if wanted == "f" and (found == "f" or (found == "i" and is_plain)):
            return array.astype(dtype)
        is_image = len(self.stored.shape) == 3
        if found == wanted == "i" and not is_image and (array.astype(dtype) == array).all():
            return array.astype(dtype)
        raise self._wrong_value_error(Field(array.dtype, array.shape))

    def _wrong_value_error(self, found: object) -> UsageError:
        return UsageError(
            f"{self.name!r} is {found}, and training had {self}. "
            "Give one step, with the dtype and the units that the store has."
        )


def _kind_of(dtype: np.dtype[Any]) -> str:
    return "f" if is_bfloat16(dtype) else dtype.kind.replace("u", "i")
