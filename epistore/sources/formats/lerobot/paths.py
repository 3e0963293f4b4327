"""The path templates of `info.json`, matched against the files that are there."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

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
class Address:
    """What a template is filled in with."""

    episode: int = 0
    chunk: int = 0
    file: int = 0
    camera: str = ""


class Template:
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
        self._slots = [_MEANINGS[name] for name in names]
        self.is_per_episode = "episode" in self._slots
        self.files: dict[Address, File] = {}
        pattern = self._pattern()
        for name, file in files.items():
            if found := pattern.fullmatch(name):
                self.files[self._identity(self._address(found.groups()))] = file

    @classmethod
    def fitting(
        cls, declared: object, usual: Sequence[str], files: Mapping[str, File], info: File
    ) -> "Template":
        """The declared template, or else the usual one that the files turn out to follow."""
        texts = [declared, *usual] if isinstance(declared, str) and declared else usual
        templates = (cls(text, files, info) for text in texts)
        return next((each for each in templates if each.files), None) or cls(texts[0], files, info)

    def find(self, address: Address) -> File | None:
        return self.files.get(self._identity(address))

    def path(self, address: Address) -> str:
        def filled(slot: re.Match[str]) -> str:
            value = getattr(address, _MEANINGS[slot[1]])
            return value if isinstance(value, str) else format(value, slot[2] or "")

        return _SLOT.sub(filled, self._text)

    def _pattern(self) -> re.Pattern[str]:
        first, *literals = map(re.escape, _SLOT.split(self._text)[::3])
        groups = ("(.+)" if slot == "camera" else "([0-9]{1,18})" for slot in self._slots)
        return re.compile(first + "".join(map(str.__add__, groups, literals)), re.I)

    def _address(self, values: Sequence[str]) -> Address:
        found = dict(zip(self._slots, values, strict=True))
        episode, chunk, file = (int(found.get(slot, 0)) for slot in ("episode", "chunk", "file"))
        return Address(episode, chunk, file, found.get("camera", ""))

    def _identity(self, address: Address) -> Address:
        """An episode's own file is the same file in whichever chunk it lies."""
        if self.is_per_episode:
            return Address(episode=address.episode, camera=address.camera)
        return Address(chunk=address.chunk, file=address.file, camera=address.camera)
