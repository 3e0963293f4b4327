"""The path templates of `info.json`, matched against the files that are there."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any

from epistore.core.errors import SourceError
from epistore.io.file import File

DATA_TEMPLATES = (
    "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
    "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
)
VIDEO_TEMPLATES = (
    "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
)

_SLOT = re.compile(r"\{(\w+)(?::(0?[0-9]?d))?\}")
_MEANINGS = {
    "episode_index": "episode",
    "episode_chunk": "chunk",
    "chunk_index": "chunk",
    "episode_file": "file",
    "file_index": "file",
    "video_key": "camera",
}


@dataclass(frozen=True)
class PathValues:
    """What a template is filled in with."""

    episode: int = 0
    chunk: int = 0
    file: int = 0
    camera: str = ""


class PathTemplate:
    """A template, and those of a dataset's files that fit it.

    Files are found by matching, so a wrong `chunks_size` or an unlisted episode hides none, and no
    template can lead to a file outside the dataset.
    """

    def __init__(self, text: str, files: Mapping[str, File], info: File) -> None:
        literals = _SLOT.split(text)[::3]
        names = [slot[1] for slot in _SLOT.finditer(text)]
        path = PurePosixPath(text.replace("\\", "/"))
        if path.is_absolute() or ".." in path.parts:
            raise SourceError(f"{info}: the path {text!r} leads outside the dataset. Mend it.")
        if set(names) - _MEANINGS.keys() or "{" in "".join(literals):
            raise SourceError(
                f"{info}: the path {text!r} has a placeholder other than "
                f"{', '.join(_MEANINGS)}. Mend it."
            )
        self._text = str(path)
        slots = [_MEANINGS[name] for name in names]
        self.is_per_episode = "episode" in slots
        first, *rest = map(re.escape, _SLOT.split(self._text)[::3])
        groups = ("(.+)" if slot == "camera" else "([0-9]{1,18})" for slot in slots)
        pattern = re.compile(first + "".join(map(str.__add__, groups, rest)), re.I)
        self.files: dict[PathValues, list[File]] = {}
        for name, file in files.items():
            if found := pattern.fullmatch(name):
                pairs = zip(slots, found.groups(), strict=True)
                values: dict[str, Any] = {k: v if k == "camera" else int(v) for k, v in pairs}
                self.files.setdefault(self._key(PathValues(**values)), []).append(file)

    @classmethod
    def fitting(
        cls, declared: object, usual: Sequence[str], files: Mapping[str, File], info: File
    ) -> "PathTemplate":
        """The declared template, or else the usual one that the files turn out to follow."""
        texts = [declared, *usual] if isinstance(declared, str) and declared else usual
        templates = (cls(text, files, info) for text in texts)
        return next((each for each in templates if each.files), None) or cls(texts[0], files, info)

    def find(self, address: PathValues) -> list[File]:
        """The file at an address. There are several if chunk folders hold the same episode."""
        return self.files.get(self._key(address), [])

    def path(self, address: PathValues) -> str:
        def filled(slot: re.Match[str]) -> str:
            value = getattr(address, _MEANINGS[slot[1]])
            return value if isinstance(value, str) else format(value, slot[2] or "")

        return _SLOT.sub(filled, self._text)

    def _key(self, address: PathValues) -> PathValues:
        """What a file is looked up by. A file of one episode is found in whichever chunk folder it
        lies."""
        return replace(address, chunk=0, file=0) if self.is_per_episode else address
