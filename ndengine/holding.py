"""Hold elementwise ops on large arrays until a result is needed, then run them as one kernel.

A held array has a spec but no buffer. Its `Held` says how to compute it, from other held arrays and
from snapshots of real ones. When something needs it, the whole run becomes one composite op: so it
is one plan, one engine task and, under `record`, one tape entry with a fused backward. A reduction
or an in-place write that consumes a held array joins that op too.

Invariants:
  * Before a storage is written, the held arrays that read it are computed.
  * An intermediate that nobody holds is never stored. One that is held and recorded is computed on
    its own, so that it has a tape entry of its own.
  * An intermediate is stored along with a result only if no failure could spoil that result alone.
  * Only ops that generated loops compute are held. Those fail only for want of memory.
"""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from ndengine import engine, modes, settings
from ndengine.compiler.plan import Plan
from ndengine.errors import MXNetError
from ndengine.history import history_of
from ndengine.ndarray import HELD, NDArray, Storage, before_change, settle, storage_of, wrap
from ndengine.ops.families import Composite
from ndengine.ops.node import Node
from ndengine.ops.registry import Attrs, Op, remember

#: How many ops one run may have, and how many arrays may be held at once.
_LONGEST_RUN, _MOST_HELD = 48, 32

#: The held arrays, oldest first. Some may have died or been computed since.
waiting: list[weakref.ref[NDArray]] = []
#: `imperative.invoke`, which lies above this module and puts itself here.
invoke: Callable[..., Any] = NotImplemented

_fused: dict[Any, Op] = {}
_lock = threading.RLock()
settings.on_change.append(_fused.clear)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


class Held:
    """One op of a run. Each input is a `Held`, an array or a Python scalar."""

    __slots__ = ("array", "attrs", "below", "error", "inputs", "op", "recorded", "used", "value")

    def __init__(self, op: Op, attrs: Attrs, inputs: list[Any], recorded: bool) -> None:
        self.op, self.attrs, self.inputs, self.recorded = op, attrs, inputs, recorded
        self.array: Callable[[], NDArray | None] = lambda: None
        #: A snapshot of the result, once it has been computed.
        self.value: NDArray | None = None
        #: Why it could not be computed. Running out of memory is the one way for that to happen.
        self.error: MXNetError | None = None
        #: It has been computed within another kernel without being stored.
        self.used = False
        #: The ops of the run that come before it, in order.
        self.below: dict[Held, None] = {}
        for x in inputs:
            if type(x) is Held:
                self.below |= x.below
                self.below[x] = None

    @property
    def tracer(self) -> Held:
        """What computes an array that has no buffer."""
        return self

    def compute(self, array: NDArray) -> None:
        """Give `array`, whose op this is, its buffer."""
        with _lock:
            if array._var is HELD:
                _run(self, array)

    def steps(self) -> list[Held]:
        """The ops that this one still needs, then itself."""
        if not self.below:
            return [self]
        needed = {self}
        for step in reversed([*self.below, self]):
            if step in needed:
                needed.update(x for x in step.inputs if type(x) is Held and x.value is None)
        return [step for step in (*self.below, self) if step in needed]


def _snapshot(x: NDArray, recording: bool) -> NDArray:
    """Another handle for what `x` holds now, whatever buffer or history `x` is given later."""
    twin = wrap(type(x), x._data, x._spec)
    twin._var, twin._ag = storage_of(x), history_of(x) if recording else None
    return twin


def _describe(
    op: Op, attrs: Attrs, operands: Sequence[Any], keep: Callable[[NDArray], NDArray]
) -> Held:
    recording = modes.thread.modes.recording
    arrays = [x for x in operands if isinstance(x, NDArray)]
    for x in arrays:
        held: Any = x._dc
        # No gradient may pass through an op that is not recorded.
        if x._var is HELD and (len(held.below) >= _LONGEST_RUN or held.recorded > recording):
            held.compute(x)
    inputs = [
        x if not isinstance(x, NDArray) else x._dc if x._var is HELD else keep(x) for x in operands
    ]
    recorded = recording and any(
        x.recorded if type(x) is Held else isinstance(x, NDArray) and history_of(x) is not None
        for x in inputs
    )
    return Held(op, attrs, inputs, recorded)


def may_hold(operands: Sequence[Any]) -> bool:
    """Not if another library could change an operand, nor in a task, which must finish.

    The `check` setting needs each op to run at its own line.
    """
    exposed = any(isinstance(x, NDArray) and x._var.exposed for x in operands)
    return not exposed and not engine.default.in_task() and settings.current.check == "off"


