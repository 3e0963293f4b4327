"""Bounds on what a source may claim, set well above real data and checked before allocating."""

from epistore.core.errors import SourceError

MAX_NESTING = 64
"""Levels of dicts and lists in a schema or a value."""

MAX_RECORD_BYTES = 2**31
"""One record, line or cell that has to be in memory whole. It is also protobuf's own limit."""

MAX_EXPANSION = 500
"""Unpacked bytes per packed byte, once the result is past `FREE_EXPANSION_BYTES`."""

FREE_EXPANSION_BYTES = 2**27


def expansion_limit(packed_bytes: int) -> int:
    """The most that `packed_bytes` of compressed data may unpack to."""
    return max(FREE_EXPANSION_BYTES, packed_bytes * MAX_EXPANSION)


def check_expansion(place: object, packed_bytes: int, unpacked_bytes: int) -> None:
    if unpacked_bytes > expansion_limit(packed_bytes):
        raise SourceError(
            f"{place}: {packed_bytes:,} bytes would unpack to {unpacked_bytes:,} or more, past the "
            f"limit of {MAX_EXPANSION} to 1. If the data is real, unpack it yourself first."
        )
