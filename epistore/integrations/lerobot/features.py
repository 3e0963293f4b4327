"""Which LeRobot feature each field of a store becomes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from epistore.core.fields import COUNT, MASKS, Field, is_bfloat16, is_frames
from epistore.core.lerobot_keys import IS_MASKS, usual_key
from epistore.core.lerobot_language import EVENTS, PERSISTENT

BOOKKEEPING = {
    "timestamp": Field(np.dtype(np.float32)),
    "frame_index": COUNT,
    "episode_index": COUNT,
    "index": COUNT,
    "task_index": COUNT,
}
# LeRobot gives these keys a meaning of its own, whatever is declared for them.
_RESERVED = (*BOOKKEEPING, "task", PERSISTENT, EVENTS)
_MAX_AXES = 5


class ServedFeature(NamedTuple):
    name: str | None
    """The field that holds it, or None if it is computed."""
    field: Field
    dtype: str
    """LeRobot's word for it: "video", "image", "string", "language" or a NumPy dtype."""

    @property
    def is_camera(self) -> bool:
        return self.dtype in ("video", "image")

    @property
    def is_depth(self) -> bool:
        """Whether it is a camera whose values keep their unit.

        Other cameras are scaled from 0..255 to 0..1.
        """
        return self.is_camera and self.field.dtype != np.uint8

    @property
    def shape(self) -> tuple[int, ...]:
        return self.field.shape or (1,)

    @property
    def has_statistics(self) -> bool:
        return self.field.kind == "array"

    def declaration(self, depth_unit: str | None) -> dict[str, Any]:
        """The feature's entry in `info.json`."""
        names = ("height", "width", "channels") if self.is_camera else self.field.names
        unit = {"depth_unit": depth_unit} if depth_unit else {}
        info = {"info": {"is_depth_map": True, **unit}} if self.is_depth else {}
        if self.name == MASKS:
            info = {"info": {IS_MASKS: True}}
        return {"dtype": self.dtype, "shape": self.shape, "names": names and list(names), **info}


def features_of(
    fields: Mapping[str, Field], source_keys: Mapping[str, str]
) -> dict[str, ServedFeature]:
    """The fields that LeRobot has a type for, by key, and then the columns that it computes."""
    keys = dict(source_keys)
    if not {"observations", "observations/state"} & fields.keys():
        keys.setdefault("states", "observation.state")
    features: dict[str, ServedFeature] = {}
    for name, field in fields.items():
        if dtype := _dtype(name, field):
            # A camera's key becomes the name of a folder, so none has a slash.
            key = str(keys.get(name) or usual_key(name)).replace("/", ".")
            while key in features or key in _RESERVED:
                key = f"extra.{key}"
            features[key] = ServedFeature(name, field, dtype)
    return features | {key: ServedFeature(None, f, f.dtype.name) for key, f in BOOKKEEPING.items()}


def _dtype(name: str, field: Field) -> str | None:
    if field.kind == "text":
        return "string"
    is_real = field.dtype.kind in "biuf" and not is_bfloat16(field.dtype)
    if field.kind != "array" or not is_real or not field.step_bytes or len(field.shape) > _MAX_AXES:
        return None
    if is_frames(name) and len(field.shape) == 3:
        return "video" if field.dtype == np.uint8 and field.shape[2] == 3 else "image"
    return field.dtype.name
