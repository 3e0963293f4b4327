"""`epistore edit --mask` and `--reject`: the changes that the findings of some kinds call for."""

from collections import defaultdict
from dataclasses import dataclass

from epistore.cli.output import counted, progress, say, say_table
from epistore.core.errors import UsageError, some_of, suggest
from epistore.core.fields import MASKS
from epistore.inspection.finding import KINDS, Finding
from epistore.inspection.of_store import StoreInspection
from epistore.inspection.wording import numbered
from epistore.reading.selection import REJECTED
from epistore.store import Store


@dataclass(frozen=True)
class Remedies:
    to_mask: dict[int, list[Finding]]
    to_reject: dict[int, list[Finding]]
    """Both are by episode."""


def plan_remedies(store: Store, mask: list[str], reject: list[str]) -> Remedies:
    """Check every step for those kinds of fault, and say what would change."""
    mask, reject = _kinds("--mask", mask), _kinds("--reject", reject)
    for kind in (kind for kind in mask if not KINDS[kind].maskable):
        raise UsageError(f"--mask {kind}: that fault is of a whole episode. Use --reject {kind}.")
    remedies = Remedies(defaultdict(list), defaultdict(list))
    with progress("Checking") as show:
        for share, findings in StoreInspection(store, True, kinds=[*mask, *reject]).run():
            show(share, int(share * len(store)))
            for found in findings:
                if found.kind in mask:
                    remedies.to_mask[found.episode].append(found)
                if found.kind in reject and not store.attrs(found.episode).get(REJECTED):
                    remedies.to_reject[found.episode].append(found)
    rows = [
        (verb, f"episode {episode}", f"steps {found.start}:{found.stop}", found.message)
        for verb, by_episode in (("mask", remedies.to_mask), ("reject", remedies.to_reject))
        for episode, findings in sorted(by_episode.items())
        for found in findings
    ]
    say_table(rows)
    _say_totals(store, remedies, mask, reject)
    return remedies


def _kinds(flag: str, texts: list[str]) -> list[str]:
    kinds = [kind.strip() for text in texts for kind in text.split(",")]
    for unknown in (kind for kind in kinds if kind not in KINDS):
        raise UsageError(
            f"{flag}: no finding is of the kind {unknown!r}. {suggest(unknown, KINDS)}"
        )
    return kinds


def _say_totals(store: Store, remedies: Remedies, mask: list[str], reject: list[str]) -> None:
    masked, emptied = 0, []
    for episode, findings in sorted(remedies.to_mask.items()):
        valid = store.read(episode, fields=())[MASKS].copy()
        masked += int(valid.sum())
        for found in findings:
            valid[found.start : found.stop] = False
        masked -= int(valid.sum())
        if not valid.any():
            emptied.append(episode)
    if mask:
        where = f" in {counted(len(remedies.to_mask), 'episode')}" if masked else ""
        wholly = f", and all of {numbered('episode', emptied)}" if emptied else ""
        total = counted(int(store.seq_lengths.sum()), "step")
        say(f"To mask as {some_of(mask, 30)}: {masked:,} of {total}{where}{wholly}.")
    if reject:
        total = counted(len(store), "episode")
        say(f"To reject as {some_of(reject, 30)}: {len(remedies.to_reject):,} of {total}.")
    lost = {*emptied, *remedies.to_reject}
    if lost and lost.issuperset(store.select(rejected=False).indices.tolist()):
        raise UsageError(
            "that would leave nothing to train on, so nothing was changed. If one field is faulty "
            "in all episodes, leave it out with --drop-field."
        )
