"""The Imperative singleton, and `invoke`: the one road from a call to the engine and the tape.

`invoke` looks up the plan for its operands' specs, runs it, and records it if asked to. That is all
that happens on the hot path; everything else was done once, when the plan was made.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from ndengine.compiler.plan import Call, check_writable, make_plan
from ndengine.core import dispatch, inline_cache, lazy, tape
from ndengine.core.inplace import assign, write
from ndengine.core.modes import NumpyShape, OptConstraint, thread
from ndengine.core.operands import Completed, builder_among, freeze, prepared
from ndengine.core.tape import Mark
from ndengine.core.view_history import (
    histories,
    history_of,
    is_watched,
)
from ndengine.errors import ArgumentError, DTypeError, NotTraceable, ShapeError
from ndengine.ir.op import Attrs, Op, OpReq
from ndengine.ndarray import HELD, NDArray, materialize, overlaps, wrap
from ndengine.ops import elementwise
from ndengine.ops.array import indexing
from ndengine.storage import dtypes, random
from ndengine.storage.spec import SCALARS

#: Set by `amp.init`. Gives the operands that a call should get instead, or None if it needs no
#: casts. It is only asked when there is no plan, so a call that needs casts must never leave one.
autocast: Callable[[Op, Sequence[Any], Attrs], Sequence[Any] | None] | None = None


def invoke(op: Op, inputs: Sequence[Any], attrs: Attrs = (), cls: type[NDArray] = NDArray) -> Any:
    """Apply `op` to arrays and Python scalars. Gives an array, or a list if the op has several.

    `attrs` is what `op.pack` gives. Results take the class of the first array, or else `cls`.
    """
    modes = thread.modes
    if modes.intercept is not None:
        return modes.intercept.apply(op, inputs, attrs, cls)
    hint: Any
    try:
        first, last = getattr(inputs[0], "_spec", None), getattr(inputs[-1], "_spec", None)
        hint = attrs, modes.recording, first, last
        shortcut = op.shortcuts.get(hint)
    except (TypeError, IndexError):  # an attribute is a list, or there are no operands
        hint = shortcut = None
    return shortcut(inputs, cls) if shortcut else _invoke(op, attrs, hint, inputs, cls)


def hint_for(attrs: Attrs, inputs: Sequence[Any]) -> Any:
    """The key under which `invoke` would now look for a shortcut."""
    first, last = (getattr(inputs[k], "_spec", None) for k in (0, -1))
    return attrs, thread.modes.recording, first, last


def _invoke(op: Op, attrs: Attrs, hint: Any, inputs: Sequence[Any], cls: type[NDArray]) -> Any:
    """The general path. Now and then it leaves a shortcut under `hint`."""
    recording = thread.modes.recording
    if op.implicit and not isinstance(inputs, Completed):
        return _invoke_converted(op, inputs, attrs, cls)
    signature: list[Any] = [attrs]
    buffers, ready, held, first = [], True, False, None
    for x in inputs:
        if isinstance(x, NDArray):
            signature.append(x._spec)
            buffers.append(x._data)
            if not x._var.readable:
                ready = False
                if x._var is HELD:
                    held = True
                elif x._data is None:
                    return _invoke_converted(op, inputs, attrs, cls)
            if first is None and x._spec is not random.KEY:
                first = x
        elif type(x) in SCALARS:
            signature.append(SCALARS[type(x)])
            buffers.append(x)
        else:
            return _invoke_converted(op, inputs, attrs, cls)
    if first is not None:
        cls = type(first)
    key = tuple(signature)
    try:
        plan = op.plans[key]
    except TypeError:  # an attribute is a list
        return invoke(op, inputs, freeze(op, attrs), cls)
    except KeyError:
        plan = None
    if plan is None and autocast and (cast := autocast(op, inputs, attrs)) is not None:
        if cast is not inputs:
            return invoke(op, cast, attrs, cls)
        key, hint = (*key, autocast), None  # this call is exempt, but the next may not be
        plan = op.plans.get(key)
    if plan is None:
        if op.dynamic and held:
            return _invoke_converted(op, inputs, attrs, cls)
        if op.dynamic:
            return dispatch.run_dynamic(op, inputs, attrs, cls)
        plan = make_plan(Call(op, attrs, tuple(signature[1:]), len(inputs)), key)
    deferrable = plan.deferrable or (held and plan.elementwise and plan.all_loops)
    if deferrable and lazy.may_hold(plan, inputs, held):
        return lazy.hold(plan, inputs, cls)
    if held:
        return (
            lazy.consume(plan, inputs, cls)
            if plan.all_loops
            else _invoke_converted(op, inputs, attrs, cls)
        )

    derivative = None
    if recording:
        parents, mask = histories(inputs)
        if mask:
            derivative = tape.derivative_for(plan, mask)
            plan = derivative.forward
            if any([parent.rule is tape.FREED for parent in parents]):
                hint = None  # shortcuts leave such calls to this path
    if ready and inline_cache.is_due(plan) and hint is not None:
        general = functools.partial(_invoke, op, attrs, hint)
        inline_cache.add(op, hint, general, plan, inputs, cls, derivative, recording)
    outputs = dispatch.execute(plan, inputs, buffers, ready, cls)
    if derivative is not None:
        info = tape.record(derivative, parents, (*inputs, *outputs))
        if plan.single:
            outputs[0]._ag = info
        else:
            tape.attach_outputs(info, outputs[: plan.visible])
    return outputs[0] if plan.single else outputs[: plan.visible]


def _invoke_converted(op: Op, inputs: Sequence[Any], attrs: Attrs, cls: type[NDArray]) -> Any:
    if (builder := builder_among(inputs)) is not None:
        return builder.apply(op, inputs, attrs, cls)
    return invoke(op, *prepared(op, inputs, attrs, cls), cls)


lazy.invoke = invoke


def in_place_operator(op: Op) -> Callable[[Any, Any], Any]:
    """The method for `a += b` and its kin."""

    def method(self: NDArray, other: Any) -> Any:
        modes = thread.modes
        if not modes.recording and modes.intercept is None:
            shortcut = op.shortcuts.get((self._spec, getattr(other, "_spec", None)))
            if shortcut:
                shortcut((self, other), type(self))
                return self
        return invoke_into(op, (self, other), (), self)

    return method


def binary_operator(op: Op, *, swap: bool = False) -> Callable[[Any, Any], Any]:
    """A method that applies `op` to an array and another operand: `invoke`, unrolled for speed."""
    plans = op.plans

    def method(self: NDArray, other: Any) -> Any:
        modes = thread.modes
        if not modes.recording and modes.intercept is None and self._var.readable:
            if isinstance(other, NDArray):
                spec, buffer = other._spec if other._var.readable else None, other._data
            else:
                spec, buffer = SCALARS.get(type(other)), other
            plan = plans.get(((), spec, self._spec) if swap else ((), self._spec, spec))
            if plan is not None and plan.plain:
                try:
                    data = plan.run(buffer, self._data) if swap else plan.run(self._data, buffer)
                except Exception as error:
                    return dispatch.failed(plan, error, type(self))[0]
                return wrap(type(self), data, plan.output)
        return invoke(op, (other, self) if swap else (self, other))

    return method


def invoke_into(
    op: Op, inputs: Sequence[Any], attrs: Attrs, out: Any, req: OpReq = OpReq.kWriteTo
) -> Any:
    """Apply `op` and put its results in `out`, an array or a list of arrays, which is returned.

    The result is as if every input were read before anything is written. So kWriteInplace needs no
    care from the caller, and is the same as kWriteTo.
    """
    outs = (out,) if isinstance(out, NDArray) else out
    if outs is out and not (
        isinstance(outs, list | tuple) and all(isinstance(x, NDArray) for x in outs)
    ):
        raise DTypeError(f"{op.name}: `out` must be an ndengine array, not {type(out).__name__}.")
    adding = req is OpReq.kAddTo
    if req is OpReq.kNullOp:
        if op.mutated:
            invoke(op, inputs, attrs)
    elif op.dynamic or is_watched((*inputs, *outs)):
        results = invoke(op, [_shielded(x, outs) for x in inputs], attrs, type(outs[0]))
        results = [results] if isinstance(results, NDArray) else results
        if len(results) != len(outs):
            raise ArgumentError(
                f"{op.name}: it has {len(results)} outputs, but got {len(outs)} destinations."
            )
        for target, value in zip(outs, results, strict=True):
            check_writable(op.name, target._spec)
            if adding or value._spec is not target._spec or value._var.shared:
                value = invoke(indexing.stored, (target, value), (adding,))
            assign(op.name, target, value)
    else:
        write(op, inputs, attrs, outs, adding)
    return out


def _shielded(x: Any, outs: Sequence[NDArray]) -> Any:
    """A copy of an input that is about to be overwritten, in case the tape wants to keep it."""
    at_risk = isinstance(x, NDArray) and x._var.shared and any(overlaps(x, out) for out in outs)
    return invoke(elementwise.copy, (x,)) if at_risk and x._data is not None else x


class Imperative:
    """The runtime's one object: this thread's modes, and the ways to run and differentiate ops."""

    _instance: ClassVar[Imperative | None] = None
    _numpy_shape_everywhere = False
    #: `backward(heads, head_grads, retain_graph, train_mode)`. `ndengine.autograd` supplies it.
    backward: ClassVar[Callable[..., None]]

    invoke = staticmethod(invoke)
    invoke_into = staticmethod(invoke_into)

    def __new__(cls) -> Imperative:
        if cls._instance is None:
            cls._instance = super().__new__(cls)
        return cls._instance

    @classmethod
    def get(cls) -> Imperative:
        """The singleton."""
        return cls()

    def _swap(self, flag: str, value: Any) -> Any:
        previous = getattr(thread.modes, flag)
        setattr(thread.modes, flag, value)
        return previous

    def is_recording(self) -> bool:
        """Whether this thread's ops go on the tape."""
        return thread.modes.recording

    def set_is_recording(self, is_recording: bool) -> bool:
        """Set that flag, and return its old value."""
        return self._swap("recording", bool(is_recording))

    def is_training(self) -> bool:
        """Whether ops such as dropout act as in training, on this thread."""
        return thread.modes.training

    def set_is_training(self, train_mode: bool) -> bool:
        """Set that flag, and return its old value."""
        return self._swap("training", bool(train_mode))

    def is_deferred_compute(self) -> bool:
        """Whether this thread's ops are traced instead of run."""
        return thread.modes.intercept is not None

    def opt_constraints(self) -> OptConstraint:
        """The constraints that nodes traced on this thread get."""
        return thread.modes.constraint

    def set_opt_constraints(self, constraints: OptConstraint) -> OptConstraint:
        """Set those, and return the old ones."""
        return self._swap("constraint", OptConstraint(constraints))

    def is_np_shape(self) -> NumpyShape:
        """Whether NumPy's shape rules are on for this thread, and why."""
        if self._numpy_shape_everywhere:
            return NumpyShape.GlobalOn
        return NumpyShape.ThreadLocalOn if thread.modes.numpy_shape else NumpyShape.Off

    def set_is_np_shape(self, state: NumpyShape) -> NumpyShape:
        """Set that state, and return the old one. Only ThreadLocalOn leaves other threads alone."""
        previous, state = self.is_np_shape(), NumpyShape(state)
        thread.modes.numpy_shape = state is not NumpyShape.Off
        if state is not NumpyShape.ThreadLocalOn:
            self._numpy_shape_everywhere = state is NumpyShape.GlobalOn
        return previous

    def is_np_default_dtype(self) -> bool:
        """Whether floats default to float64, as in NumPy. This holds for the whole process."""
        return dtypes.default_float() == dtypes.FLOAT64

    def set_is_np_default_dtype(self, is_np_default_dtype: bool) -> bool:
        """Set that flag, and return its old value."""
        previous = self.is_np_default_dtype()
        dtypes.set_default_float(dtypes.FLOAT64 if is_np_default_dtype else dtypes.FLOAT32)
        return previous

    def mark_variable(self, variable: NDArray, gradient: NDArray | None, req: OpReq) -> None:
        """Have backward put the gradient of `variable` in `gradient`; with kNullOp, nowhere.

        An array that was computed under `record` keeps its history. Any other becomes a leaf.
        """
        if variable._data is None:
            if thread.modes.intercept is not None:
                raise NotTraceable("attach_grad: gradients cannot be attached to a traced array.")
            variable.wait_to_read()
        info = history_of(variable)
        if gradient is not None:
            materialize(gradient)
        if req is OpReq.kNullOp or gradient is None:
            if info is not None:
                info.mark = None
                variable._ag = None if info.rule is None else info
            return
        if gradient.shape != variable.shape or gradient.device is not variable.device:
            raise ShapeError(
                f"mark_variables: a variable of shape {variable.shape} on {variable.device} cannot"
                f" have a gradient of shape {gradient.shape} on {gradient.device}."
            )
        variable._ag = tape.entry() if info is None or info.rule is tape.FREED else info
        variable._ag.mark = Mark(gradient, req is OpReq.kAddTo)
