"""Which episodes the list shows, and in which order."""

import math
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct

from epistore.core.errors import UsageError, suggest
from epistore.inspection.finding import Finding
from epistore.viewer.catalog import Catalog, as_text, verdict_of

Findings = Mapping[str, Sequence[Finding]]
"""Each episode's findings by its id, the worst first."""

# Within quotes, two quotes stand for one. The last quote may be missing, since it is being typed.
_QUOTED = r'"(?:[^"]|"")*"?'
_TERM = re.compile(rf'(?:({_QUOTED}|[^\s"=<>!~]+)(<=|>=|!=|[=<>~]))?({_QUOTED}|\S*)')
_COMPARISONS = {
    "=": operator.eq,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


class Filter(Struct):
    search: str = ""
    status: Literal["", "unreviewed", "kept", "rejected"] = ""
    finding: str = ""
    """A kind, "some" or "none"."""
    sort: str = ""
    """A column. By default the worst come first."""
    reverse: bool = False


def listed(catalog: Catalog, findings: Findings, filter: Filter) -> list[int]:
    """The numbers of the episodes that pass the filter, in the order that it asks for."""
    numbers = list(range(len(catalog.ids)))
    for test in _tests(catalog, findings, filter):
        numbers = [number for number in numbers if test(number)]
    if not filter.sort:
        severities = {id: found[0].severity for id, found in findings.items()}
        numbers.sort(key=lambda number: -severities.get(catalog.ids[number], 0))
        return numbers[::-1] if filter.reverse else numbers
    values = _column(catalog, filter.sort)
    known = [number for number in numbers if not _is_missing(values[number])]
    known.sort(key=lambda number: _sort_key(values[number]), reverse=filter.reverse)
    return known + [number for number in numbers if _is_missing(values[number])]


def _tests(catalog: Catalog, findings: Findings, filter: Filter) -> Iterator[Callable[[int], bool]]:
    def found(number: int) -> Sequence[Finding]:
        return findings.get(catalog.ids[number], ())

    def has_word(word: str) -> Callable[[int], bool]:
        def test(number: int) -> bool:
            texts = [f"{each.kind} {each.message}" for each in found(number)]
            texts += map(str, catalog.attrs[number].values())
            return word in "\n".join(texts).casefold() or word == catalog.ids[number].casefold()

        return test

    if filter.status:
        yield lambda number: verdict_of(catalog.attrs[number]) == filter.status
    if filter.finding in ("some", "none"):
        yield lambda number: bool(found(number)) == (filter.finding == "some")
    elif filter.finding:
        yield lambda number: any(each.kind == filter.finding for each in found(number))
    for name, sign, text in _TERM.findall(filter.search):
        if text and sign:
            yield _comparison(_column(catalog, _unquoted(name)), sign, _unquoted(text))
        elif text or sign:
            yield has_word(f"{name}{sign}{_unquoted(text)}".casefold())


def _column(catalog: Catalog, name: str) -> list[Any]:
    if name not in catalog.columns:
        raise UsageError(f"No episode has {name!r}. {suggest(name, catalog.columns)}")
    return catalog.column(name)


def _comparison(values: list[Any], sign: str, text: str) -> Callable[[int], bool]:
    wanted = text.casefold()
    try:
        number = float(text)
    except ValueError:
        number = None

    def holds(value: Any, sign: str) -> bool:
        if sign == "!=":
            return not holds(value, "=")
        if sign == "~":
            return wanted in as_text(value).casefold()
        if isinstance(value, int | float) and number is not None:
            return bool(_COMPARISONS[sign](value, number))
        if sign == "=":
            members = value if isinstance(value, list) else []
            return as_text(value).casefold() == wanted or any(holds(m, "=") for m in members)
        are_texts = isinstance(value, str) and number is None  # such as dates
        return are_texts and _COMPARISONS[sign](value.casefold(), wanted)

    return lambda at: holds(values[at], sign)


def _unquoted(text: str) -> str:
    quoted = re.fullmatch(r'"((?:[^"]|"")*)"?', text)
    return quoted[1].replace('""', '"') if quoted else text


def _is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def _sort_key(value: Any) -> tuple[bool, Any]:
    """Numbers come before text, since an attr may be of any type in any episode."""
    return (False, value) if isinstance(value, int | float) else (True, as_text(value).casefold())
