"""`Plan`: everything that dispatch needs for one op on one signature, worked out once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ndengine import settings
from ndengine.compiler import sparse_update
from ndengine.compiler.program import Program
from ndengine.engine import ExecType, thread_budget
from ndengine.errors import ArgumentError, MXNetError, blame
from ndengine.ir.node import Graph, Node, placeholder
from ndengine.ir.op import Attrs, Op, remember
from ndengine.ops.array.indexing import stored
from ndengine.ops.families import Composite
from ndengine.ops.linalg.products import gemm
from ndengine.ops.sparse.updates import Compiled
from ndengine.storage import gpu
from ndengine.storage.device import Device, cpu
from ndengine.storage.spec import SCALARS, Spec

#: Work that takes longer than this, in nanoseconds, is worth the trip to a worker thread.
WORKER_FROM = 1_000_000
#: The same for work that uses every thread. Nothing can overlap it, and a worker that wakes while
#: every core is busy can lose half a millisecond.
PARALLEL_WORKER_FROM = 3_000_000
#: The same if it is also recorded, since `backward` soon waits for it.
RECORDED_WORKER_FROM = 30_000_000
#: For a result of this many elements, a pass over memory costs more than holding an op.
LAZY_FROM = 1 << 19
#: A product is held if it takes no more nanoseconds than this for each element of its result.
_THIN = 1.5
_FEWEST_ROWS = 8


class Write(NamedTuple):
    """Where one output goes: to the operand at `position`, by `adding` or by overwriting."""

    position: int
    adding: bool = False


class Call(NamedTuple):
    """An op as it was called. `arity` operands are its inputs; any others are only written."""

    op: Op
    attrs: Attrs
    specs: tuple[Spec, ...]
    arity: int
    writes: tuple[Write, ...] = ()


def check_writable(name: str, spec: Spec) -> None:
    """Refuse to write to an array in which several elements share an address."""
    if spec.overlapping:
        raise ArgumentError(
            f"{name}: the destination is a broadcast view, which is read-only. Copy it first."
        )


def trace(call: Call) -> tuple[Graph, bool]:
    """The graph of a call, and whether the op has a single result."""
    op = call.op
    operands = [placeholder(spec) for spec in call.specs]
    inputs = operands[: call.arity]
    result = op.apply(inputs, call.attrs)
    results = [result] if isinstance(result, Node) else list(result)
    count = len(results) - len(op.mutated) - (op.create_state is not None)
    outputs = results[:count]
    # An input that the body returns unchanged is not written.
    opened = (
        op.expand(results[0].inputs[0], inputs)
        if op.mutated and isinstance(op, Composite)
        else results
    )
    writes = [
        (inputs[k], results[n], False)
        for n, k in enumerate(op.mutated, count)
        if opened[n] is not inputs[k]
    ]
    if call.writes and len(call.writes) != count:
        raise ArgumentError(
            f"{op.name}: it has {count} outputs, but got {len(call.writes)} destinations."
        )
    writes += [
        (operands[w.position], value, w.adding)
        for w, value in zip(call.writes, outputs, strict=False)
    ]
    stores = []
    for target, value, adding in writes:
        check_writable(op.name, target.spec)
        try:
            stores.append((target, stored.body(target, value, adding=adding)))
        except MXNetError as error:
            raise blame(op.name, error) from None
    single = op.has_one_output(result)
    return Graph(operands, [] if call.writes else outputs, stores), single and not call.writes


class Plan(Program):
    """The compiled form of a `Call`, with what the engine and the tape need to know about it.

    The first `visible` outputs are the op's; any others are kept for its gradient.
    """

    def __init__(
        self, call: Call, graph: Graph, single: bool, visible: int, recorded: bool = False
    ) -> None:
        op = call.op
        self.call, self.graph, self.single, self.visible = call, graph, single, visible
        self.derivatives: dict[int, Any] = {}
        self.caches = (self.derivatives,)
        self.calls = 0
        position = {x: k for k, x in enumerate(graph.inputs)}
        self.written = [position[x] for x, _ in graph.stores]
        self.returns_one = single and len(graph.outputs) == 1
        self.is_view = self.returns_one and not op.mutated and graph.outputs[0].offset is not None
        placed = (x.spec.device for x in (*graph.results, *graph.inputs) if x.spec.device)
        self.device: Device = next(placed, cpu())
        devices = [x.spec.device or self.device for x in graph.outputs]
        super().__init__(
            graph,
            name=op.name,
            single=self.returns_one,
            aliases=self.is_view,
            hot=op.hot,
            invariants=op.invariants,
            devices=devices,
        )
        self.only_read = [k for k in self.reads if k not in self.written and not call.specs[k].weak]
        self.outputs = [
            Spec(s.shape, s.dtype, device, s.strides, s.stype)
            for s, device in zip(self.specs, devices, strict=True)
        ]
        self.output = self.outputs[0] if self.outputs else None
        self.sparse = any(spec.stype != "default" for spec in (*call.specs, *self.outputs))
        # A write that runs inline holds the engine's lock, under which a kernel could not wait.
        local = (x.exec_type is ExecType.kLocal or (x.foreign and self.written) for x in self.ops)
        self.exec_type = ExecType.kLocal if any(local) else op.exec_type
        if self.exec_type is ExecType.kAsync and (self.written or self.generated_kernels):
            self.exec_type = ExecType.kSync  # other kernels follow, so the program waits for it
        least = RECORDED_WORKER_FROM if recorded else PARALLEL_WORKER_FROM
        least = least if self.parallel else WORKER_FROM
        cheap = self.nanoseconds < least and self.exec_type is not ExecType.kAsync
        self.inline = (cheap and not self.downloads) or self.exec_type is ExecType.kLocal
        plain_op = op.registered and not op.mutated and self.exec_type is ExecType.kSync
        self.all_loops &= (
            plain_op and not self.is_view and (self.returns_one or len(call.writes) == 1)
        )
        fusing = settings.current.kernels != "reference" and settings.current.engine != "sync"
        #: It may wait, to be fused with what follows.
        self.deferrable = fusing and plain_op and self._gains_by_waiting()
        #: How often in a row it has been held, and then run alone.
        self.deferred_in_vain = 0
        #: The common case, which dispatch handles with no further question.
        self.plain = not self.deferrable and (
            self.inline
            and not self.sparse
            and self.returns_one
            and not self.is_view
            and not self.written
        )

    def _gains_by_waiting(self) -> bool:
        arrays = [spec for k in self.reads if (spec := self.call.specs[k]).device]
        if not arrays or self.written or self.output is None or not self.returns_one:
            return False
        shape, size = self.output.shape, self.output.size
        if self.all_loops:
            # A statistic of each row that keeps its axis is about to be applied to that row.
            rows = any(x.size >= LAZY_FROM and shape == (*x.shape[:-1], 1) for x in arrays)
            return size >= LAZY_FROM or (rows and size >= _FEWEST_ROWS)
        thin = self.nanoseconds * thread_budget() <= _THIN * size
        product = gemm in self.ops and not self.reference_kernels and not self.device.is_gpu
        return product and thin and size >= LAZY_FROM


def make_plan(call: Call, key: Sequence[Any]) -> Plan:
    """Build the plan for a call, and keep it in the op's cache under `key`."""
    graph, single = trace(call)
    try:
        plan = Plan(call, graph, single, len(graph.outputs))
    except (ValueError, OverflowError, MemoryError) as error:
        raise blame(call.op.name, error) from error
    remember(call.op.plans, key, plan)
    return plan


def plan_for(op: Op, attrs: Attrs, specs: tuple[Spec, ...]) -> Plan:
    """The plan for a call that has no destinations."""
    key = attrs, *specs
    return op.plans.get(key) or make_plan(Call(op, attrs, specs, len(specs)), key)


def _run_on_buffers(op: Op, attrs: Attrs, buffers: Sequence[Any]) -> Sequence[Any]:
    """All the results of `op`, new values of mutated inputs included, with nothing changed."""
    owner = gpu.owner(buffers[0])
    device = None if owner is None else Device("gpu", owner.number)
    specs = tuple(SCALARS.get(type(x)) or Spec.of(x, device) for x in buffers)
    key = "pure", attrs, specs
    if (program := op.plans.get(key)) is None:
        inputs = [placeholder(spec) for spec in specs]
        result = op.apply(inputs, attrs)
        program = Program(Graph(inputs, [result] if isinstance(result, Node) else result), hot=True)
        remember(op.plans, key, program)
    return program.run(*buffers)


Compiled.run, Compiled.run_on_rows = _run_on_buffers, sparse_update.update
