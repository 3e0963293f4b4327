"""Steps as the rows of a Parquet file."""

import io
import json
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from epistore.core.fields import Field
from epistore.core.rows import Array
from epistore.format import disk
from epistore.integrations.lerobot.export.language import TYPES, language_column
from epistore.integrations.lerobot.features import ServedFeature
from epistore.integrations.lerobot.steps import ServedSteps

_IMAGE = pa.struct({"bytes": pa.binary(), "path": pa.string()})
# By dtype and channels. LeRobot reads float depth from TIFF, as it writes it.
_IMAGE_FORMATS = {("uint8", channels): "PNG" for channels in (1, 2, 3, 4)} | {
    ("uint16", 1): "PNG",
    ("float32", 1): "TIFF",
}


def image_format(field: Field) -> str | None:
    """The kind of file that holds such a frame exactly, if there is one."""
    return _IMAGE_FORMATS.get((field.dtype.name, field.shape[2]))


def write_steps(path: Path, steps: ServedSteps, indices: range) -> None:
    """All features but the videos."""
    features = {key: f for key, f in steps.features.items() if f.dtype != "video"}
    images = {key: {"_type": "Image"} for key, feature in features.items() if feature.is_camera}
    schema = pa.schema(
        {
            key: TYPES[key] if feature.dtype == "language" else type_of(feature)
            for key, feature in features.items()
        },
        # LeRobot 0.3 learns only from this which columns are images.
        metadata={"huggingface": json.dumps({"info": {"features": images}})},
    )
    step_bytes = sum(feature.field.step_bytes for feature in features.values())
    disk.make_folder(path.parent)
    with pq.ParquetWriter(path, schema) as writer:
        for place in steps.blocks(indices, step_bytes):
            columns = [column_of(steps, key, *place) for key in features]
            writer.write_table(pa.Table.from_arrays(columns, schema=schema))


def column_of(steps: ServedSteps, key: str, episodes: Array, at: Array) -> Any:
    """A feature at one step of each of these episodes."""
    if (feature := steps.features[key]).dtype == "language":
        return language_column(steps, key, episodes, at)
    return _column(feature, steps.read(key, episodes, at)[:, 0])


def type_of(feature: ServedFeature) -> Any:
    if feature.is_camera:
        return _IMAGE
    if feature.dtype == "string":
        return pa.string()
    return _column(feature, np.empty((0, *feature.shape), feature.field.dtype)).type


def _column(feature: ServedFeature, values: Array) -> Any:
    if feature.is_camera:
        return pa.array([{"bytes": _image(frame, feature.field)} for frame in values], _IMAGE)
    if feature.dtype == "string":
        return pa.array(values.tolist(), pa.string())
    column = pa.array(values.reshape(-1))
    if len(feature.shape) == 1:
        width = feature.shape[0]
        return column if width == 1 else pa.FixedSizeListArray.from_arrays(column, width)
    for side in reversed(feature.shape):  # as LeRobot writes a matrix: lists of any length
        column = pa.ListArray.from_arrays(np.arange(0, len(column) + 1, side), column)
    return column


def _image(frame: Array, field: Field) -> bytes:
    file = io.BytesIO()
    picture = Image.fromarray(frame[..., 0] if frame.shape[2] == 1 else frame)
    picture.save(file, image_format(field), compress_level=1)
    return file.getvalue()
