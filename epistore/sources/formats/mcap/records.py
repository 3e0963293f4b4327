"""The records of an MCAP file, read once from the front, so that no index is needed.

The `mcap` package parses each record. Its readers are not used: they allocate what a length field
claims, unpack a chunk to any size, and give nothing of a chunk that is cut off.
"""

import io
import struct
import zlib
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from epistore.core.errors import SourceError
from epistore.core.extras import require
from epistore.io.file import File

MAGIC = b"\x89MCAP0\r\n"
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
MAX_RECORD_BYTES = 2**30

_FOOTER, _SCHEMA, _CHANNEL, _MESSAGE, _CHUNK, _METADATA = 2, 3, 4, 5, 6, 12
_RECORD = struct.Struct("<BQ")  # the opcode and the length
_MESSAGE_HEAD = struct.Struct("<HIqq")  # the channel, a counter, the log time, the publish time
_CHUNK_HEAD = struct.Struct("<16xQII")  # the unpacked size, its CRC, the compression's length
_BLOCK_BYTES = 2**22


class Channel(NamedTuple):
    topic: str
    encoding: str
    type: str
    schema_encoding: str
    schema: bytes


class Message(NamedTuple):
    channel: Channel
    log_time: int
    publish_time: int
    data: bytes


class McapFile:
    """One file's messages. `metadata` and `is_cut` are known once all of them have been read."""

    def __init__(self, file: File) -> None:
        self._records = require("mcap.records", "mcap", file)
        self._data_stream = require("mcap.data_stream", "mcap", file)
        self._zstd = require("zstandard", "mcap", file)
        self._faults = (
            ValueError, struct.error, RuntimeError, self._zstd.ZstdError,
            require("mcap.exceptions", "mcap", file).McapError,
        )  # fmt: skip
        self.file = file
        self.metadata: dict[str, dict[str, str]] = {}
        self.is_cut = True
        self._schemas: dict[int, tuple[str, str, bytes]] = {0: ("", "", b"")}
        self._channels: dict[int, Channel] = {}

    def messages(self) -> Iterator[Message]:
        with self.file.open() as raw:
            is_packed = self.file.name.endswith(".zstd")
            stream = _unpacking(raw, "zstd") if is_packed else raw
            try:
                if not MAGIC.startswith(_read(stream, len(MAGIC))):
                    raise ValueError("it does not start as an MCAP file does")
                yield from self._read_all(stream)
            except self._faults as error:
                raise SourceError(
                    f"{self.file}: it is damaged ({str(error) or 'a record is too short'}). Fetch "
                    "it again, mend it with `mcap recover`, or leave it out with --skip-bad."
                ) from error

    def _read_all(self, stream: IO[bytes]) -> Iterator[Message]:
        head = _read(stream, _RECORD.size)
        while len(head) == _RECORD.size:
            opcode, size = _RECORD.unpack(head)
            if opcode == 0:
                if _is_blank(stream):
                    return
                raise ValueError("a record is of no known kind")
            if opcode == _FOOTER:
                if _read(stream, 20 + len(MAGIC))[20:] == MAGIC:
                    self.is_cut = False
                elif stream.read(1):
                    raise ValueError("it goes on after its footer")
                return
            if opcode in (_SCHEMA, _CHANNEL, _MESSAGE, _CHUNK, _METADATA):
                body = _read(stream, _bounded(size))
                is_whole = len(body) == size
            else:
                body, is_whole = _skip(stream, size)
            if not is_whole and body.endswith(MAGIC):
                raise ValueError("a record runs past the end of the file")
            head = _read(stream, _RECORD.size)
            if not is_whole or head.startswith(b"\0"):
                # A loss of power leaves zeros at the end of a file, from anywhere in a record on.
                body = body.rstrip(b"\0")
                is_whole = len(body) == size
            if opcode == _CHUNK:
                yield from self._read_chunk(body, is_whole)
            elif is_whole and (message := self._take(opcode, body)):
                yield message

    def _read_chunk(self, chunk: bytes, is_whole: bool) -> Iterator[Message]:
        if not is_whole and len(chunk) < 2 * _CHUNK_HEAD.size:
            return
        size, crc, length = _CHUNK_HEAD.unpack_from(chunk)
        packed = io.BytesIO(chunk)
        packed.seek(_CHUNK_HEAD.size)
        compression = packed.read(length).decode()
        packed.seek(8, io.SEEK_CUR)
        content = _read(_unpacking(packed, compression), _bounded(size))
        if is_whole and (len(content) != size or crc not in (0, zlib.crc32(content))):
            raise ValueError("a chunk fails its checksum")
        at = 0
        while at + _RECORD.size <= len(content):
            opcode, length = _RECORD.unpack_from(content, at)
            if (end := at + _RECORD.size + length) > len(content):
                break
            if message := self._take(opcode, content[end - length : end]):
                yield message
            at = end
        if is_whole and at != size:
            raise ValueError("a record runs past the end of its chunk")

    def _take(self, opcode: int, body: bytes) -> Message | None:
        if opcode == _MESSAGE:
            channel, _, log_time, publish_time = _MESSAGE_HEAD.unpack_from(body)
            if channel not in self._channels:
                raise ValueError("a message comes before its channel")
            data = body[_MESSAGE_HEAD.size :]
            return Message(self._channels[channel], log_time, publish_time, data)
        if opcode == _SCHEMA:
            schema = self._parse("Schema", body)
            self._schemas[schema.id] = schema.name, schema.encoding, schema.data
        elif opcode == _CHANNEL:
            found = self._parse("Channel", body)
            if found.schema_id not in self._schemas:
                raise ValueError("a channel comes before its schema")
            described = self._schemas[found.schema_id]
            self._channels[found.id] = Channel(found.topic, found.message_encoding, *described)
        elif opcode == _METADATA:
            record = self._parse("Metadata", body)
            self.metadata.setdefault(record.name, {}).update(record.metadata)
        return None

    def _parse(self, kind: str, body: bytes) -> Any:
        return getattr(self._records, kind).read(self._data_stream.ReadDataStream(io.BytesIO(body)))


