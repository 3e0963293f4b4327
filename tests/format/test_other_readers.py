"""The bytes on disk, as zarr-python, tensorstore and a reader written from the docs see them."""

import json
import shutil

import numpy as np
import pytest
import tensorstore
import zarr

import epistore
from tests.expected import Expected, assert_holds, assert_same
from tests.format import every_kind
from tests.format.every_kind import FROZEN
from tests.stores import decoded, encoded, episode, python, record_of, shard_of, write

DTYPES = [*"?bhiqBHIQefdFD", ">f4", ">i8"]


def joined(root, name, read):
    return np.concatenate([read(root / part["path"] / name) for part in record_of(root)["parts"]])


def read_zarr(folder):
    return zarr.open_array(folder, mode="r")[...]


def read_tensorstore(folder):
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(folder)}}
    return tensorstore.open(spec).result().read().result()


@pytest.mark.parametrize("read", [read_zarr, read_tensorstore])
@pytest.mark.parametrize("codec", ["raw", "zstd", "lz4"])
def test_stock_readers_get_the_same_values(path, codec, read):
    def fields(number, length):
        numbers = {f"x/{at}": np.arange(length).astype(dtype) for at, dtype in enumerate(DTYPES)}
        blank = {
            "frames/black": np.zeros((length, 2, 2, 1), np.float32),
            "none": np.ones((length, 0)),
        }
        return episode(number, length) | numbers | blank

    episodes = [fields(number, length) for number, length in enumerate([1, 3000, 2, 5])]
    write(path, episodes, codec, per_part=3)
    for name in episodes[0]:
        expected = np.concatenate([each[name] for each in episodes])
        assert_same(
            joined(path, name, read), expected.astype(expected.dtype.newbyteorder("=")), name
        )
    assert joined(path, "seq_lengths", read).tolist() == [1, 3000, 2, 5]
    assert joined(path, "masks", read).all()


@pytest.mark.filterwarnings("error")
def test_every_folder_is_a_zarr_node(path):
    shutil.copytree(FROZEN, path)
    epistore.compact(path, drop=[0])
    nodes = dict(zarr.open_group(path, mode="r").members(max_depth=None))
    assert len(nodes) + 1 == len(list(path.rglob("zarr.json")))
    for name, node in nodes.items():
        if isinstance(node, zarr.Array) and "jpeg" not in json.dumps(node.metadata.to_dict()):
            assert_same(read_tensorstore(path / name), node[...], name)


def test_a_raw_shard_is_a_plain_array_and_a_jpeg_shard_the_source_files(path):
    fields = episode(0, 5, size=16)
    files = [encoded(frame) for frame in fields["frames/top"]]
    write(path, [fields | {"frames/jpeg": files}])
    assert shard_of(path, "frames/top").read_bytes().startswith(fields["frames/top"].tobytes())
    assert shard_of(path, "actions").read_bytes().startswith(fields["actions"].tobytes())
    assert shard_of(path, "frames/jpeg").read_bytes().startswith(b"".join(files))


@pytest.mark.parametrize("channels", [1, 3])
def test_zarr_reads_jpeg_without_importing_epistore(path, tmp_path, channels):
    files = [encoded(frame[..., :channels]) for frame in episode(0, 4, size=16)["frames/top"]]
    write(path, [{"frames/top": files}])
    script = "import sys, zarr, numpy; numpy.save(sys.argv[2], zarr.open(sys.argv[1], mode='r')[:])"
    python(script, path / record_of(path)["parts"][0]["path"] / "frames/top", tmp_path / "out.npy")
    assert_same(np.load(tmp_path / "out.npy"), decoded(files))


def test_the_frozen_store_of_format_1_still_opens():
    expected = [
        Expected(e.fields | {"features": every_kind.added(e.fields)}, e.final, e.attrs)
        for e in every_kind.EPISODES
    ]
    assert_holds(epistore.open(FROZEN), expected)
    epistore.verify(FROZEN)


def test_text_and_checksums_are_as_the_format_page_says():
    import google_crc32c

    part = zarr.open_group(FROZEN / record_of(FROZEN)["parts"][0]["path"], mode="r")
    columns = part.attrs["epistore"]["columns"]
    checksums = dict(zip(columns, part["episode/checksums"][1].tolist(), strict=True))
    first, second = part["seq_lengths"][:]
    rows = slice(first, first + second)
    ends, data = [0, *part["words/ends"][:]], part["words/bytes"][:].tobytes()
    cells = [data[ends[row] : ends[row + 1]] for row in range(rows.start, rows.stop)]
    assert [cell.decode() for cell in cells] == every_kind.EPISODES[1].fields["words"]
    framed = b"".join(len(cell).to_bytes(8, "little") + cell for cell in cells)
    assert checksums["words"] == google_crc32c.value(framed)
    assert checksums["actions/arm"] == google_crc32c.value(part["actions/arm"][rows].tobytes())


FOREIGN = """
import sys, warnings
import numpy as np, pytest, zarr
from zarr.codecs import BytesCodec

warnings.simplefilter("error")
grey = np.arange(64, dtype=np.uint8).reshape(8, 8)
bare, lossless = ({"name": "imagecodecs_jpeg", **more} for more in ({}, {"configuration": {}}))
for serializer in (bare, lossless):
    with pytest.raises(ValueError, match="Unknown codec"):
        zarr.create_array({}, data=grey, serializer=serializer)

class Theirs(BytesCodec):
    @classmethod
    def from_dict(cls, data):
        return cls()

    def to_dict(self):
        return lossless

zarr.registry.register_codec("imagecodecs_jpeg", Theirs)
for serializer in (bare, lossless):
    store = {}
    zarr.create_array(store, data=grey, serializer=serializer)
    assert (zarr.open_array(store)[:] == grey).all()
np.save(sys.argv[2], zarr.open(sys.argv[1], mode="r")[:])
"""


def test_foreign_arrays_of_the_same_codec_name_are_left_to_their_own_codec(path, tmp_path):
    files = [encoded(frame) for frame in episode(0, 2, size=16)["frames/top"]]
    write(path, [{"frames/top": files}])
    python(FOREIGN, path / record_of(path)["parts"][0]["path"] / "frames/top", tmp_path / "out.npy")
    assert_same(np.load(tmp_path / "out.npy"), decoded(files))
