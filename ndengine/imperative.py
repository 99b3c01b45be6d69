"""The Imperative singleton, and `invoke`: the one road from a call to the engine and the tape.

`invoke` looks up the plan for its operands' specs, runs it, and records it if asked to. That is all
that happens on the hot path; everything else was done once, when the plan was made.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from ndengine import conversion, dispatch, shortcuts, tape
from ndengine.compiler.plan import Call, Plan, Write, check_writable, make_plan, plan_for
from ndengine.errors import ArgumentError, AutogradError, DTypeError, NotTraceable, ShapeError
from ndengine.modes import NumpyShape, OptConstraint, thread
from ndengine.ndarray import NDArray, wrap
from ndengine.ops import elementwise, indexing
from ndengine.ops.registry import Attrs, Op, OpReq, remember
from ndengine.shortcuts import Shortcut
from ndengine.storage import dtypes, random
from ndengine.storage.device import current_device
from ndengine.storage.spec import SCALARS, Shape
from ndengine.tape import FREED, AGInfo, Mark

_CALLS_PER_SHORTCUT, _LONGEST_CHAIN = 8, 8
_UNUSED_KEY = np.zeros((), dtypes.UINT64)


def invoke(op: Op, inputs: Sequence[Any], attrs: Attrs = (), cls: type[NDArray] = NDArray) -> Any:
    """Apply `op` to arrays and Python scalars. Gives an array, or a list if the op has several.

    `attrs` is what `op.pack` gives. Results take the class of the first array, or else `cls`.
    """
    modes = thread.modes
    if modes.intercept is not None:
        return modes.intercept.apply(op, inputs, attrs, cls)
    hint: Any
    try:
        hint = (
            attrs,
            modes.recording,
            getattr(inputs[0], "_spec", None),
            getattr(inputs[-1], "_spec", None),
        )
        shortcut = op.shortcuts.get(hint)
    except (TypeError, IndexError):  # an attribute is a list, or there are no operands
        hint = shortcut = None
    return shortcut(inputs, cls) if shortcut else _invoke(op, attrs, hint, inputs, cls)


def _invoke(op: Op, attrs: Attrs, hint: Any, inputs: Sequence[Any], cls: type[NDArray]) -> Any:
    """The general path. Now and then it leaves a shortcut under `hint`."""
    recording = thread.modes.recording
    if op.implicit and not isinstance(inputs, Completed):
        return _invoke_converted(op, inputs, attrs, cls)
    signature, buffers, ready, first = [attrs], [], True, None
    for x in inputs:
        if isinstance(x, NDArray):
            signature.append(x._spec)  # type: ignore[arg-type]
            buffers.append(x._data)
            if not x._var.readable:
                ready = False
                if x._data is None:
                    return _invoke_converted(op, inputs, attrs, cls)
            if first is None and x._spec is not random.KEY:
                first = x
        elif type(x) in SCALARS:
            signature.append(SCALARS[type(x)])  # type: ignore[arg-type]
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
    if plan is None:
        if op.dynamic:
            return dispatch.run_dynamic(op, inputs, attrs, cls)
        plan = make_plan(Call(op, attrs, key[1:], len(inputs)), key)  # type: ignore[arg-type]

    derivative = None
    if recording:
        parents, mask = histories(inputs)
        if mask:
            derivative = tape.derivative_for(plan, mask)
            plan = derivative.forward
    if ready and _is_hot(plan) and hint is not None:
        general = functools.partial(_invoke, op, attrs, hint)
        _add_shortcut(op, hint, general, plan, inputs, cls, derivative, recording)
    outputs = dispatch.execute(plan, inputs, buffers, ready, cls)
    if derivative is not None:
        info = tape.record(derivative, parents, (*inputs, *outputs))
        if plan.single:
            outputs[0]._ag = info
        else:
            tape.attach_outputs(info, outputs[: plan.visible])
    return outputs[0] if plan.single else outputs[: plan.visible]


def _is_hot(plan: Plan) -> bool:
    plan.calls += 1
    return plan.calls % _CALLS_PER_SHORTCUT == 0 and plan.inline


def _add_shortcut(op: Op, hint: Any, general: Shortcut, *call: Any) -> None:
    """Calls that share a hint try their shortcuts in turn, and then the general path."""
    earlier = op.shortcuts.get(hint)
    depth = getattr(earlier, "depth", 0) % _LONGEST_CHAIN
    shortcut: Any = shortcuts.build(*call, earlier if depth else general)  # type: ignore[call-arg]
    shortcut.depth = depth + 1
    remember(op.shortcuts, hint, shortcut)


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


# Operands that need work first


class Completed(tuple[Any, ...]):
    """Operands that already include the random key, if their op takes one."""


def freeze(op: Op, attrs: Attrs) -> Attrs:
    """Attributes in hashable form."""

    def frozen(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            value = value.tolist()
        if isinstance(value, list | tuple):
            return tuple(map(frozen, value))
        if type(value).__hash__ is None:
            raise DTypeError(f"{op.name}: a {type(value).__name__} cannot be an attribute.")
        return value

    return frozen(attrs)


def convert(inputs: Sequence[Any], cls: type[NDArray]) -> list[Any]:
    """Turn operands into arrays and Python scalars. A NumPy scalar counts as a Python one."""
    first = next((x for x in inputs if isinstance(x, NDArray)), None)

    def converted(x: Any) -> Any:
        if isinstance(x, NDArray) or type(x) in SCALARS:
            return x
        if isinstance(x, np.generic) and type(x.item()) in SCALARS:
            return x.item()
        if first is None:
            return conversion.from_data(cls, x, None, current_device())
        return conversion.from_data(type(first), x, None, first.device)

    return list(map(converted, inputs))


def complete(
    op: Op, inputs: Sequence[Any], attrs: Attrs, new_key: Callable[[Any], Any]
) -> tuple[Completed, Attrs]:
    """Add what an op takes from its surroundings: the training mode, and a key for a device."""
    if isinstance(inputs, Completed) or not op.implicit:
        return Completed(inputs), attrs
    named = op.unpack(attrs)
    if named.get("train", False) is None:
        named["train"] = thread.modes.training
    if op.random:
        devices = (x.device for x in inputs if isinstance(x, NDArray))
        device = named.get("device") or next(devices, None) or current_device()
        inputs = (new_key(device if named.get("train", True) else None), *inputs)
    return Completed(inputs), tuple(named.values())


def draw_key(device: Any) -> NDArray:
    """The next key of a device's random stream, as an operand. With no device, one never used."""
    return wrap(NDArray, _UNUSED_KEY if device is None else random.next_key(device), random.KEY)


