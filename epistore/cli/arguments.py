"""The forms of argument that several commands take."""

import re
from typing import Annotated

from typer import Option

from epistore.core.errors import UsageError
from epistore.format.kept_ids import ID_PATTERN
from epistore.reading.view import View

Cache = Annotated[
    str | None,
    Option(metavar="FOLDER", help="Where a store at a URL is cached. Default: ~/.cache/epistore."),
]
CacheSize = Annotated[str | None, Option(metavar="SIZE", help="The cache's limit. Default: 20GB.")]


def key_values(flag: str, pairs: list[str] | None) -> dict[str, str]:
    values = {}
    for pair in pairs or ():
        key, equals, value = pair.partition("=")
        if not (key and equals):
            raise UsageError(f"{flag} takes a name, '=' and a value, not {pair!r}.")
        values[key] = value
    return values


def episodes_in(flag: str, text: str, store: View) -> list[int]:
    """Numbers, ranges and ids, with commas between them. No store has a number of 16 digits."""
    episodes: list[int] = []
    for item in text.split(","):
        if re.fullmatch(ID_PATTERN, item.strip()):
            episodes += store.select(item.strip()).indices.tolist()
            continue
        found = re.fullmatch(r"\s*([0-9]{1,18})(?:-([0-9]{1,18}))?\s*", item)
        first, last = (int(found[1]), int(found[2] or found[1])) if found else (1, 0)
        if not first <= last < len(store):
            raise UsageError(
                f"{flag} takes episodes below {len(store)}, as in 3,10-12, not {item!r}."
            )
        episodes += range(first, last + 1)
    return episodes
