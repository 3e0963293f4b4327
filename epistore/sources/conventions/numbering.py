"""Names that differ only in their numbers, as those of a source's episodes do."""

import re


def without_numbers(name: str) -> str:
    """`demo_#` for `demo_3` and for `demo_12`."""
    return re.sub("[0-9]+", "#", name)
