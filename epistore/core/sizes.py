"""Numbers of bytes as people write them."""

import math
import re
from numbers import Real

from epistore.core.errors import UsageError

_PREFIXES = " kmgtp"


def parse_size(size: str | float, what: str) -> int:
    """A number of bytes, or a text such as "2GB" (10^9 bytes) or "512 MiB" (2^20 bytes)."""
    if isinstance(size, Real) and not isinstance(size, bool) and 1 <= size < math.inf:
        return int(size)
    found = re.fullmatch(r"(\d+\.?\d*) *(?:([kmgtp])(i?))?b?", str(size).strip().lower())
    if found is None or not float(found[1]):
        raise UsageError(f'{what} takes a size such as "2GB", or a number of bytes, not {size!r}.')
    return int(float(found[1]) * (1024 if found[3] else 1000) ** _PREFIXES.index(found[2] or " "))


def size_of_at_least(size: float) -> str:
    """A round size that `parse_size` takes, for advice."""
    power = min(int(math.log10(max(size, 1))) // 3, len(_PREFIXES) - 1)
    value = size / 1000**power
    rounded = math.ceil(value * 10) / 10 if value < 10 else math.ceil(value)
    return f"{rounded:g}{_PREFIXES[power].strip().upper()}B"


def byte_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"
