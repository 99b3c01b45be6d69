"""Apply a mixed-precision policy to each op as it is called, in eager code and in traces."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from ndengine import imperative, settings
from ndengine.core.modes import OptConstraint, thread
from ndengine.core.operands import Completed
from ndengine.errors import MXNetError
from ndengine.graph.json.attribute_text import find_op
from ndengine.graph.passes.precision import Need, Policy
from ndengine.ir.node import placeholder
from ndengine.ir.op import CACHE_LIMIT, Attrs, Op
from ndengine.ndarray import NDArray
from ndengine.ops import elementwise
from ndengine.ops.array import indexing
from ndengine.ops.classic import TABLE
from ndengine.storage.dtypes import FLOAT32, DType
from ndengine.storage.spec import SCALARS, Spec


def set_policy(policy: Policy | None) -> None:
    """From now on, in every thread, cast operands as `policy` says."""
    imperative.autocast = None if policy is None else _Caster(policy)
    settings.changed()


class _Caster:
    """The `autocast` of `imperative`."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._casts = functools.lru_cache(CACHE_LIMIT)(self._find_casts)

    def __call__(self, op: Op, inputs: Sequence[Any], attrs: Attrs) -> Sequence[Any] | None:
        # Other ops are graphs that have had their casts already: traces, gradients and updates.
        if op is indexing.stored or op not in (find_op(op.name), TABLE.get(op.name)):
            return None
        specs = tuple(x._spec if isinstance(x, NDArray) else SCALARS[type(x)] for x in inputs)
        if not (casts := self._casts(op, attrs, specs)):
            return None
        if thread.modes.constraint & OptConstraint.DisableAMP:
            return inputs
        operands = list(inputs)
        for k, dtype in casts.items():
            operands[k] = imperative.invoke(elementwise.cast, (inputs[k],), (dtype, False))
        return Completed(operands)

    def _find_casts(self, op: Op, attrs: Attrs, specs: tuple[Spec, ...]) -> dict[int, DType]:
        """The operands to cast, by position."""
        either = FLOAT32, self._policy.dtype
        floats = [k for k, x in enumerate(specs) if x.dtype in either and not x.weak]
        if not floats or op.dynamic or any(x.stype != "default" for x in specs):
            return {}
        wide = [Spec(x.shape, FLOAT32, x.device) if k in floats else x for k, x in enumerate(specs)]
        try:
            need, wanted = self._policy.for_call(op, attrs, list(map(placeholder, wide)))
        except MXNetError:  # the call itself raises this
            return {}
        if need is Need.EITHER and len({specs[k].dtype for k in floats}) == 1:
            return {}
        if any(specs[k].dtype != FLOAT32 for k in op.mutated if k in floats):
            return {}  # it updates 16-bit arrays in place
        if need is Need.NARROW and any(x.dtype.itemsize > 4 for x in specs if _is_inexact(x)):
            return {}  # float64 is always asked for on purpose
        return {k: wanted[k] for k in floats if wanted[k] != specs[k].dtype}


def _is_inexact(spec: Spec) -> bool:
    return spec.dtype.kind in "fc" and not spec.weak
