"""Put results into arrays that already exist."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ndengine import engine
from ndengine.compiler.plan import Call, Plan, Write, check_writable, make_plan
from ndengine.core import dispatch, inline_cache, lazy
from ndengine.core.modes import thread
from ndengine.core.operands import Completed, freeze, prepared
from ndengine.core.view_history import (
    cut_loose,
    history_of,
    is_spent,
    record_only,
    refuse_leaf,
    set_history,
    window_of,
)
from ndengine.ir.op import Attrs, Op
from ndengine.ndarray import HELD, NDArray, materialize, overlaps, storage_of
from ndengine.ops import elementwise
from ndengine.ops.array import creation, indexing
from ndengine.ops.sparse.storage import sparse_zeros
from ndengine.storage.gpu import address_of
from ndengine.storage.spec import SCALARS

# An inline write may compile while it holds the engine's lock, so a fork has to take that lock
# before the compiler's.
engine.default.watch_forks()


def assign(name: str, target: NDArray, value: NDArray) -> None:
    """Make `target` hold `value`, a new array of the same shape and dtype, history included."""
    modes = thread.modes
    if modes.intercept is not None:
        modes.intercept.assign(name, target, value)
        return
    materialize(value)
    materialize(target)
    if target._data is None:
        target.wait_to_read()
    root = target if target._alias is None else target._alias.root
    if modes.recording:
        for x in (root, target):
            history_of(x)
            refuse_leaf(name, x)
    if not target._var.shared:
        # A new buffer costs no copy, and leaves the old one intact for the tape.
        target._data, target._var = value._data, value._var
        if modes.recording:
            set_history(target, value._ag)
        return
    info = (
        record_only(indexing.window_update, (root, value), window_of(target))
        if modes.recording
        else None
    )
    write(elementwise.copy, (value,), (), (target,), False)
    if info is not None:
        set_history(root, info)


def _is_same_window(a: NDArray, b: Any) -> bool:
    if not isinstance(b, NDArray) or not overlaps(a, b) or a.stype != "default":
        return False
    # One element of an `nd` array has shape (1,) when it is read, and () when it is assigned.
    alike = a._spec is b._spec or (a.size == b.size == 1 and a.dtype == b.dtype)
    return alike and (a is b or address_of(a._data) == address_of(b._data))


def write(
    op: Op, inputs: Sequence[Any], attrs: Attrs, outs: Sequence[NDArray], adding: bool
) -> None:
    """Run `op` straight into `outs`, with no recording."""
    if op is indexing.overwrite and not adding and _is_same_window(outs[0], inputs[1]):
        # Python ends `x[1:] += 1` by assigning that view to itself. A copy there would undo what
        # another thread had added in between.
        check_writable(op.name, outs[0]._spec)
        return None
    if op.implicit and not isinstance(inputs, Completed):
        inputs, attrs = prepared(op, inputs, attrs, type(outs[0]))
    if lazy.waiting:
        lazy.flush([storage_of(out) for out in outs])
    operands, positions = list(inputs), []
    for out in outs:
        for position, x in enumerate(operands):  # noqa: B007
            if x is out:
                break
        else:
            position = len(operands)
            operands.append(out)
        positions.append(position)
    signature: list[Any] = [attrs, adding, len(inputs), *positions]
    buffers, ready, held = [], True, False
    for x in operands:
        if isinstance(x, NDArray) and (x._data is not None or x._var is HELD):
            signature.append(x._spec)
            buffers.append(x._data)
            if not x._var.readable:
                ready, held = False, held or x._var is HELD
        elif type(x) in SCALARS:
            signature.append(SCALARS[type(x)])
            buffers.append(x)
        else:
            prepared(op, Completed(outs), attrs, NDArray)
            return write(op, *prepared(op, inputs, attrs, type(outs[0])), outs, adding)
    key = tuple(signature)
    try:
        plan: Plan | None = op.plans.get(key)
    except TypeError:
        return write(op, inputs, freeze(op, attrs), outs, adding)
    if plan is None:
        writes = tuple(Write(position, adding) for position in positions)
        plan = make_plan(Call(op, attrs, key[-len(operands) :], len(inputs), writes), key)
    if held and plan.all_loops:
        return write(*lazy.composed_with_operands(plan, inputs), (), outs, adding)
    if held:
        return write(op, *prepared(op, inputs, attrs, type(outs[0])), outs, adding)
    if (
        ready
        and positions == [0]
        and len(operands) == len(inputs) == 2
        and not (attrs or adding)
        and inline_cache.is_due(plan)
    ):

        def general(operands: Sequence[Any], _: Any) -> None:
            write(op, operands, (), operands[:1], False)

        hint = outs[0]._spec, getattr(operands[1], "_spec", None)
        inline_cache.add(op, hint, general, plan, operands, type(outs[0]), None, False)
    dispatch.execute(plan, operands, buffers, ready, NDArray)
    for k in () if thread.modes.recording else plan.written:
        if k not in plan.reads:
            _forget_spent(operands[k])
    return None


def _forget_spent(x: NDArray) -> None:
    """An earlier step's result that has been overwritten whole is a plain array again."""
    root = x if x._alias is None or x.size != x._alias.root.size else x._alias.root
    if root._ag is not None and root._ag.rule is not None and is_spent(root._ag):
        cut_loose(root)


def clear(x: NDArray) -> None:
    """Set an array to zero, with no recording. For a sparse one this takes no time."""
    if x.stype == "default":
        write(creation.full_like, (x, 0), (None, None), (x,), False)
    else:
        write(sparse_zeros, (), (x.shape, x.dtype, x.stype, x.device), (x,), False)
