"""Make an `Op` of an `Operator`. Its backward kernel is wrapped as an operator in its turn.

The op's results are the outputs, then the new values of mutated inputs, then the state if there is
one. A kernel changes a copy of a mutated input, so a failure leaves the input as it was.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import KW_ONLY, dataclass
from typing import Any

from ndengine.core.modes import thread
from ndengine.engine import ExecType
from ndengine.errors import (
    ArgumentError,
    DeviceError,
    DTypeError,
    ShapeError,
    UnsupportedError,
    blame,
)
from ndengine.extension.operators import Context, Operator
from ndengine.graph import states
from ndengine.graph.infer.types import STORAGE_CODES
from ndengine.ir.op import STATE, Attrs, DispatchMode, Function, Inferred, Node, Resource
from ndengine.ops.classic.table import Bound, signed
from ndengine.storage import dtypes, gpu, sparse
from ndengine.storage.device import cpu
from ndengine.storage.sparse import Sparse
from ndengine.storage.spec import Spec

#: The attribute that says how many of the last inputs are left out of inference.
EXTRA_INPUTS = "__ext_extra_inputs__"


def _inference(
    name: str, infer: Function, read: Function, extra: int, count: int, noun: str
) -> Callable[[list[Any]], Sequence[Any]]:
    """An operator's `infer_shape` or `infer_type`, with its answers checked."""
    mismatch = ShapeError if noun == "shape" else DTypeError

    def checked(known: list[Any]) -> Sequence[Any]:
        given = known[: len(known) - extra]
        complete = all(x is not None for x in given)
        if not complete and given[0] is None:
            return []
        try:
            found = list(given)
            results = [None if x is None else read(x) for x in infer(found)]
            found = [None if x is None else read(x) for x in found]
        except Exception as error:
            if complete:
                raise blame(name, error) from error
            return []  # it needs more to go on
        for k, (old, new) in enumerate(zip(given, found, strict=True)):
            if old is not None and new is not None and old != new:
                raise mismatch(f"{name}: input {k} has {noun} {old}, but it needs {noun} {new}.")
            known[k] = new if old is None else old
        if not complete:  # whoever asks will ask again, now that more is known
            return []
        if len(results) != count or any(x is None for x in results):
            raise mismatch(f"{name}: it has {count} outputs, but inferred the {noun}s {results}.")
        return results

    return checked


def _dense(x: Any) -> Any:
    return x.toarray() if isinstance(x, Sparse) else x


