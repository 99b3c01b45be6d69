"""Copy a fused run's saved inputs before they are overwritten.

Backward of a fused run may compute again from the inputs what the ops, one by one, would have
saved. The user cannot know that, and so has to stay free to change those inputs.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

from ndengine.compiler.vjp import Derivative
from ndengine.core.tape import UNGUARDED
from ndengine.errors import MXNetError
from ndengine.ndarray import FREE, AGInfo, NDArray, Storage, before_change, snapshot, wrap


class _Saved(list[Any]):
    """What an entry has saved. It dies when backward frees the entry, and is then forgotten."""

    def __init__(self, info: AGInfo) -> None:
        super().__init__(info.saved)
        assert isinstance(info.rule, Derivative)
        self.guards, specs = list(info.guards), info.rule.plan.call.specs
        #: The kind of each input, by its place here.
        self.kinds = {n: specs[k].kind for n, k in enumerate(info.rule.residuals) if k < len(specs)}

    def copy_from(self, var: Storage) -> None:
        for place, kind in self.kinds.items():
            if self.guards[place] == (var, var.version):
                array = wrap(NDArray, self[place], kind)
                array._var = var
                self[place], self.guards[place] = snapshot(array)._data, UNGUARDED


def protect(info: AGInfo) -> None:
    """Protect the inputs that the entry of a fused run has saved."""
    info.saved = saved = _Saved(info)
    info.guards = saved.guards
    for var in {saved.guards[place][0] for place in saved.kinds} - {FREE}:
        if var.residuals is None:
            var.residuals = WeakValueDictionary()
        var.residuals[info.order] = saved


def _copy_residuals(written: Sequence[Storage]) -> None:
    for var in written:
        if var.residuals is not None:
            for saved in list(var.residuals.values()):
                with contextlib.suppress(MXNetError):  # an input that failed has spoilt the run too
                    saved.copy_from(var)
            var.residuals = None


before_change.append(_copy_residuals)
