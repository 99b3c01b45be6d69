"""Optimizer updates from a row-sparse gradient."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ndengine.errors import ShapeError
from ndengine.ir.op import Attrs, Node, Op, constant
from ndengine.ops.sparse.storage import with_storage
from ndengine.storage import pool
from ndengine.storage.sparse import RowSparse
from ndengine.storage.spec import Spec


def _rows_in(xp: Any, array: Any, rows: Any) -> tuple[Any, Any]:
    """The dense matrix that holds some rows of an array, and where they are in it."""
    if not isinstance(array, RowSparse):
        return array, rows
    if len(array.indices) == array.shape[0]:
        return array.data, rows
    places = xp.searchsorted(array.indices, rows)
    if places.max() >= len(array.indices) or (array.indices[places] != rows).any():
        keys = xp.union1d(array.indices, rows)
        array.take_over(RowSparse(array.at_keys(keys), keys, array.shape))
        places = xp.searchsorted(keys, rows)
    return array.data, places


def _padded(xp: Any, matrix: Any, places: Any, size: int) -> Any:
    """Some rows of a matrix, or all if `places` is None, and then the last again up to `size`."""
    count = len(matrix if places is None else places)
    if places is None and count == size:
        return matrix
    rows = (pool if xp is np else xp).empty((size, *matrix.shape[1:]), matrix.dtype)
    # NumPy's `take` would copy the whole of a strided matrix, and CuPy's has no mode.
    if places is None or xp is not np or not matrix.flags.c_contiguous:
        rows[:count] = matrix if places is None else matrix[places]
    else:
        matrix.take(places, 0, rows[:count], "clip")  # "raise" would make another copy
    rows[count:] = rows[count - 1]
    return rows


def _put_rows(xp: Any, matrix: Any, places: Any, rows: Any) -> None:
    if xp is np and matrix.flags.c_contiguous and rows.flags.c_contiguous and rows.size:
        # NumPy is several times quicker when each row is one element.
        row = np.dtype((np.void, rows.nbytes // len(rows)))
        matrix, rows = (x.reshape(-1).view(row) for x in (matrix, rows))
    matrix[places] = rows


@functools.cache
def _lazily(rule: Op, attrs: Attrs) -> Op:
    """An op that applies `rule` only to the rows that the gradient has, in place where it may."""
    changed = (0, *rule.mutated)

    def kernel(xp: Any, *inputs: Any, out: tuple[Any, ...], ctx: Any) -> None:
        grad = inputs[1]
        count = len(grad.indices)
        if not count:
            return
        homes = [_rows_in(xp, x, grad.indices) for x in out]
        if xp is np and all(places is grad.indices for _, places in homes):
            operands = [inputs[0], grad.data, *inputs[2:]]
            for k, (matrix, _) in zip(changed, homes, strict=True):
                operands[k] = matrix
            if ctx.compiler.run_on_rows(rule, attrs, operands, grad.indices):
                return
        # Repeating the last row rounds the count up to one of a few sizes, each planned once.
        step = 1 << max(0, count.bit_length() - 3)
        size = -(-count // step) * step
        operands = [*inputs[:1], _padded(xp, grad.data, None, size), *inputs[2:]]
        for k, (matrix, places) in zip(changed, homes, strict=True):
            operands[k] = _padded(xp, matrix, places, size)
        results = ctx.compiler.run(rule, attrs, operands)
        for (matrix, places), rows in zip(homes, results, strict=True):
            _put_rows(xp, matrix, places, rows[:count])

    def infer(inputs: Sequence[Spec]) -> list[Spec]:
        if len(shapes := {inputs[k].shape for k in (1, *changed)}) > 1:
            raise ShapeError(f"the weight, its gradient and its state differ in shape: {shapes}.")
        return [inputs[k] for k in changed]

    return Op(
        rule.name,
        kernel=kernel,
        kernel_ex=kernel,
        infer=infer,
        infer_storage=lambda inputs: [inputs[k] for k in changed],
        overwrites=changed,
        registered=False,
    )


def apply_rule(rule: Op, operands: Sequence[Any], attrs: Attrs, lazy: bool) -> list[Node]:
    """The new weight and state. If `lazy`, rows that a row-sparse gradient lacks are kept."""
    inputs = [x if isinstance(x, Node) else constant(x) for x in operands]
    stypes = {x.spec.stype for x in inputs}
    if lazy and inputs[1].spec.stype == "row_sparse" and "csr" not in stypes:
        return list(_lazily(rule, attrs).apply(inputs, ()))
    result = rule.apply([with_storage(x, "default") for x in inputs], attrs)
    new, *states = [result] if isinstance(result, Node) else result
    return [with_storage(new, inputs[0].spec.stype), *states]
