"""The `tf.train.Example` message, parsed without TensorFlow."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import numpy as np

from epistore.core.errors import EpisodeError
from epistore.core.rows import Array, object_rows

_LISTS = ("bytes_list", "float_list", "int64_list")


class Example(Mapping[str, Array]):
    """Each key's values, flat: float32, int64, or `bytes` objects. A list is copied when asked."""

    def __init__(self, payload: bytes) -> None:
        from google.protobuf.message import DecodeError

        try:
            message = _example_class().FromString(payload)
        except DecodeError as error:
            raise EpisodeError("the record is not a tf.train.Example, as RLDS needs.") from error
        self._features = {entry.key: entry.value for entry in message.features.feature}

    def __len__(self) -> int:
        return len(self._features)

    def __iter__(self) -> Iterator[str]:
        return iter(self._features)

    def __contains__(self, key: object) -> bool:
        return key in self._features

    def __getitem__(self, key: str) -> Array:
        feature = self._features[key]
        match feature.WhichOneof("kind"):
            case "float_list":
                # Serialising makes one packed run of whatever the writer chose, at copy speed.
                floats = feature.float_list
                floats.DiscardUnknownFields()
                packed, count = floats.SerializeToString(), len(floats.value)
                return np.frombuffer(packed, "<f4", count, len(packed) - 4 * count)
            case "int64_list":
                return np.asarray(feature.int64_list.value, np.int64)
        return object_rows(feature.bytes_list.value)


@cache
def _example_class() -> Any:
    """Built in a pool of its own, so that it cannot clash with TensorFlow's in one process."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")

    def message(name: str, *fields: dict[str, Any]) -> Any:
        numbered = [{"number": number, **field} for number, field in enumerate(fields, 1)]
        return file.message_type.add(name=name, field=numbered)

    for name in _LISTS:
        kind = f"TYPE_{name.removesuffix('_list').upper()}"
        message(name.title(), {"name": "value", "type": kind, "label": "LABEL_REPEATED"})
    choices = ({"name": name, "type_name": name.title(), "oneof_index": 0} for name in _LISTS)
    message("Feature", *choices).oneof_decl.add(name="kind")
    key, value = {"name": "key", "type": "TYPE_STRING"}, {"name": "value", "type_name": "Feature"}
    message("Entry", key, value)
    message("Features", {"name": "feature", "type_name": "Entry", "label": "LABEL_REPEATED"})
    message("Example", {"name": "features", "type_name": "Features"})
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