def hold(plan: Plan, operands: Sequence[Any], cls: type[NDArray]) -> NDArray:
    """The result of an elementwise plan, not yet computed."""
    recording = modes.thread.modes.recording
    with _lock:
        held = _describe(plan.call.op, plan.call.attrs, operands, lambda x: _snapshot(x, recording))
        array = wrap(cls, None, plan.outputs[0])
        array._var, array._dc, held.array = HELD, held, weakref.ref(array)  # type: ignore[assignment]
        waiting.append(held.array)
        if len(waiting) > _MOST_HELD:
            for oldest in _still_waiting()[: -_MOST_HELD // 2]:
                settle(oldest)
    return array


def _is_waiting(x: Any) -> bool:
    return x._var is HELD and x._dc.error is None


def _still_waiting() -> list[NDArray]:
    arrays = [x for ref in waiting if (x := ref()) is not None and _is_waiting(x)]
    waiting[:] = map(weakref.ref, arrays)
    return arrays


def flush(written: Sequence[Storage] | None = None) -> None:
    """Compute the held arrays that read any of these storages; by default, all of them."""
    if not waiting:
        return
    with _lock:
        for array in reversed(
            _still_waiting()
        ):  # the latest first, as its kernel stores the others
            held: Any = array._dc
            if _is_waiting(array) and (
                written is None or _storages_read(held).intersection(written)
            ):
                # A failure belongs to that array, and not to the write that is about to happen.
                with contextlib.suppress(*[MXNetError] * (written is not None)):
                    _run(held, array)
        _still_waiting()


def _storages_read(held: Held) -> set[Storage]:
    inputs = (x.value if type(x) is Held else x for step in held.steps() for x in step.inputs)
    return {x._var for x in inputs if isinstance(x, NDArray)}


def _compose(steps: list[Held], outputs: list[Held]) -> tuple[Op, list[Any]]:
    """One op that does `steps`, and its operands. Runs of the same form share that op."""
    numbers = {step: k for k, step in enumerate(steps)}
    places: dict[Any, int] = {}
    operands: list[Any] = []

    def reference(x: Any) -> int:
        """A step's number, or the complement of an operand's."""
        if type(x) is Held:
            if x in numbers:
                return numbers[x]
            x = x.value
        # Snapshots of one array are one operand, which the kernel then reads once.
        key = (id(x._data), id(x._ag)) if isinstance(x, NDArray) else len(operands)
        if key not in places:
            places[key] = len(operands)
            operands.append(x)
        return ~places[key]

    program = tuple((step.op, step.attrs, tuple(map(reference, step.inputs))) for step in steps)
    wanted = tuple(numbers[step] for step in outputs)
    if (op := _fused.get((program, wanted))) is None:

        def body(*inputs: Node) -> Any:
            values: list[Node] = []
            for step, attrs, references in program:
                result = step.apply(
                    [values[k] if k >= 0 else inputs[~k] for k in references], attrs
                )
                values.append(result if isinstance(result, Node) else result[0])
            return values[wanted[0]] if len(wanted) == 1 else [values[k] for k in wanted]

        name = ", ".join(dict.fromkeys(step.op.name for step in steps))
        op = Composite(name, body=body, registered=False)
        remember(_fused, (program, wanted), op)
    return op, operands


def _plan_run(root: Held, may_store: bool) -> tuple[list[Held], list[tuple[Held, NDArray]]]:
    """The steps of a run, and the intermediates that it should store too."""
    for step in root.steps():
        if step.error:
            raise step.error
        if step is root:
            break
        array = step.array()
        if (
            array is not None
            and step.value is None
            and (step.recorded or (step.used and not may_store))
        ):
            _run(step, array)
    steps, stored = root.steps(), []
    doubtful = {var for var in _storages_read(root) if not var.readable} if steps[1:] else None
    for step in steps[:-1]:
        if (array := step.array()) is not None:
            # A direct operand is usually a temporary that Python has not let go of yet.
            if (
                may_store
                and not root.recorded
                and (step.used or not any(x is step for x in root.inputs))
                and (not doubtful or doubtful <= _storages_read(step))
            ):
                stored.append((step, array))
            step.used = True
    return steps, stored


def _run(root: Held, array: NDArray | None) -> Any:
    flags = modes.thread.modes
    outer = flags.recording, flags.intercept
    try:
        steps, stored = _plan_run(root, may_store=True)
        op, operands = _compose(steps, [root, *(step for step, _ in stored)])
        flags.recording, flags.intercept = root.recorded, None
        result = invoke(op, operands)
    except MXNetError as error:
        # Its operands may change from now on, so it cannot be tried again.
        root.error, root.inputs, root.below = error, [], {}
        raise
    finally:
        flags.recording, flags.intercept = outer
    first, *others = result if stored else [result]
    for (step, target), value in zip([(root, array), *stored], [first, *others], strict=True):
        if target is not None:
            # Nothing is called between these stores, so neither Ctrl-C nor a thread can cut in.
            var, step.value = storage_of(value), value
            target._data, target._ag, target._var = value._data, value._ag, var
            target._dc = None  # last, since other threads take it as a sign that all is done
            step.inputs, step.below = [], {}  # later steps read this result instead
    return first


def consume(plan: Plan, operands: Sequence[Any], cls: type[NDArray]) -> Any:
    """Run a plan made of loops now, together with its held operands."""
    with _lock:
        result = _run(_describe(plan.call.op, plan.call.attrs, operands, lambda x: x), None)
    result.__class__ = cls
    return result


def composed_with_operands(op: Op, attrs: Attrs, operands: Sequence[Any]) -> tuple[Op, list[Any]]:
    """An op that does `op` and what its held operands need, unrecorded; and its operands."""
    with _lock, modes.changed(recording=False):
        root = _describe(op, attrs, operands, lambda x: x)
        return _compose(_plan_run(root, may_store=False)[0], [root])


before_change.append(flush)
engine.default.before_wait_for_all.append(flush)
