"""The Python values that a traced function finds by itself, and whether they have since changed.

A trace freezes such values. Its code says which they can be: the globals and closure variables that
it names, the attributes that it names on those and on its owner, and what small lists and dicts
among them hold. Plain functions and methods that it names are searched in the same way.
"""

from __future__ import annotations

import dis
import functools
import itertools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

#: Each watched value costs every call some time, so longer lists and dicts are left out.
LONGEST_WATCHED = 64
_DEPTH = 3
_ABSENT = object()

#: A function that reads a value, and what it gave.
Guard = tuple[Callable[[], Any], Any]


def is_same(old: Any, new: Any) -> bool:
    """Whether a trace that froze `old` is right for `new`."""
    plain = type(new) in (bool, int, float, str) and type(old) is type(new)
    return old is new or (plain and repr(old) == repr(new))


def holds(guard: Guard) -> bool:
    """Whether a value is still what it was."""
    read, old = guard
    try:
        return (new := read()) is old or is_same(old, new)
    except (LookupError, ValueError):  # a list has shrunk, or a variable was deleted
        return False


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    inner = (_instructions(x) for x in code.co_consts if isinstance(x, CodeType))
    return itertools.chain(dis.get_instructions(code), *inner)


@functools.lru_cache(maxsize=256)
def _names(code: CodeType) -> tuple[set[str], set[str]]:
    """The globals and the attributes that some code reads."""
    used = [(step.opname, step.argval) for step in _instructions(code)]
    attributes = {name for how, name in used if how in ("LOAD_ATTR", "LOAD_METHOD")}
    return {name for how, name in used if how == "LOAD_GLOBAL"}, attributes


def _is_library(thing: Any) -> bool:
    """Whether a function or a module belongs to a library whose state is no part of a model."""
    module = thing.__name__ if isinstance(thing, ModuleType) else thing.__module__
    package = str(module).partition(".")[0]
    return package in ("ndengine", "numpy", "scipy") or package in sys.stdlib_module_names


class _Search:
    def __init__(self) -> None:
        #: By the identity of what holds the value, and its key there.
        self.guards: dict[tuple[int, Any], Guard] = {}
        self._seen: set[tuple[int, int]] = set()

    def function(self, function: Any, owner: Any = None) -> None:
        if isinstance(function, MethodType):
            function, owner = function.__func__, function.__self__
        visit = id(function), id(owner)
        if not isinstance(function, FunctionType) or _is_library(function) or visit in self._seen:
            return
        self._seen.add(visit)
        variables, attributes = _names(function.__code__)
        self._entries(function.__globals__, variables, attributes, _DEPTH)
        for cell in function.__closure__ or ():
            read = functools.partial(getattr, cell, "cell_contents")
            self._watch((id(cell), None), read, attributes, _DEPTH)
        self._inside(owner, attributes, _DEPTH)

    def _watch(self, place: Any, read: Callable[[], Any], attributes: set[str], depth: int) -> None:
        try:
            value = read()
        except ValueError:  # a closure variable that has no value yet
            return
        if isinstance(value, FunctionType | MethodType):
            self.function(value)
        elif not (isinstance(value, ModuleType) and _is_library(value)):
            if not isinstance(value, type | ModuleType):
                self.guards[place] = read, value
            if depth:
                self._inside(value, attributes, depth - 1)

    def _entries(self, table: Any, keys: Iterable[Any], attributes: set[str], depth: int) -> None:
        for key in keys:
            if isinstance(table, list | tuple) or key in table:
                read = functools.partial(operator.getitem, table, key)
                self._watch((id(table), key), read, attributes, depth)

    def _inside(self, value: Any, attributes: set[str], depth: int) -> None:
        if isinstance(value, list | tuple | dict):
            if len(value) <= LONGEST_WATCHED:
                self.guards[id(value), _ABSENT] = value.__len__, len(value)
                keys = list(value) if isinstance(value, dict) else range(len(value))
                self._entries(value, keys, attributes, depth)
        elif hasattr(value, "__dict__") and not type(value).__module__.startswith("ndengine."):
            self._entries(vars(value), attributes, attributes, depth)
            for name in attributes:
                if isinstance(method := getattr(type(value), name, None), FunctionType):
                    self.function(method, value)


def guards_of(functions: Iterable[Any], vigilant: Iterable[Any] = ()) -> list[Guard]:
    """The values that a trace of these functions or methods may freeze, as they are now.

    The `vigilant` objects notice by themselves when one of their attributes is set.
    """
    search = _Search()
    for function in functions:
        search.function(function)
    tables = {id(vars(x)) for x in vigilant}
    return [guard for (table, _), guard in search.guards.items() if table not in tables]
