"""The framing of TFRecord files, against TensorFlow's writer."""

import gzip
import struct

import numpy as np
import pytest

from epistore.core.errors import SourceError
from epistore.io.file import File
from epistore.sources.containers.tfrecord import (
    count_records,
    is_tfrecord,
    masked_crc,
    read_records,
)
from tests.sources.builders.rlds import write_records

PAYLOADS = [b"first", b"", np.random.default_rng(0).bytes(300_000), b"last"]
COMPRESSIONS = [None, "GZIP", "ZLIB"]


def payloads(path, *bounds):
    return [record.payload for record in read_records(File.on_disk(path), *bounds)]


def header(length):
    return struct.pack("<QI", length, masked_crc(struct.pack("<Q", length)))


def test_the_checksum_has_its_known_values():
    assert masked_crc(b"123456789") == 0xC78AB0E5
    assert masked_crc(bytes(8)) == 0x07980329
    assert masked_crc(b"") == 0xA282EAD8


@pytest.mark.parametrize("compression", COMPRESSIONS)
@pytest.mark.parametrize("written", [PAYLOADS, []], ids=["some", "none"])
def test_records_come_back(tmp_path, compression, written):
    path = write_records(tmp_path / "records", written, compression)
    file = File.on_disk(path)
    assert list(read_records(file)) == [(n, p, p == b"last") for n, p in enumerate(written)]
    assert count_records(file) == len(written)
    assert is_tfrecord(file) == bool(written)


@pytest.mark.parametrize("length", [0x8B1F, 0x9C78])
def test_a_length_that_looks_like_a_compressed_stream_is_a_length(tmp_path, length):
    assert payloads(write_records(tmp_path / "records", [bytes(length)])) == [bytes(length)]


def test_ranges_of_bytes_share_out_the_records(tmp_path):
    written = [bytes(size) for size in (3, 0, 9, 1)]
    path = write_records(tmp_path / "records", written)
    for cut in range(path.stat().st_size + 1):
        assert payloads(path, 0, cut) + payloads(path, cut) == written
        assert count_records(File.on_disk(path), cut) == len(payloads(path, cut))


@pytest.mark.parametrize("compression", COMPRESSIONS)
@pytest.mark.parametrize("lost", [1, 5, 12, 1000])
def test_a_cut_off_file_is_refused(tmp_path, compression, lost):
    path = write_records(tmp_path / "records", PAYLOADS, compression)
    path.write_bytes(path.read_bytes()[:-lost])
    with pytest.raises(SourceError, match="records.*(cut off|ended before)"):
        payloads(path)


def test_no_changed_byte_goes_unseen(tmp_path):
    path = write_records(tmp_path / "records", [b"abc", b"de"])
    sound = path.read_bytes()
    for at in range(len(sound)):
        path.write_bytes(sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :])
        if at < 12 or 19 <= at < 31:
            with pytest.raises(SourceError, match="the length at byte (0|19) fails its checksum"):
                payloads(path)
        else:
            assert payloads(path) == ([None, b"de"] if at < 19 else [b"abc", None])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (header(2**60), "past the limit"),
        (header(2**30), "cut off"),
        (gzip.compress(header(2**30), mtime=0), "would unpack"),
    ],
    ids=["limit", "size", "expansion"],
)
def test_a_huge_length_is_refused_before_the_allocation(tmp_path, content, cause):
    (tmp_path / "records").write_bytes(content)
    with pytest.raises(SourceError, match=f"record 0: .*{cause}"):
        payloads(tmp_path / "records")
