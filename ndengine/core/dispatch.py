"""Carry out a plan on arrays: at once if it is cheap and ready, or else through the engine."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Protocol

import numpy as np

from ndengine import engine
from ndengine.compiler.plan import Plan
from ndengine.compiler.signature import Fit
from ndengine.engine import ExecType
from ndengine.errors import blame
from ndengine.ir.op import Attrs, Op, OpReq
from ndengine.ndarray import (
    FREE,
    NDArray,
    Storage,
    before_change,
    class_for,
    overlaps,
    share,
    snapshot,
    storage_of,
    wrap,
)
from ndengine.ndarray import ready as ready_buffer
from ndengine.storage import dtypes, gpu
from ndengine.storage.sparse import Sparse, allocator
from ndengine.storage.spec import Kind, Spec

_engine = engine.default
#: A sparse operand with this many bytes of values makes a call worth a worker.
SPARSE_WORKER_FROM = 8 << 20


class Runtime(Protocol):
    """The `Imperative` singleton, as the parts beneath it that make calls of their own know it."""

    def invoke(
        self, op: Op, inputs: Sequence[Any], attrs: Attrs = (), cls: type[NDArray] = NDArray
    ) -> Any:
        """Apply an op."""

    def invoke_now(self, op: Op, inputs: Sequence[Any], attrs: Attrs) -> Any:
        """Apply an op, and never give a lazy array."""

    def write(
        self, op: Op, inputs: Sequence[Any], attrs: Attrs, outs: Sequence[NDArray], req: OpReq
    ) -> None:
        """Run an op straight into `outs`, with no recording."""


def execute(
    plan: Plan,
    fit: Fit,
    operands: Sequence[Any],
    buffers: Sequence[Any],
    ready: bool,
    cls: type[NDArray],
) -> list[Any]:
    """Run or queue `plan`, and return a handle for each output. `ready`: no operand is pending."""
    if plan.is_view:  # a view reads no values, so it need not wait for them
        return [share(cls, plan.run(*buffers, fit), plan.kinds[0], operands[0])]
    if plan.written:
        for prepare in before_change:
            prepare([storage_of(operands[k]) for k in plan.written])
        operands, buffers = _separate(plan, operands, buffers)
    if plan.exec_type is ExecType.kLocal:
        for k, x in enumerate(operands):
            if isinstance(x, NDArray) and x._var is not FREE:
                engine.wait_for_var(x._var, readers=k in plan.written)
        ready = True
    elif plan.sparse and ready:
        ready = _entries_bytes(buffers) < SPARSE_WORKER_FROM
    results = None
    if plan.written:
        results = _write_inline(plan, operands, [*buffers, fit]) if ready and plan.inline else None
    elif ready and plan.inline:
        try:
            results = plan.run(*buffers, fit)
        except Exception as error:
            return failed(plan, fit, error, cls)
    if results is None:
        return _push(plan, fit, operands, buffers, cls)
    results = [results] if plan.returns_one else results
    return [
        wrap(class_for(cls, kind) if plan.sparse else cls, data, kind)
        for data, kind in zip(results, plan.kinds, strict=True)
    ]


def _entries_bytes(buffers: Sequence[Any]) -> int:
    """What a sparse call costs follows from its operands' entries, which no plan can know."""
    return max((x.data.nbytes for x in buffers if isinstance(x, Sparse)), default=0)


def _separate(
    plan: Plan, operands: Sequence[Any], buffers: Sequence[Any]
) -> tuple[Sequence[Any], Sequence[Any]]:
    """Copy the inputs that overlap what a plan writes, as it assumes that none do."""
    written = {id(buffers[k]): k for k in plan.written}
    shared = {operands[k]._var: k for k in plan.written if operands[k]._var.shared}
    foreign = [operands[k] for k in plan.written if operands[k]._var.exposed] if shared else ()
    for k in plan.only_read:
        x = operands[k]
        if id(buffers[k]) in written or (
            shared
            and isinstance(x, NDArray)
            and (x._var in shared or any(overlaps(x, out) for out in foreign))
        ):
            operands, buffers = list(operands), list(buffers)
            operands[k] = snapshot(x)
            buffers[k] = operands[k]._data
    return operands, buffers


