"""The scopes that give new symbols their names and their notes. Each thread has its own."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any, ClassVar, Self

from ndengine.errors import ArgumentError


class _Scope:
    """An object that is current inside its `with` block."""

    _open: ClassVar[ContextVar[tuple[Any, ...]]]

    def __enter__(self) -> Self:
        self._open.set((*self._open.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        self._open.set(self._open.get()[:-1])


class NameManager(_Scope):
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


class AttrScope(_Scope):
    """Gives notes, such as `ctx_group="stage1"`, to every symbol made inside its `with` block."""

    def __init__(self, **notes: str) -> None:
        self._notes = checked_notes(notes)

    def get(self, attr: Mapping[str, str] | None = None) -> dict[str, str]:
        """The notes of this scope and of those that are open, overridden by `attr`."""
        notes: dict[str, str] = {}
        for scope in (*self._open.get(), self):
            notes |= scope._notes
        return notes | checked_notes(attr or {})


def checked_notes(notes: Mapping[str, Any]) -> dict[str, str]:
    """A copy of some notes, which must be strings."""
    for key, value in notes.items():
        if not isinstance(value, str):
            raise ArgumentError(f"attributes must be strings, but {key} is {value!r}.")
    return dict(notes)


NameManager._open = ContextVar("name_managers", default=(NameManager(),))
AttrScope._open = ContextVar("attribute_scopes", default=(AttrScope(),))


def current_names() -> NameManager:
    """The name manager in force."""
    return NameManager._open.get()[-1]


def current_attributes() -> AttrScope:
    """The innermost attribute scope."""
    return AttrScope._open.get()[-1]