@dataclass(eq=False, repr=False)
class _Call(Bound):
    _: KW_ONLY
    operator: Operator
    extra: int

    def _parameters(self) -> list[inspect.Parameter]:
        hidden = (
            (["train"] if self.operator.reads_mode else [])
            + (["device"] if not self.slots else [])
            + ["out"]
        )
        inputs = [*(["seed"] if self.operator.random else []), "*inputs"]
        shown = signed(lambda: None, inputs, dict.fromkeys(hidden))
        return list(inspect.signature(shown).parameters.values())

    def _storage(self, specs: Sequence[Spec]) -> Sequence[str] | None:
        stypes = [spec.stype for spec in specs[self.random : len(specs) - self.extra]]
        try:
            found = self.operator.infer_storage(stypes)
        except Exception as error:
            raise blame(self.name, error) from error
        if found is not None and (len(found) != self.count or set(found) - set(STORAGE_CODES)):
            raise DTypeError(f"{self.name}: it has {self.count} outputs, but inferred {found}.")
        return found

    def dispatch_mode(self, specs: Sequence[Spec], attrs: Attrs) -> DispatchMode:
        if all(spec.stype == "default" for spec in specs):
            return DispatchMode.kFCompute
        served = self._storage(specs) is not None
        return DispatchMode.kFComputeEx if served else DispatchMode.kFComputeFallback

    def _infer_all(self, specs: tuple[Spec, ...], attrs: Attrs) -> Inferred:
        inputs = specs[self.random :]
        if len(inputs) != len(self.slots) or any(spec.weak for spec in inputs):
            raise DTypeError(f"its inputs are the arrays {list(self.slots)}; got {list(inputs)}.")
        shapes = self.infer_shapes([spec.shape for spec in inputs])
        types = self.infer_types([spec.dtype for spec in inputs])
        stypes = self._storage(specs) or ["default"] * self.count
        results = [Spec(s, t, stype=x) for s, t, x in zip(shapes, types, stypes, strict=True)]
        results += [specs[k].copied() for k in self.mutated] + (
            [STATE] if self.create_state else []
        )
        return Inferred(self._place(results, specs, attrs), len(results) > 1)

    def _bound(self, specs: Sequence[Spec], attrs: Attrs, compiler: Any, xp: Any) -> Function:
        operator, first, count = self.operator, self.random, self.count
        if self.dispatch_mode(specs, attrs) is DispatchMode.kFComputeFallback:
            on_dense = self._bound([spec.dense() for spec in specs], attrs, compiler, xp)
            return lambda *buffers, **out: on_dense(*map(_dense, buffers), **out)
        results = self.inferred(tuple(specs), attrs).specs
        device = results[0].device or cpu()
        forward = _kernel(self.name, operator, "forward", device.device_type)
        allocators = [sparse.allocator(spec) for spec in results]
        contiguous = all(spec.contiguous and spec.stype == "default" for spec in specs)
        made_sparse = [k for k, spec in enumerate(results[:count]) if spec.stype != "default"]
        changed = [(k - first, n) for n, k in enumerate(self.mutated, count)]
        stateful = operator.defines("create_state")
        shapes, types = [x.shape for x in specs[first:]], [x.dtype for x in specs[first:]]
        is_train, waits = (
            bool(self.unpack(attrs).get("train")),
            self.exec_type is not ExecType.kAsync,
        )
        single = len(results) == 1
        signature = device, *shapes, *types
        create = functools.partial(operator.create_state, device, shapes, types)

        def with_state(ctx: Context, inputs: list[Any], filled: Any, recorded: bool) -> Any:
            def finished(loan: states.Loan) -> Any:
                ctx.state, filled[-1][()] = loan.state, loan
                pending = forward(ctx, inputs, list(filled[:count]))
                if isinstance(pending, Future):  # the next call may use the same state
                    pending.result()
                return pending

            if (kept := states.in_use()) is None:
                return finished(states.Loan(create()))
            with kept.lend(self, signature, create, recorded) as loan:
                return finished(loan)

        def run(*buffers: Any, out: Any = None) -> Any:
            filled = [make() for make in allocators] if out is None else [out] if single else out
            inputs = list(buffers[first:] if contiguous else map(_prepared, buffers[first:]))
            for k, n in changed:
                filled[n][...] = inputs[k]
                inputs[k] = filled[n]
            ctx = Context(self, device, is_train, None, buffers[0] if first else None, xp)
            # The array ops that a kernel calls are its own business: not recorded, and not traced.
            modes = thread.modes
            outer = modes.recording, modes.interceptors, modes.training
            modes.recording, modes.interceptors, modes.training = False, (), is_train
            try:
                if stateful:
                    pending = with_state(ctx, inputs, filled, outer[0])
                else:
                    pending = forward(ctx, inputs, list(filled[:count]))
            finally:
                modes.recording, modes.interceptors, modes.training = outer
            if pending is not None or not waits:
                if not isinstance(pending, Future):
                    raise DTypeError(
                        "a kernel fills its outputs. It returns None, or under kAsync a future;"
                        f" not {type(pending).__name__}."
                    )
                if not waits:
                    return pending
                pending.result()
            for k in made_sparse:
                filled[k].trusted = False  # so whoever reads it checks it first
            return filled[0] if single else filled

        return run


def _prepared(x: Any) -> Any:
    return x.validate() if isinstance(x, Sparse) else gpu.namespace(x).asarray(x, order="C")


def _kernel(name: str, operator: Operator, direction: str, device_type: str) -> Function:
    method = direction if device_type.startswith("cpu") else f"{direction}_{device_type}"
    if not operator.defines(method):
        raise DeviceError(f"{name}: it has no {direction} kernel for the {device_type}.")
    return getattr(operator, method)


class _Backward(Operator):
    """Its inputs are the outputs' gradients, the inputs, the outputs, and any state."""

    def __init__(self, name: str, operator: Operator) -> None:
        self.name, self.operator, self.stateful = name, operator, operator.defines("create_state")
        self.outputs = len(operator.inputs)
        self.span = slice(operator.outputs, operator.outputs + self.outputs)
        self.inputs = [str(k) for k in range(self.span.stop + operator.outputs + self.stateful)]
        self.random, self.reads_mode = operator.random, operator.reads_mode
        if operator.exec_type is ExecType.kLocal:
            self.exec_type = ExecType.kLocal

    def infer_shape(self, shapes: list[Any]) -> Sequence[Any]:
        return shapes[self.span]

    def infer_type(self, dtypes: list[Any]) -> Sequence[Any]:
        return dtypes[self.span]

    def infer_storage(self, stypes: Sequence[str]) -> Sequence[str]:
        return self.operator.infer_gradient_storage(stypes[self.span])

    def forward(self, ctx: Context, inputs: list[Any], outputs: list[Any]) -> Any:
        if self.stateful:
            ctx.state = inputs.pop()[()].state
        results = inputs[self.span.stop :]
        grads = [
            _stored_like(g, y) for g, y in zip(inputs[: self.span.start], results, strict=True)
        ]
        for x in outputs:
            if not isinstance(x, Sparse):
                x.fill(0)
        device_type = (ctx.device or cpu()).device_type
        backward = _kernel(self.name, self.operator, "backward", device_type)
        data = inputs[self.span]
        mutated = {k: data[k] for k in map(self.operator.inputs.index, self.operator.mutates)}
        before = {k: x.tobytes() for k, x in mutated.items() if not isinstance(x, Sparse)}
        pending = backward(ctx, grads, data, results, outputs)
        if lost := [self.operator.inputs[k] for k in before if mutated[k].tobytes() != before[k]]:
            raise UnsupportedError(
                f"it changed {', '.join(lost)}, but only `forward` can update an auxiliary state."
            )
        return pending

    forward_gpu = forward