def _builder_among(inputs: Sequence[Any]) -> Any:
    """What builds graphs for a symbolic operand, if there is one."""
    return next((x.builder for x in inputs if hasattr(type(x), "builder")), None)


def _prepared(
    op: Op, inputs: Sequence[Any], attrs: Attrs, cls: type[NDArray]
) -> tuple[Completed, Attrs]:
    operands = convert(inputs, cls)
    for x in operands:
        if isinstance(x, NDArray) and x._data is None:
            x._dc.tracer.compute(x)  # type: ignore[union-attr]
    return complete(
        op, Completed(operands) if isinstance(inputs, Completed) else operands, attrs, draw_key
    )


def _invoke_converted(op: Op, inputs: Sequence[Any], attrs: Attrs, cls: type[NDArray]) -> Any:
    if (builder := _builder_among(inputs)) is not None:
        return builder.apply(op, inputs, attrs, cls)
    return invoke(op, *_prepared(op, inputs, attrs, cls), cls)


# History


def histories(inputs: Sequence[Any]) -> tuple[list[AGInfo], int]:
    """The tape entries of the operands that have one, and a bit for each such operand."""
    parents, mask, bit = [], 0, 1
    for x in inputs:
        if isinstance(x, NDArray):
            info = x._ag
            if x._alias is not None or (info is not None and info.rule is FREED):
                info = history_of(x)
            if info is not None:
                parents.append(info)
                mask |= bit
        bit <<= 1
    return parents, mask


def history_of(x: NDArray) -> AGInfo | None:
    """The tape entry of an array, brought up to date."""
    alias = x._alias
    if alias is not None and alias.history is not (written := alias.root._ag):
        if written is not None and written.rule is not None:  # a recorded write changed the root
            _refuse_leaf("a recorded write", x)
            _set_history(x, _record_only(indexing.window, (alias.root,), _window(x)))
        alias.history = alias.root._ag
    if x._ag is not None and x._ag.rule is FREED:  # backward has cut it loose
        mark, x._ag = x._ag.mark, None
        if mark is not None:
            x._ag = tape.entry()
            x._ag.mark = mark
    return x._ag


def _set_history(x: NDArray, info: AGInfo | None) -> None:
    if info is not None and x._ag is not None and x._ag.mark is not None:
        info.mark, x._ag.mark = x._ag.mark, None
    x._ag = info


