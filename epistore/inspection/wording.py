"""Text and numbers as a person reads them."""

from collections.abc import Iterable, Sequence

from epistore.core.errors import escaped, some_of
from epistore.core.fields import Field


def printable(text: str, limit: int = 1000) -> str:
    """A dataset's text, escaped and cut to a length."""
    shown = escaped(text[: limit + 1])
    return shown if len(shown) <= limit else shown[: limit - 3] + "..."


def numbered(noun: str, numbers: Iterable[int]) -> str:
    """Ascending numbers after their noun, as in "episode 3" and "episodes 0, 3, 10-12"."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    count = sum(last - first + 1 for first, last in runs)
    texts = [str(first) if first == last else f"{first}-{last}" for first, last in runs]
    rest = f", ... ({count:,} in all)" if len(runs) > 8 else ""
    return f"{noun}{'' if count == 1 else 's'} {', '.join(texts[:8])}{rest}"


def dimension_names(field: Field, dimensions: Sequence[int]) -> list[str]:
    """The names of some dimensions of a flattened step, or none if the field has no names."""
    return [field.names[number % len(field.names)] for number in dimensions] if field.names else []


def of_dimensions(name: str, field: Field, dimensions: Sequence[int]) -> str:
    """A field with some of its dimensions, as in "actions (gripper)" and "state (dimension 2)"."""
    if names := dimension_names(field, dimensions):
        return f"{name} ({some_of((printable(each, 40) for each in names), 3)})"
    is_whole = not dimensions or field.shape in ((), (1,))
    return name if is_whole else f"{name} ({numbered('dimension', dimensions)})"