def _stored_like(x: Any, model: Any) -> Any:
    if getattr(x, "stype", None) == getattr(model, "stype", None):
        return x
    return model.from_dense(_dense(x)) if isinstance(model, Sparse) else _dense(x)


def _gradient_rule(name: str, operator: Operator, changed: Sequence[int]) -> Function | None:
    if not any(map(operator.defines, ("gradient", "backward", "backward_gpu"))):
        return None
    backward = functools.cache(lambda: bind(f"{name}_backward", _Backward(name, operator), {}))
    hidden = ["state"] * operator.defines("create_state") + (["seed"] if operator.random else [])

    def rule(g: Any, out: Any, *rest: Node, **mode: Any) -> Sequence[Node | None]:
        given, inputs = dict(zip(hidden, rest, strict=False)), list(rest[len(hidden) :])
        grads, results = ([x] if isinstance(x, Node) else list(x) for x in (g, out))
        grads, outputs = grads[: operator.outputs], results[: operator.outputs]
        for k, value in zip(changed, results[operator.outputs :], strict=True):
            inputs[k] = value
        if operator.defines("gradient"):
            found = operator.gradient(grads, inputs, outputs)
        else:
            seed, state = ([given[key]] if key in given else [] for key in ("seed", "state"))
            found = backward()(*seed, *grads, *inputs, *outputs, *state, **mode)
        return [
            *([None] if operator.random else []),
            *([found] if isinstance(found, Node) else found),
        ]

    mode = dict.fromkeys(["train"] if operator.reads_mode else [])
    return signed(rule, ["g", "out", *hidden, "*inputs"], mode)


def extra_inputs(texts: Mapping[str, str]) -> int:
    """How many extra inputs these attributes ask for."""
    text = texts.get(EXTRA_INPUTS, "0")
    if not text.isdecimal() or len(text) > 4:
        raise ArgumentError(f"{EXTRA_INPUTS} must be a small whole number, not {text!r:.40}.")
    return int(text)


def _dtype(x: Any) -> Any:
    return x if x is STATE.dtype else dtypes.as_dtype(x)


def bind(name: str, operator: Operator, texts: Mapping[str, str]) -> Bound:
    """The op that runs `operator`, which was made from the attributes `texts`."""
    extra, count = extra_inputs(texts), operator.outputs
    if extra:
        operator.inputs = [*operator.inputs, *(f"extra{k}" for k in range(extra))]
    slots = tuple(operator.inputs)
    if count < 1 or set(operator.mutates) - set(slots):
        raise ArgumentError(
            f"it needs an output, and can only mutate inputs; got {count} outputs, the inputs"
            f" {list(slots)} and the mutated inputs {list(operator.mutates)}."
        )
    changed = [slots.index(key) for key in operator.mutates]
    stateful = operator.defines("create_state") or not operator.pure
    exec_type = operator.exec_type
    if operator.defines("create_state"):  # which `graph.states` relies on
        exec_type = ExecType.kLocal
    if exec_type is ExecType.kAsync and (stateful or changed or operator.defines("infer_storage")):
        exec_type = ExecType.kSync  # there is more to do after the kernel, so it is waited for
    return _Call(
        name,
        doc=inspect.getdoc(operator) or "",
        operator=operator,
        extra=extra,
        texts=texts,
        slots=slots,
        count=count,
        infer_shapes=_inference(name, operator.infer_shape, _shape, extra, count, "shape"),
        infer_types=_inference(name, operator.infer_type, _dtype, extra, count, "dtype"),
        grad=_gradient_rule(name, operator, changed),
        mutates=[k + operator.random for k in changed],
        create_state=operator.create_state if stateful else None,
        exec_type=exec_type,
        resources=[Resource.kTempSpace],
        foreign=True,
        registered=False,
    )


def _shape(sizes: Any) -> tuple[int, ...]:
    return tuple(map(int, sizes))
