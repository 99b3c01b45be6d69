"""`Scope`: an object that is current inside its `with` block. Each thread has its own."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any, ClassVar, Self


class Scope:
    """A subclass sets `_open` to the stack of its scopes."""

    _open: ClassVar[ContextVar[tuple[Any, ...]]]

    def __enter__(self) -> Self:
        self._open.set((*self._open.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        self._open.set(self._open.get()[:-1])
