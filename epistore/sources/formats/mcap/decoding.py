"""A message of any encoding as one flat dict, from paths such as `pose.position.x` to values.

A value is a NumPy number or array, a string, or a list of strings. A schema is only ever read as
data: no code is made from it.
"""

import json
from collections.abc import Callable
from functools import lru_cache
from itertools import count, takewhile
from types import SimpleNamespace
from typing import Any

import numpy as np

from epistore.core.extras import require
from epistore.sources.formats.mcap.cdr import MAX_DEPTH, MAX_VALUES, CdrDecoder
from epistore.sources.formats.mcap.records import ZSTD_MAGIC, Channel, unpack_message

MessageValues = dict[str, Any]

CONVERT = "rosbags-convert --src BAG --dst FOLDER --dst-storage mcap"

# By protobuf's `cpp_type`. The eighth is an enum.
_PROTOBUF_DTYPES = {1: "i4", 2: "i8", 3: "u4", 4: "u8", 5: "f8", 6: "f4", 7: "?", 8: "i4"}


def decode(channel: Channel, data: bytes) -> MessageValues:
    """A message's values by path. Raises ValueError with the cause."""
    try:
        return _with_joints_as_arrays(_decoder(channel)(data))
    except RecursionError:
        raise ValueError("it has too many nested fields") from None


@lru_cache(maxsize=256)
def _decoder(channel: Channel) -> Callable[[bytes], MessageValues]:
    if (channel.encoding, channel.schema_encoding) == ("cdr", "ros2msg"):
        cdr = CdrDecoder(channel.type, channel.schema.decode(errors="replace"))
        return lambda data: cdr(unpack_message(data) if data.startswith(ZSTD_MAGIC) else data)
    if (channel.encoding, channel.schema_encoding) == ("protobuf", "protobuf"):
        return _protobuf_decoder(channel)
    if channel.encoding == "json":
        is_described = channel.schema_encoding == "jsonschema" and channel.schema
        schema = json.loads(channel.schema) if is_described else {}
        return lambda data: _from_json(json.loads(data), schema, "", {})
    if channel.encoding == "ros1":
        raise ValueError(f"it is a ROS 1 message; convert the original bag with `{CONVERT}`")
    schema = f"a {channel.schema_encoding} schema" if channel.schema_encoding else "no schema"
    raise ValueError(f"it is {channel.encoding} with {schema}, not ROS 2, protobuf or JSON")


def _protobuf_decoder(channel: Channel) -> Callable[[bytes], MessageValues]:
    from google.protobuf.message import DecodeError

    factory = require("mcap_protobuf.decoder", "mcap", channel.topic).DecoderFactory()
    faults = DecodeError, TypeError, KeyError, require("mcap.exceptions", "mcap", "MCAP").McapError
    schema = SimpleNamespace(id=1, name=channel.type, encoding="protobuf", data=channel.schema)
    try:
        parse = factory.decoder_for("protobuf", schema)
    except faults as error:
        raise ValueError(f"its schema is damaged: {error}") from error

    def decode_protobuf(data: bytes) -> MessageValues:
        try:
            return _from_protobuf(parse(data), "", {}, (), count())
        except DecodeError as error:
            raise ValueError(str(error)) from error

    return decode_protobuf


def _from_protobuf(
    message: Any, prefix: str, values: MessageValues, above: tuple[Any, ...], visits: "count[int]"
) -> MessageValues:
    """Adds a message's fields to `values`. A field that is not set has its default, unless it is
    optional or part of a `oneof`."""
    above = (*above, message.DESCRIPTOR)
    for field in message.DESCRIPTOR.fields:
        if len(above) > MAX_DEPTH or next(visits) > MAX_VALUES:
            raise ValueError("it has too many nested fields")
        path, value = prefix + field.name, getattr(message, field.name)
        is_list = not field.has_presence and not isinstance(value, str | bytes | int | float)
        may_lack = field.containing_oneof is not None or field.message_type in above
        if may_lack and not is_list and not message.HasField(field.name):
            continue
        if field.message_type is None:
            values[path] = _protobuf_value(value, field.cpp_type, is_list)
        elif not is_list:
            _from_protobuf(value, f"{path}.", values, above, visits)
        elif not field.message_type.GetOptions().map_entry:
            for index, entry in enumerate(value):
                _from_protobuf(entry, f"{path}.{index}.", values, above, visits)
        elif (inner := field.message_type.fields_by_name["value"]).message_type is None:
            for key in sorted(value):
                values[f"{path}.{key}"] = _protobuf_value(value[key], inner.cpp_type, False)
        else:
            for key in sorted(value):
                _from_protobuf(value[key], f"{path}.{key}.", values, above, visits)
    return values


def _protobuf_value(value: Any, cpp_type: int, is_list: bool) -> Any:
    if cpp_type in _PROTOBUF_DTYPES:
        return np.array(list(value) if is_list else value, _PROTOBUF_DTYPES[cpp_type])[()]
    if isinstance(value, bytes):
        return np.frombuffer(value, np.uint8)
    return [text for text in value if isinstance(text, str)] if is_list else value


def _from_json(value: Any, schema: Any, path: str, values: MessageValues) -> MessageValues:
    """Adds a JSON value's leaves to `values`, without nulls. The schema only says which whole
    numbers are floats."""
    if len(values) > MAX_VALUES:
        raise ValueError("it has too many nested fields")
    prefix = f"{path}." if path else ""
    if isinstance(value, dict):
        for key, entry in value.items():
            _from_json(entry, _part(_part(schema, "properties"), key), prefix + key, values)
    elif isinstance(value, str) or (value and isinstance(value, list) and _is_text(value)):
        values[path or "data"] = value
    elif (numbers := _json_numbers(value, schema)) is not None:
        values[path or "data"] = numbers
    elif isinstance(value, list):
        for index, entry in enumerate(value):
            _from_json(entry, _part(schema, "items"), f"{prefix}{index}", values)
    return values


def _is_text(entries: list[Any]) -> bool:
    return all(isinstance(entry, str) for entry in entries)


def _part(schema: Any, key: str) -> Any:
    return schema.get(key) if isinstance(schema, dict) else None


def _json_numbers(value: Any, schema: Any) -> Any:
    entries = np.array(value, object)  # as strings, each would take the room of the longest
    if not all(isinstance(entry, int | float) for entry in entries.ravel()):
        return None
    numbers = np.array(value)
    while _part(schema, "items") is not None:
        schema = schema["items"]
    if numbers.dtype == object:
        raise ValueError("it has a whole number of more than 64 bits")
    return (numbers.astype(float) if _part(schema, "type") == "number" else numbers)[()]


def _with_joints_as_arrays(values: MessageValues) -> MessageValues:
    """A list of named entries, such as `joints.0.name` and `joints.0.position`, as arrays."""
    for first in [path for path in values if path.endswith(".0.name")]:
        group = first.removesuffix("0.name")
        paths = (f"{group}{index}.name" for index in count())
        size = len(list(takewhile(values.__contains__, paths)))
        keys = [path[len(group) + 2 :] for path in values if path.startswith(f"{group}0.")]
        for key in keys:
            entries = [values.get(f"{group}{index}.{key}") for index in range(size)]
            if key == "name" and _is_text(entries):
                values[group + key] = entries
            elif all(isinstance(entry, np.generic) for entry in entries):
                values[group + key] = np.array(entries)
            else:
                continue
            for index in range(size):
                del values[f"{group}{index}.{key}"]
    return values
