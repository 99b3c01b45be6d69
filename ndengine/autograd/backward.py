"""`backward` and `grad`: start a walk of the tape, and deliver what it finds."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ndengine.autograd.replay import Flows, PlainPass, Raw, RecordedPass, freed_error, walk
from ndengine.core import lazy, modes
from ndengine.core.inplace import clear, write
from ndengine.core.tape import FREED, AGInfo, Mark, between, entry
from ndengine.core.view_history import history_of
from ndengine.errors import ArgumentError, AutogradError, DTypeError, NotTraceable, ShapeError
from ndengine.imperative import Imperative, invoke
from ndengine.ir.op import OpReq, remember
from ndengine.ndarray import FREE, NDArray, ready, wrap
from ndengine.ops import elementwise
from ndengine.ops.array import creation, shape
from ndengine.storage import dtypes
from ndengine.storage.device import cpu
from ndengine.storage.spec import Spec
from ndengine.tracing.tracer import Tracer

Arrays = NDArray | Sequence[NDArray]

#: `backward` delivers the gradient of such a mark as soon as it is final, and then makes the call.
watchers: dict[Mark, Callable[[], None]] = {}

_ones: dict[Spec, Raw] = {}
_plain_pass: Callable[..., PlainPass] = functools.cache(PlainPass)


def as_list(name: str, arrays: Any) -> list[Any]:
    """One array, or a sequence of arrays and Nones, as a list."""
    if isinstance(arrays, NDArray):
        return [arrays]
    if isinstance(arrays, list | tuple) and all(
        x is None or isinstance(x, NDArray) for x in arrays
    ):
        return list(arrays)
    raise DTypeError(f"{name}: expected an array or a list of arrays, got {type(arrays).__name__}.")


def request(grad_req: str) -> OpReq:
    """The write request that a `grad_req` names."""
    if grad_req not in ("write", "add", "null"):
        raise ArgumentError(f"grad_req must be 'write', 'add' or 'null', not {grad_req!r}.")
    return OpReq(grad_req)


def mark_variables(
    variables: Arrays, gradients: Arrays, grad_reqs: str | Sequence[str] = "write"
) -> None:
    """Have `backward` put the gradient of each variable in the matching array of `gradients`."""
    variables, gradients = (
        as_list("mark_variables", variables),
        as_list("mark_variables", gradients),
    )
    reqs = [grad_reqs] * len(variables) if isinstance(grad_reqs, str) else grad_reqs
    if not len(variables) == len(gradients) == len(reqs):
        raise ArgumentError(
            f"mark_variables: got {len(variables)} variables, {len(gradients)} gradients and"
            f" {len(reqs)} requests."
        )
    for variable, gradient, req in zip(variables, gradients, reqs, strict=True):
        Imperative().mark_variable(variable, gradient, request(req))


def _all_ones(spec: Spec) -> Raw:
    """The default head gradient. It is one number, broadcast."""
    if spec not in _ones:
        device = spec.device or cpu()
        one = device.put(np.ones((), spec.dtype))
        data = creation.broadcast_to.reference((), (spec.shape,), device)(one)
        remember(_ones, spec, (data, Spec.of(data, spec.device), False))
    return _ones[spec]


def _seeds(name: str, heads: list[NDArray], head_grads: Any) -> list[Any]:
    seeds = [None] * len(heads) if head_grads is None else as_list(name, head_grads)
    if len(seeds) != len(heads):
        raise ArgumentError(f"{name}: got {len(heads)} heads, but {len(seeds)} head gradients.")
    return seeds


def _start(
    name: str, heads: list[NDArray], head_grads: Any, mode: PlainPass
) -> list[tuple[AGInfo, Any]]:
    seeds = _seeds(name, heads, head_grads)
    return [_head(name, head, seed, mode) for head, seed in zip(heads, seeds, strict=True)]


def _head(name: str, head: NDArray, seed: NDArray | None, mode: PlainPass) -> tuple[AGInfo, Any]:
    """The tape entry of a head, and its gradient."""
    if modes.thread.modes.intercept is not None:
        raise NotTraceable(f"{name}: gradients cannot be taken while a graph is being traced.")
    if lazy.waiting:
        lazy.flush()  # a held op may use history that this pass frees, or a gradient it writes
    info = head._ag
    if head._alias is not None and (info is None or info.rule is not FREED):
        info = history_of(head)
    if info is None:
        raise AutogradError(
            f"{name}: this array has no history. Compute it inside `with autograd.record():`,"
            " from arrays on which `attach_grad()` was called."
        )
    if info.rule is FREED:
        raise freed_error()
    if seed is not None:
        return info, mode.from_array(_fitted(name, seed, head))
    ones = _ones.get(head._spec) or _all_ones(head._spec)
    return info, wrap(mode.cls, ones[0], ones[1]) if type(mode) is RecordedPass else ones


def _fitted(name: str, seed: NDArray, head: NDArray) -> NDArray:
    if seed.shape != head.shape and not seed.size == head.size == 1:
        raise ShapeError(
            f"{name}: a head of shape {head.shape} cannot take a gradient of shape {seed.shape}."
        )
    if seed._spec.dense() is head._spec.dense():
        return seed
    seed = invoke(shape.reshape, (seed,), (head.shape,))
    return invoke(creation.full, (seed,), (head.shape, head.dtype, head.device))


def _deliver(found: dict[AGInfo, Raw | None]) -> None:
    for info, g in found.items():
        mark = info.mark
        if mark is None:
            continue
        grad = mark.grad
        if g is None:
            _deliver_zero(mark)
        elif g[0] is grad._data:
            pass  # it was computed there
        elif (
            g[2]
            and g[1] is grad._spec
            and info.rule is None
            and not (mark.adding or grad._var.shared)
        ):
            grad._data, grad._var = g[0], FREE  # nobody can tell this from a copy
        else:
            write(elementwise.copy, (wrap(NDArray, g[0], g[1]),), (), (grad,), mark.adding)
            ready(grad)  # the engine does not know whose buffer that copy reads
        mark.fresh = True


def _deliver_zero(mark: Mark) -> None:
    grad = mark.grad
    if dtypes.rank(grad.dtype) < 2:
        raise AutogradError(
            f"backward: an array of {grad.dtype} has no gradient. Convert it to a float dtype"
            " before"
            " `attach_grad()`."
        )
    if not mark.adding:
        clear(grad)


class _Delivery:
    """The rule of an extra entry, which hands over the gradient of a watched leaf."""

    def __init__(self, leaf: AGInfo, found: dict[AGInfo, Any]) -> None:
        self.leaf, self.found = leaf, found

    def through(self, *_: Any) -> Flows:
        if self.leaf in self.found:
            _deliver({self.leaf: self.found.pop(self.leaf)})
            if self.leaf.mark is not None and (watcher := watchers.get(self.leaf.mark)):
                watcher()
        return ()


def _deliveries(heads: list[AGInfo], found: dict[AGInfo, Any]) -> list[tuple[AGInfo, Any]]:
    """Flows that make the walk deliver each watched leaf right after the oldest use of it."""
    oldest: dict[AGInfo, int] = {}
    stack, seen = list(heads), set(heads)
    while stack:
        info = stack.pop()
        for parent in info.parents:
            if parent.rule is None:
                if parent.mark in watchers:
                    oldest[parent] = max(info.order, oldest.get(parent, info.order))
            elif parent not in seen:
                seen.add(parent)
                stack.append(parent)
    flows = []
    for k, (leaf, order) in enumerate(oldest.items(), 1):
        extra = entry(_Delivery(leaf, found))
        extra.order = order + k / (len(oldest) + 1)  # type: ignore[assignment]
        flows.append((extra, True))
    return flows


def backward(
    heads: Arrays, head_grads: Any = None, retain_graph: bool = False, train_mode: bool = True
) -> None:
    """Put the gradients of `heads` in the `grad` of every marked array that they depend on.

    `head_grads` weight the heads, and default to ones. The graph is freed unless `retain_graph` is
    set. `train_mode` is the mode in which the `backward` methods of custom functions run.
    """
    if head_grads is None and isinstance(heads, NDArray) and not watchers:
        mode = _plain_pass(type(heads), train_mode)
        _deliver(walk((_head("backward", heads, None, mode),), mode, retain_graph))
        return
    heads = as_list("backward", heads)
    if not heads:
        return
    mode = _plain_pass(type(heads[0]), bool(train_mode))
    if head_grads is not None:
        # A head gradient may be one of the arrays that are about to be written.
        with modes.changed(recording=False):
            given = as_list("backward", head_grads)
            head_grads = [x if x is None else invoke(elementwise.copy, (x,)) for x in given]
    flows, found = _start("backward", heads, head_grads, mode), dict[AGInfo, Any]()
    if watchers:
        flows += _deliveries([info for info, _ in flows], found)
    _deliver(walk(flows, mode, retain_graph, found=found))


def grad(
    heads: Arrays,
    variables: Arrays,
    head_grads: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    train_mode: bool = True,
) -> list[Any]:
    """Return the gradients of `heads` for `variables`, and leave every `grad` as it is.

    The result is a list, even if `variables` is one array. With `create_graph`, the gradients are
    recorded, so they can be differentiated in turn; `retain_graph` then defaults to true.

    >>> import ndengine as mx
    >>> x = mx.np.array([1.0, 2.0])
    >>> x.attach_grad()
    >>> with mx.autograd.record():
    ...     slope = mx.autograd.grad(x**3, x, create_graph=True)[0]
    >>> mx.autograd.grad(slope, x)
    [array([ 6., 12.])]
    """
    head_list, wanted = as_list("grad", heads), as_list("grad", variables)
    if not head_list or not wanted:
        raise ArgumentError("grad: it needs at least one head and one variable.")
    if isinstance(tracer := modes.thread.modes.intercept, Tracer):
        seeds = _seeds("grad", head_list, head_grads)
        seeds = [
            x if x is None else _fitted("grad", x, y) for x, y in zip(seeds, head_list, strict=True)
        ]
        return tracer.gradients(head_list, seeds, wanted, create_graph)
    lazy.flush()
    infos = [x._ag if x._ag is not None and x._ag.rule is FREED else history_of(x) for x in wanted]
    for k, (x, info) in enumerate(zip(wanted, infos, strict=True)):
        if info is None or dtypes.rank(x.dtype) < 2:
            raise AutogradError(
                f"grad: variable {k} is not a float array that was recorded or given"
                " `attach_grad()`."
            )
    targets = {info for info in infos if info is not None}
    mode = (RecordedPass if create_graph else PlainPass)(type(head_list[0]), train_mode)
    flags = modes.thread.modes
    recording, flags.recording = flags.recording, create_graph  # `modes.changed` is slow for this
    try:
        flows = _start("grad", head_list, head_grads, mode)
        needed = between([info for info, _ in flows], targets)
        retain = create_graph if retain_graph is None else retain_graph
        found = walk(flows, mode, retain, targets, needed)
        alone = len(targets) == len(wanted)
        return [_result(x, found.get(info), alone) for x, info in zip(wanted, infos, strict=True)]  # type: ignore[arg-type]
    finally:
        flags.recording = recording


def _result(x: NDArray, g: Any, alone: bool) -> NDArray:
    """A gradient as a new array like `x`. `alone` says that no other result is the same one."""
    if type(g) is tuple:
        if alone and g[2] and g[1] is x._spec and x._ag is not None and x._ag.rule is None:
            return wrap(type(x), g[0], g[1])
        g = wrap(NDArray, g[0], g[1])
    # Going through the variable gives the result its class, and a history even if it is constant.
    result = invoke(creation.full_like, (x, 0 if g is None else g), (None, None))
    ready(result)
    return result
