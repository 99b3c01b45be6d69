"""Make `import mxnet` give ndengine. Nothing here takes effect until `alias_as_mxnet` is called.

An alias is a second entry in `sys.modules` for the same module, so no class ever exists twice.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from typing import Any

from ndengine.errors import MXNetError

#: Modules of MXNet whose contents are in their parent here.
_MERGED = frozenset(
    f"mxnet.{name}"
    for name in (
        "gluon.nn.basic_layers", "gluon.nn.conv_layers", "gluon.rnn.rnn_cell",
        "gluon.rnn.rnn_layer", "optimizer.optimizer", "optimizer.updater",
    )
)  # fmt: skip


def _counterpart(name: str) -> Any:
    """The module that stands for one of MXNet's, whose parent has been imported; or None."""
    outer, _, last = name.rpartition(".")
    parent = sys.modules[outer]
    if name in _MERGED:
        return parent
    # The attribute comes first: `mxnet.ndarray` is `nd`, and not the module of the handle.
    member = getattr(parent, last, None)
    if isinstance(member, type(sys)):
        return member
    own = f"{parent.__name__}.{last}"
    return importlib.import_module(own) if importlib.util.find_spec(own) else None


class _Finder:
    """Finds and loads the modules under `mxnet`."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not name.startswith("mxnet.") or (module := _counterpart(name)) is None:
            return None
        return ModuleSpec(name, self, loader_state=module)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Have Python make a placeholder, as it would overwrite the real module's `__spec__`."""

    def exec_module(self, placeholder: Any) -> None:
        sys.modules[placeholder.__name__] = placeholder.__spec__.loader_state


_finder = _Finder()


def alias_as_mxnet() -> None:
    """From now on, `mxnet` and its submodules are ndengine's, in `multiprocessing` workers too."""
    ndengine = sys.modules["ndengine"]
    if sys.modules.setdefault("mxnet", ndengine) is not ndengine:
        raise MXNetError("alias_as_mxnet: another `mxnet` is already imported. Call this first.")
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
        # A spawned worker inherits only the path, where it then finds the mxnet.py of this folder.
        sys.path.insert(0, os.path.dirname(__file__))