def _write_inline(plan: Plan, operands: Sequence[Any], buffers: Sequence[Any]) -> Any:
    """Run a plan that changes its operands, unless queued work uses them; then return None."""
    with _engine.lock:
        for k in plan.written:
            var = operands[k]._var
            if var.readers or not var.readable:
                return None
        for k in plan.written:
            storage_of(operands[k]).version += 1
        if plan.exec_type is not ExecType.kLocal:
            return _run_writing(plan, buffers)
    return _run_writing(plan, buffers)  # its kernels may wait for other threads


def _run_writing(plan: Plan, buffers: Sequence[Any]) -> Any:
    try:
        return plan.run(*buffers)
    except Exception as error:  # the stores come last, so the operands are as they were
        raise blame(plan.call.op.name, error) from error


def _allocate(plan: Plan, specs: list[Spec], cls: type[NDArray]) -> list[NDArray]:
    try:
        return [wrap(class_for(cls, spec), allocator(spec)(), spec) for spec in specs]
    except MemoryError as error:
        raise blame(plan.call.op.name, error) from None


def failed(plan: Plan, fit: Fit, error: Exception, cls: type[NDArray]) -> list[NDArray]:
    """Outputs that carry `error`. A failure surfaces at a wait, wherever the kernel ran."""
    outputs = _allocate(plan, plan.outputs_at(fit), cls)

    def fail() -> None:
        raise error

    writes = [storage_of(x) for x in outputs]
    engine.push(fail, (), writes, name=plan.call.op.name, exec_type=ExecType.kLocal)
    return outputs


def _size(x: NDArray) -> int:
    return x._data.data.nbytes if isinstance(x._data, Sparse) else x._data.nbytes


def _is_part(x: NDArray) -> bool:
    return x._var.shared and x.size != x._var.size


def _push(
    plan: Plan, fit: Fit, operands: Sequence[Any], buffers: Sequence[Any], cls: type[NDArray]
) -> list[NDArray]:
    specs = plan.outputs_at(fit)
    if not plan.sparse:
        _engine.wait_for_room(sum(spec.nbytes for spec in specs))
    outputs = _allocate(plan, specs, cls)
    arguments = [*buffers, fit, *(x._data for x in outputs)]
    writes: list[Storage] = [
        storage_of(x) for x in (*outputs, *(operands[k] for k in plan.written))
    ]
    # A write through a view may leave part of the storage, and so any failure that spoiled it.
    kept = (k for k in plan.written if _is_part(operands[k]))
    arrays = [x for k in (*plan.reads, *kept) if isinstance(x := operands[k], NDArray)]
    # An operand that nothing else is using may be alive only because this task holds it.
    held = sum(_size(x) for x in arrays if x._var is FREE)
    engine.push(
        _start_async(plan, buffers, outputs)
        if plan.exec_type is ExecType.kAsync
        else lambda: plan.run(*arguments),
        [storage_of(x) for x in arrays],
        writes,
        device=plan.device,
        exec_type=plan.exec_type,
        name=plan.call.op.name,
        nbytes=held + sum(map(_size, outputs)),
        threads=engine.thread_budget() if plan.parallel else 1,
    )
    for x in operands:  # another library may use this memory as soon as the call returns
        if isinstance(x, NDArray) and x._var.exposed:
            engine.wait_for_var(x._var, readers=True)
    return outputs


def _start_async(plan: Plan, buffers: Sequence[Any], outputs: list[NDArray]) -> Callable[..., None]:
    """A kAsync op's kernel starts filling `out`, and returns a future that says when it is done."""
    kernel = plan.call.op.reference(plan.call.specs, plan.call.attrs)
    out = outputs[0]._data if plan.single else tuple(x._data for x in outputs)

    def start(on_complete: Callable[..., None]) -> None:
        future: Future[Any] = kernel(*buffers, out=out)
        future.add_done_callback(lambda done: on_complete(done.exception()))

    return start


def execute_dynamic(plan: Plan, operands: Sequence[Any], cls: type[NDArray]) -> Any:
    """Run a plan whose results' shapes depend on the data. The caller has to wait for that."""
    buffers = [ready_buffer(x) if isinstance(x, NDArray) else x for x in operands]
    try:
        results = plan.run(*buffers)
    except Exception as error:
        raise blame(plan.name, error) from error

    def adopt(result: Any) -> NDArray:
        values = result if gpu.owner(result) else np.asarray(result)
        data = plan.device.put(values, dtypes.as_dtype(values.dtype))
        kind = Kind(data.dtype, plan.device, "default", False)
        return wrap(class_for(cls, kind), data, kind)

    return list(map(adopt, results)) if isinstance(results, tuple | list) else adopt(results)
