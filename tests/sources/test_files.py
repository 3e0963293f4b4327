"""Archives, whatever the format inside."""

import io
import shutil
import tarfile
import tempfile
import zipfile

import pytest

import epistore
from epistore import EpistoreError
from tests.expected import assert_holds, files_of
from tests.stores import npz_source


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    yield
    assert not list((tmp_path / "scratch").iterdir())


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
@pytest.mark.parametrize("keep", [0.3, 0.6])
def test_a_cut_archive_is_never_a_short_dataset(path, tmp_path, kind, keep):
    npz_source(tmp_path / "source", range(30))
    archive = tmp_path / shutil.make_archive(tmp_path / "packed", kind, tmp_path / "source")
    archive.write_bytes(archive.read_bytes()[: int(archive.stat().st_size * keep) // 512 * 512])
    with pytest.raises(EpistoreError, match=f"{archive.name}.*Fetch it again"):
        epistore.ingest(archive, path)


def test_an_archive_in_an_archive_is_opened(path, tmp_path):
    expected = npz_source(tmp_path / "source", range(3))
    shutil.make_archive(tmp_path / "outer" / "inner", "zip", tmp_path / "source")
    assert_holds(
        epistore.ingest(shutil.make_archive(tmp_path / "x", "zip", tmp_path / "outer"), path),
        expected,
    )


def test_an_archive_beside_its_unpacked_files_is_not_taken_twice(path, tmp_path, caplog):
    expected = npz_source(tmp_path / "source", range(3))
    shutil.move(
        shutil.make_archive(tmp_path / "backup", "zip", tmp_path / "source"), tmp_path / "source"
    )
    assert_holds(epistore.ingest(tmp_path / "source", path), expected)
    assert "backup.zip" in caplog.text


def test_a_member_cannot_lead_out_of_scratch_space(path, tmp_path):
    with tarfile.open(tmp_path / "x.tar", "w") as tar:
        tar.addfile(tarfile.TarInfo("../../escaped.npz"), io.BytesIO())
    with pytest.raises(EpistoreError, match="points outside"):
        epistore.ingest(tmp_path / "x.tar", path)
    assert list(files_of(tmp_path)) == ["x.tar"]


def test_an_archive_that_expands_past_the_limit_is_refused(path, tmp_path):
    with (
        zipfile.ZipFile(tmp_path / "x.zip", "w", zipfile.ZIP_DEFLATED) as archive,
        archive.open("x.json", "w") as member,
    ):
        for _ in range(140):
            member.write(bytes(2**20))
    with pytest.raises(EpistoreError, match="limit of 500 to 1"):
        epistore.ingest(tmp_path / "x.zip", path)
