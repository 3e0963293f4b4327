"""`.pth` files, against torch's own writer."""

import io
import pickle
import zipfile
from fractions import Fraction

import numpy as np
import pytest
import torch

from epistore.core.errors import SourceError
from epistore.io.file import File
from epistore.sources.containers.pth import load_pth, load_tensor
from tests.expected import assert_same

BASE = torch.arange(120, dtype=torch.float32).reshape(4, 5, 6)
both_forms = pytest.mark.parametrize("as_zip", [True, False], ids=["zip", "legacy"])


def saved(value, as_zip=True):
    torch.save(value, buffer := io.BytesIO(), _use_new_zipfile_serialization=as_zip)
    return buffer.getvalue()


def repacked(content, change=lambda name, data: data, compression=zipfile.ZIP_STORED):
    with (
        zipfile.ZipFile(io.BytesIO(content)) as old,
        zipfile.ZipFile(buffer := io.BytesIO(), "w", compression) as new,
    ):
        for name in (each.partition("/")[2] for each in old.namelist()):
            new.writestr(f"any name/{name}", change(name, old.read(f"archive/{name}")))
    return buffer.getvalue()


def replacing(old, new):
    def change(name, data):
        assert name != "data.pkl" or old in data
        return data.replace(old, new) if name == "data.pkl" else data

    return change


@pytest.fixture
def load(tmp_path):
    def run(content, read=load_tensor):
        (tmp_path / "x.pth").write_bytes(content)
        return read(File.on_disk(tmp_path / "x.pth"))

    return run


@both_forms
@pytest.mark.parametrize(
    "dtype",
    "bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 "  # noqa: SIM905
    "float16 bfloat16 float32 float64 complex64".split(),
)
def test_dtypes_are_kept(load, as_zip, dtype):
    tensor = BASE.to(getattr(torch, dtype))[1:, 2]
    found = load(saved(tensor, as_zip))
    assert (found.dtype.name, found.shape) == (dtype, tensor.shape)
    assert found.tobytes() == tensor.contiguous().view(torch.uint8).numpy().tobytes()


@both_forms
@pytest.mark.parametrize(
    "tensor",
    [
        BASE[2:, ::2, 1:5].permute(2, 0, 1),
        BASE[3, 4, 5],
        BASE[4:],
        BASE[1, 1].expand(3, 6),
        torch.nn.Parameter(BASE[1]),
        torch.arange(2**20)[5::7],
    ],
    ids=["view", "scalar", "empty", "expanded", "parameter", "mapped"],
)
def test_views_give_their_own_values(load, as_zip, tensor):
    assert_same(load(saved(tensor, as_zip)), tensor.detach().numpy())


@both_forms
def test_tensors_may_share_a_storage_inside_other_values(load, as_zip):
    found = load(saved({"a": [BASE[0], BASE[1], BASE.int()], "n": 3}, as_zip), load_pth)
    assert_same(found["a"], [BASE[0].numpy(), BASE[1].numpy(), BASE.int().numpy()])
    with pytest.raises(SourceError, match="it holds a list"):
        load(saved([1], as_zip))


@pytest.mark.parametrize(
    "content",
    [
        lambda: repacked(saved(BASE), replacing(b"\3\0\0\0cpu", b"\6\0\0\0cuda:0")),
        lambda: saved(BASE, as_zip=False).replace(b"\3\0\0\0cpu", b"\6\0\0\0cuda:0"),
        lambda: repacked(saved(BASE), compression=zipfile.ZIP_DEFLATED),
        lambda: repacked(
            saved(BASE),
            {"byteorder": b"big", "data/0": BASE.numpy().byteswap().tobytes()}.get,
        ),
    ],
    ids=["cuda", "legacy cuda", "deflated", "big endian"],
)
def test_the_machine_and_the_packing_change_nothing(load, content):
    assert_same(load(content()), BASE.numpy())


@pytest.mark.skipif(torch.__version__ < "2.6", reason="this torch cannot write such a file")
def test_a_file_without_checksums_is_read(load):
    torch.serialization.set_crc32_options(False)
    try:
        assert_same(load(saved(BASE)), BASE.numpy())
    finally:
        torch.serialization.set_crc32_options(True)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b"QK\0", b"QK\1", "reaches value 120 of a storage of 120"),
        (b"QK\0", b"QJ\xff\xff\xff\xff", "out of range"),
        (b"K\x1eK\x06K\x01", b"K\x1fK\x06K\x01", "reaches value 122"),
        (b"K\x1eK\x06K\x01", b"K\x1eK\x06J\xff\xff\xff\xff", "out of range"),
        (b"K\x78t", b"K\x79t", "a storage of 121 float32 values has 480 bytes"),
        (b"\1\0\0\0000", b"\1\0\0\0001", "no member 'data/1'"),
    ],
)
def test_a_tensor_never_reaches_outside_its_storage(load, old, new, cause):
    with pytest.raises(SourceError, match=f"x.pth: .*{cause}"):
        load(repacked(saved(BASE), replacing(old, new)))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda: saved(torch.zeros(1).expand(2**20, 2**20)), "expansion limit"),
        (lambda: saved(torch.ones(2, dtype=torch.complex64).conj()), "conjugated"),
        (lambda: saved(Fraction(1, 2)), "'fractions.Fraction', which is not allowed"),
        (lambda: saved(Fraction(1, 2), as_zip=False), "not allowed"),
        (lambda: saved(BASE).replace(np.float32(119).tobytes(), bytes(4)), "fails its checksum"),
        (lambda: saved(BASE, as_zip=False).replace(b"K\x78N", b"J\0\0\0\x7fN"), "larger than"),
        (lambda: pickle.dumps([1]), "plain pickle"),
        (lambda: b"", "not written by torch.save"),
    ],
)
def test_what_cannot_be_trusted_is_refused(load, content, cause):
    with pytest.raises(SourceError, match=f"x.pth: .*{cause}"):
        load(content())


@both_forms
def test_a_file_cut_anywhere_is_refused(load, as_zip):
    content = saved(BASE, as_zip)
    for size in range(1, len(content), 13):
        with pytest.raises(SourceError, match="x.pth"):
            load(content[:size])