def _record_only(op: Op, inputs: Sequence[NDArray], attrs: Attrs) -> AGInfo | None:
    """Record a call whose effect comes about some other way. Its gradient must save nothing."""
    parents, mask = histories(inputs)
    if not mask:
        return None
    plan = plan_for(op, attrs, tuple(x._spec for x in inputs))
    return tape.record(tape.derivative_for(plan, mask), parents, ())


def _window(x: NDArray) -> tuple[Shape, Shape, int]:
    """The shape, strides and offset of an array within its root."""
    if x._alias is None:
        return x.shape, x._spec.dense().strides, 0
    root = x._alias.root
    if not root._spec.contiguous:
        raise AutogradError(
            "a recorded write cannot go through a view of a detached, strided array. Copy that"
            " array first."
        )
    moved = x._data.ctypes.data - root._data.ctypes.data
    return x.shape, x._spec.strides, moved // x.dtype.itemsize if x.size else 0


def _refuse_leaf(name: str, x: NDArray) -> None:
    if x._ag is not None and x._ag.rule is None:
        raise AutogradError(
            f"{name}: an array with an attached gradient cannot be changed in place while"
            " recording."
            " Change it under `autograd.pause()`, or change a copy."
        )


# Writing


def is_watched(arrays: Sequence[Any]) -> bool:
    """Whether an op on these has to be recorded or traced."""
    modes = thread.modes
    if modes.intercept is not None:
        return True
    if not modes.recording:
        return False
    roots = [x._alias.root for x in arrays if isinstance(x, NDArray) and x._alias is not None]
    return bool(histories([*arrays, *roots])[1])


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
    at_risk = isinstance(x, NDArray) and x._var.shared and any(x._var is out._var for out in outs)
    return invoke(elementwise.copy, (x,)) if at_risk and x._data is not None else x


def assign(name: str, target: NDArray, value: NDArray) -> None:
    """Make `target` hold `value`, a new array of the same shape and dtype, history included."""
    modes = thread.modes
    if modes.intercept is not None:
        modes.intercept.assign(name, target, value)
        return
    if target._data is None:
        target.wait_to_read()
    root = target if target._alias is None else target._alias.root
    if modes.recording:
        for x in (root, target):
            history_of(x)
            _refuse_leaf(name, x)
    if not target._var.shared:
        # A new buffer costs no copy, and leaves the old one intact for the tape.
        target._data, target._var = value._data, value._var
        if modes.recording:
            _set_history(target, value._ag)
        return
    info = (
        _record_only(indexing.window_update, (root, value), _window(target))
        if modes.recording
        else None
    )
    write(elementwise.copy, (value,), (), (target,), False)
    if info is not None:
        _set_history(root, info)


def write(
    op: Op, inputs: Sequence[Any], attrs: Attrs, outs: Sequence[NDArray], adding: bool
) -> None:
    """Run `op` straight into `outs`, with no recording."""
    if op.implicit and not isinstance(inputs, Completed):
        inputs, attrs = _prepared(op, inputs, attrs, type(outs[0]))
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
    buffers, ready = [], True
    for x in operands:
        if isinstance(x, NDArray) and x._data is not None:
            signature.append(x._spec)
            buffers.append(x._data)
            if not x._var.readable:
                ready = False
        elif type(x) in SCALARS:
            signature.append(SCALARS[type(x)])
            buffers.append(x)
        else:
            _prepared(op, Completed(outs), attrs, NDArray)
            return write(op, *_prepared(op, inputs, attrs, type(outs[0])), outs, adding)
    key = tuple(signature)
    try:
        plan: Plan | None = op.plans.get(key)
    except TypeError:
        return write(op, inputs, freeze(op, attrs), outs, adding)
    if plan is None:
        writes = tuple(Write(position, adding) for position in positions)
        plan = make_plan(Call(op, attrs, key[-len(operands) :], len(inputs), writes), key)
    if (
        ready
        and positions == [0]
        and len(operands) == len(inputs) == 2
        and not (attrs or adding)
        and _is_hot(plan)
    ):

        def general(operands: Sequence[Any], _: Any) -> None:
            write(op, operands, (), operands[:1], False)

        hint = outs[0]._spec, getattr(operands[1], "_spec", None)
        _add_shortcut(op, hint, general, plan, operands, type(outs[0]), None, False)
    dispatch.execute(plan, operands, buffers, ready, NDArray)
    return None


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
        variable._ag = info or tape.entry()
        variable._ag.mark = Mark(gradient, req is OpReq.kAddTo)
