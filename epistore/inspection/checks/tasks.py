"""Checking task texts: missing ones, placeholders, and strays among the texts of a robot."""

import difflib
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from epistore.inspection.checks.cohort import MIN_PEERS, Setup
from epistore.inspection.finding import Finding, severity
from epistore.inspection.wording import printable

_PLACEHOLDER = re.compile(
    r"[\W\d_]*(test(ing)?|todo|tbd|none|null|nan|n/?a|unknown|default|dummy|task|placeholder|"
    r"asdf\w*|foo|x{2,}|)[\W\d_]*",
    re.I,
)
# A text that could not be decoded, or UTF-8 that was read as Latin-1.
_GARBLED = re.compile(r"[\ufffd\x00-\x08\x0e-\x1f]|[\xc2\xc3][\x80-\xbf]|\xe2\u20ac")
_MAX_TEXTS_TO_MATCH = 100


def task_faults(setups: Sequence[Setup], lengths: Sequence[int]) -> Iterator[Finding]:
    by_robot: defaultdict[str | None, Counter[str]] = defaultdict(Counter)
    for setup, count in Counter(setups).items():
        by_robot[setup.robot][setup.task or ""] += count
    faults = {robot: dict(_faulty_texts(counts)) for robot, counts in by_robot.items()}
    for episode, setup in enumerate(setups):
        if fault := faults[setup.robot].get(setup.task or ""):
            kind, message = fault
            yield Finding(kind, episode, 0, lengths[episode], message, severity(kind))


def _faulty_texts(counts: Counter[str]) -> Iterator[tuple[str, tuple[str, str]]]:
    """Each faulty text, with the kind and the message of its findings."""
    total = counts.total()
    worded = sum(count for text, count in counts.items() if not _PLACEHOLDER.fullmatch(text))
    if worded <= total / 2:  # the dataset has no task texts, or it numbers its tasks
        return
    common = [text for text, count in counts.most_common() if count >= MIN_PEERS and text.strip()]
    # Where nearly every text is used many times, one that is used once or twice is a slip.
    is_repetitive = sum(counts[text] for text in (*common, "")) >= 0.8 * total
    spellings = {_words(text): text for text in reversed(common)}
    for text, count in counts.items():
        shown = f"The task {printable(text, 60)!r}"
        if not text.strip():
            message = f"It has no task text, though {worded / total:.0%} of its peers have one."
            yield text, ("missing_task", message)
        elif _PLACEHOLDER.fullmatch(text):
            yield text, ("odd_task", f"{shown} looks like a placeholder.")
        elif _GARBLED.search(text):
            yield text, ("odd_task", f"{shown} has garbled letters.")
        elif count < MIN_PEERS and (usual := spellings.get(_words(text))):
            yield text, ("odd_task", f"{shown} is elsewhere written {printable(usual, 60)!r}.")
        elif is_repetitive and count <= 2 and 8 * count <= counts[common[0] if common else text]:
            nearest = difflib.get_close_matches(text, common[:_MAX_TEXTS_TO_MATCH], 1, 0.8)
            like = f", and close to {printable(nearest[0], 60)!r}" if nearest else ""
            yield text, ("odd_task", f"{shown} is that of {count} of {total:,} episodes{like}.")


def _words(text: str) -> tuple[str, ...]:
    return tuple(re.findall(r"\w+", text.casefold()))
