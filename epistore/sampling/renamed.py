"""The same samples under other keys. No value is copied."""

from collections.abc import Mapping

from epistore.core.errors import UnknownFieldError, UsageError, suggest
from epistore.core.fields import RESERVED, in_group
from epistore.sampling import identity
from epistore.sampling.keys import field_of, goal_names, without_mask
from epistore.sampling.plan import Assignment, Plan
from epistore.sampling.sampler import Draw, Sampler, SamplerWrapper


class RenamedSampler(SamplerWrapper):
    def __init__(self, source: Sampler, names: Mapping[str, str]) -> None:
        _check(names, source)
        self.source, self.names = source, dict(names)
        self.old_keys: dict[str, str] = {}
        goals = goal_names(source.layout)
        for old in source.layout:
            new = _renamed(old, names, goals)
            if self.old_keys.setdefault(new, old) != old:
                raise UsageError(f"{self.old_keys[new]!r} and {old!r} would both be {new!r}.")
        self.layout = {new: source.layout[old] for new, old in self.old_keys.items()}
        self.new_keys = {old: new for new, old in self.old_keys.items()}

    def plan(self, draw: Draw) -> Plan:
        size, _, *entries = self.source.plan(draw)
        reads, writes = (
            [Assignment(self.new_keys[e[0]], *e[1:]) for e in some] for some in entries
        )
        return Plan(size, self.layout, reads, writes)

    def with_source(self, source: Sampler) -> Sampler:
        return RenamedSampler(source, self.names)

    def steps_before(self, key: str) -> int:
        return self.source.steps_before(self.old_keys[key])

    def implied_keys(self) -> set[str]:
        return {self.new_keys[key] for key in self.source.implied_keys() & self.new_keys.keys()}

    def identity(self) -> bytes:
        return self.source.identity() + identity.of_keys(self.layout.keys() - self.implied_keys())


def _check(names: Mapping[str, str], source: Sampler) -> None:
    if not isinstance(names, Mapping) or not all(
        isinstance(name, str) and name for pair in names.items() for name in pair
    ):
        raise UsageError('rename takes a dict of names, such as {"frames/high": "frames/base"}.')
    for old, new in names.items():
        for name in RESERVED.intersection([old.partition("/")[0], new.partition("/")[0]]):
            raise UsageError(f"{old!r} cannot become {new!r}: a batch has its own {name!r}.")
        if not any(in_group(key, old) for key in source.layout):
            known = [key for key in source.layout if key == without_mask(key)]
            raise UnknownFieldError(f"there is no field {old!r}. {suggest(old, known)}")


def _renamed(key: str, names: Mapping[str, str], goals: list[str]) -> str:
    """A key's new name. Of several names that match, the most specific one counts."""
    for tail in (without_mask(key), field_of(key, goals)):
        if old := max((name for name in names if in_group(tail, name)), key=len, default=None):
            return key.removesuffix(tail) + names[old] + tail.removeprefix(old)
    return key
