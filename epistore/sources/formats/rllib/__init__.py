"""Ray RLlib's offline data: JSON Lines or Parquet, from the old API stack or the new."""

from dataclasses import dataclass
from typing import ClassVar

from epistore.core.errors import UsageError, suggest
from epistore.io.file import File
from epistore.io.listing import Listing
from epistore.sources.formats.rllib.batch import ReadState
from epistore.sources.formats.rllib.episodes import FileGroup
from epistore.sources.formats.rllib.files import SUFFIXES, in_recorded_order, rllib_files
from epistore.sources.formats.rllib.survey import RllibSurvey
from epistore.sources.source import Format, Request, Unit


@dataclass(frozen=True)
class Rllib(Format):
    name: ClassVar[str] = "rllib"

    policy: str | None = None
    """The one policy to take from multi-agent data."""

    @classmethod
    def detect(cls, listing: Listing) -> list[File]:
        return rllib_files(cls.assume(listing))

    @classmethod
    def assume(cls, listing: Listing) -> list[File]:
        return [file for file in listing if file.suffix in SUFFIXES]

    def plan(self, files: list[File], listing: Listing, request: Request) -> list[Unit]:
        # What the store already holds must come out as the same units as it did before.
        files = sorted(in_recorded_order(files), key=lambda file: str(file) not in request.taken)
        reading = ReadState(self.policy, request)
        survey = RllibSurvey(files, reading, request)
        if reading.tuples:  # rows before the one that showed a Tuple space may have been misread
            survey = RllibSurvey(files, reading, request)
        policies = list(reading.policies) or ["default_policy"]
        if self.policy not in (None, *policies):
            hint = suggest(str(self.policy), policies)
            raise UsageError(f"{files[0]}: there is no policy {self.policy!r}. {hint}")
        survey.conclude()
        schema = survey.schema_survey.schema(request.note)
        return [
            FileGroup(
                name=f"{group[0].file}" + (f", policy {self.policy}" if self.policy else ""),
                files=tuple(findings.file for findings in group),
                size=sum(findings.file.size for findings in group),
                episodes=sum(findings.items for findings in group),
                findings=group,
                schema=schema,
                policy=self.policy,
                tuples=reading.tuples,
                is_multi_agent=survey.is_multi_agent,
                has_flags=survey.has_flags,
                time_limit=survey.time_limit,
            )
            for group in survey.groups()
        ]