def unpack_message(data: bytes) -> bytes:
    """A message that rosbag2 compressed on its own."""
    try:
        return _read(_unpacking(io.BytesIO(data), "zstd"), MAX_RECORD_BYTES)
    except require("zstandard", "mcap", "MCAP").ZstdError as error:
        raise ValueError(str(error)) from error


def _unpacking(stream: IO[bytes], compression: str) -> IO[bytes]:
    if compression == "zstd":
        decompressor = require("zstandard", "mcap", "MCAP").ZstdDecompressor()
        stream = decompressor.stream_reader(stream, read_across_frames=True)
    elif compression == "lz4":
        import lz4.frame

        stream = lz4.frame.open(stream)
    elif compression:
        raise ValueError(f"a chunk has the unknown compression {compression[:20]!r}")
    return stream


def _bounded(size: int) -> int:
    if size > MAX_RECORD_BYTES:
        raise ValueError(f"a record claims {size:,} bytes")
    return size


def _blocks(stream: IO[bytes], size: int) -> Iterator[bytes]:
    """Up to `size` bytes, with no more allocated than are really there."""
    read = getattr(stream, "read1", stream.read)  # a buffered `read` loses what precedes a cut
    try:
        while size and (block := read(min(size, _BLOCK_BYTES))):
            size -= len(block)
            yield block
    except EOFError:
        return


def _read(stream: IO[bytes], size: int) -> bytes:
    return b"".join(_blocks(stream, size))


def _skip(stream: IO[bytes], size: int) -> tuple[bytes, bool]:
    """The last bytes that were passed over, and whether all were there."""
    tail = b""
    for block in _blocks(stream, size):
        tail, size = (tail + block)[-len(MAGIC) :], size - len(block)
    return tail, not size


def _is_blank(stream: IO[bytes]) -> bool:
    return not any(block.strip(b"\0") for block in _blocks(stream, 2**63))
