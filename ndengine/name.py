"""How symbols get their names."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from contextvars import ContextVar

from ndengine._utils.scope import Scope


class NameManager(Scope):
    """Numbers the symbols that are given no name: "fullyconnected0", "fullyconnected1"..."""

    def __init__(self) -> None:
        self._counters: dict[str, Iterator[int]] = defaultdict(itertools.count)

    def get(self, name: str | None, hint: str) -> str:
        """`name`, or else the next name that starts with `hint`."""
        return name or f"{hint}{next(self._counters[hint])}"


class Prefix(NameManager):
    """Puts a prefix before the name of every op made inside its `with` block."""

    def __init__(self, prefix: str) -> None:
        super().__init__()
        self._prefix = prefix

    def get(self, name: str | None, hint: str) -> str:
        return self._prefix + super().get(name, hint)


NameManager._open = ContextVar("name_managers", default=(NameManager(),))


def current() -> NameManager:
    """The name manager in force."""
    return NameManager._open.get()[-1]
