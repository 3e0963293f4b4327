"""The Store: a view of episodes, joined to what training builds on one."""

from epistore.reading.view import View


class Store(View):
    """A read-only snapshot of a store, or a view of some of its episodes."""
