"""How long work says how far it has come. Only the command line shows it."""

from collections.abc import Callable

Progress = Callable[[float, int], None]
"""Takes the share of the work and the number of episodes that are done."""


def unreported(share: float, episodes: int) -> None:
    pass
