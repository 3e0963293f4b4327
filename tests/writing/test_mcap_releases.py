"""`merge` of MCAP stores that 0.2 and later releases ingested."""

import json
import re

import pytest

import epistore
from tests.sources.builders.mcap import write_bytes


def mcap_store(recording, encoding, options, is_of_0_2):
    image = {"width": 1, "height": 1, "step": 3, "encoding": encoding, "data": "AQID"}
    channels = {"top": ("json", "foxglove.RawImage", "", b""), "/reward": ("json", "", "", b"")}
    values = {"top": image, "/reward": {"data": 1.0}}
    messages = [
        (t, topic, json.dumps(values[topic]).encode()) for t in (0, 100) for topic in values
    ]
    write_bytes(recording, channels, messages)
    path = epistore.ingest(recording, recording.with_suffix(".zarr"), fps=10, options=options).path
    for receipt in path.glob("ingests/*/zarr.json") if is_of_0_2 else ():
        receipt.write_text(re.sub(r'"sort": ?false,', "", receipt.read_text()))
    return path


@pytest.mark.parametrize(
    ("encoding", "options", "gone", "refusal"),
    [
        ("rgb8", {}, [], None),
        ("rgb8", {"rewards": "/reward", "hold": "/reward"}, [], None),
        ("rgb8", {"rewards": "/reward"}, [], "not for their sum"),
        ("rgb8", {"rewards": "/reward"}, ["old", "new"], "not for their sum"),
        ("8UC3", {}, [], "red and blue swapped"),
        ("8UC3", {}, ["new"], "red and blue swapped"),
        ("8UC3", {}, ["old", "new"], None),
    ],
)
def test_merging_mixes_no_meanings(tmp_path, path, caplog, encoding, options, gone, refusal):
    old = mcap_store(tmp_path / "old.mcap", encoding, options, is_of_0_2=True)
    new = mcap_store(tmp_path / "new.mcap", encoding, options, is_of_0_2=False)
    for name in gone:
        (tmp_path / f"{name}.mcap").unlink()
    for store in (old, new):
        assert len(epistore.merge([store, store], store.with_suffix(".twice"))) == 2
    if refusal:
        with pytest.raises(epistore.EpistoreError, match=f"old.zarr: .*{refusal}"):
            epistore.merge([new, old], path)
        with pytest.raises(epistore.EpistoreError, match=refusal):
            epistore.merge([new], old, append=True)
        assert (path.exists(), len(epistore.open(old))) == (False, 1)
    else:
        assert len(epistore.merge([new, old], path)) == 2
        assert ("compare the colours" in caplog.text) == bool(gone)
