"""What `rename` means, in an ingest and in an edit."""

from collections import Counter
from collections.abc import Collection, Mapping

from epistore.core.errors import EpistoreError, UsageError, suggest
from epistore.core.fields import in_group, without_next


def new_names(
    names: Collection[str], rename: Mapping[str, str], unknown: type[EpistoreError] = UsageError
) -> dict[str, str]:
    """Each field's name afterwards. A group takes its fields along, and a field its `next/`."""

    def renamed(name: str) -> str:
        old = max((old for old in rename if in_group(name, old)), key=len, default=None)
        if old is not None:
            return rename[old] + name.removeprefix(old)
        return name if without_next(name) == name else f"next/{renamed(without_next(name))}"

    for old, new in rename.items():
        if not any(in_group(name, str(old)) for name in names):
            raise unknown(f"rename {old!r} matches no kept field. {suggest(str(old), names)}")
        if not isinstance(new, str):
            raise UsageError(f"rename takes a new name for {old!r}, not {new!r}.")
    result = {name: renamed(name) for name in names}
    for twice in (new for new, count in Counter(result.values()).items() if count > 1):
        raise UsageError(f"rename gives two fields the name {twice!r}. Choose another.")
    return result
