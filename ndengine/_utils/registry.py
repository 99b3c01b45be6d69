"""`Catalog`: the classes of one kind, such as optimizers, that can be asked for by name."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from ndengine.errors import ArgumentError

Kind = TypeVar("Kind", bound=type)


class Catalog(dict[str, Any]):
    """Classes by name, in lower case."""

    def __init__(self, noun: str) -> None:
        self.noun = noun

    def register(self, kind: Kind) -> Kind:
        """Make a class available to `create`, under its name in any case."""
        self[kind.__name__.lower()] = kind
        return kind

    def alias(self, *names: str) -> Callable[[Kind], Kind]:
        """A decorator that registers a class under further names too."""

        def register(kind: Kind) -> Kind:
            self.update({name.lower(): kind for name in names})
            return self.register(kind)

        return register

    def create(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """An instance of the class with this name."""
        if not isinstance(name, str) or name.lower() not in self:
            raise ArgumentError(
                f"create: there is no {self.noun} called {name!r}; try one of {sorted(self)}."
            )
        return self[name.lower()](*args, **kwargs)
