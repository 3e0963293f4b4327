import pytest


@pytest.fixture(autouse=True)
def no_syncs(monkeypatch):
    """Each part takes some 50 syncs. `FaultyDisk` tests that they are made, without a disk."""
    monkeypatch.setattr("os.fsync", lambda fd: None)
