"""Public names whose modules are imported only when they are first asked for."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Mapping
from typing import Any


def resolve(path: str) -> Any:
    """The "module" or "module:member" at a path within ndengine."""
    return pkgutil.resolve_name(f"ndengine.{path}" if ":" in path else f"ndengine.{path}:")


def at_first_use(
    namespace: dict[str, Any],
    paths: Mapping[str, str],
    otherwise: Callable[[str], Any] | None = None,
) -> Callable[[str], Any]:
    """A module's `__getattr__`. These names are for users: the module itself must not call them."""

    def get(name: str) -> Any:
        if name in paths:
            namespace[name] = resolve(paths[name])
            return namespace[name]
        if otherwise is None:
            raise AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")
        return otherwise(name)

    return get
