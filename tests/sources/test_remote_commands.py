"""Each driver and each extra as a user meets it: in a new process, which has imported nothing."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import epistore
from tests.expected import assert_holds, contents
from tests.sources.builders import mcap
from tests.stores import cli, npz_source, python


def run(*arguments):
    done = cli(*arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("name", ["web", "s3", "gcs", "hub"])
def test_ingest_and_then_read_a_store_by_url(request, tmp_path, path, name):
    server, expected = request.getfixturevalue(name), npz_source(tmp_path / "source", range(2))
    run("ingest", server.upload(tmp_path / "source"), path)
    assert_holds(epistore.open(path), expected)
    script = "import epistore, sys; print(epistore.open(sys.argv[1], cache=sys.argv[2]).read(1))"
    assert python(script, server.upload(path), tmp_path / "c") == f"{epistore.open(path).read(1)}\n"


def test_s3_checks_the_keys(s3, tmp_path, path, monkeypatch):
    npz_source(tmp_path / "source", [0])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    done = cli("ingest", f"{s3.upload(tmp_path / 'source')}/0.npz", path)
    assert done.returncode == 1
    assert "0.npz: access is refused (HTTP 403)" in done.stderr


def test_the_extra_mcap(tmp_path, path):
    expected = mcap.build(tmp_path / "source")
    run("ingest", tmp_path / "source", path)
    assert_holds(epistore.open(path), expected)


def test_the_extra_hdf5plugin(tmp_path, path):
    import h5py

    plugins, values = pytest.importorskip("hdf5plugin"), np.arange(4000.0).reshape(100, 40)
    with h5py.File(tmp_path / "runs.h5", "w") as file:
        for name in ("actions", "obs/state"):
            file.create_dataset(f"data/demo_0/{name}", data=values, **plugins.Zstd())
    run("ingest", tmp_path / "runs.h5", path)
    assert epistore.open(path).read(0)["actions"].tolist() == values.tolist()


def test_the_extra_imagecodecs(tmp_path, path):
    pytest.importorskip("imagecodecs")
    source = shutil.copy(Path(__file__).with_name("data") / "umi_like_jpegxl.zarr.zip", tmp_path)
    run("ingest", source, path)
    assert_holds(epistore.open(path), contents(epistore.ingest(source, tmp_path / "here")))


def test_the_extra_tensorflow(tmp_path, path):
    npz_source(tmp_path / "source", [5])
    epistore.ingest(tmp_path / "source", path)
    script = """if True:
        import epistore, sys
        for batch in epistore.tf_dataset(epistore.open(sys.argv[1]).windows(1), 3):
            print(batch["actions"].numpy().tolist())"""
    assert python(script, path) == "[[5], [5], [5]]\n"
