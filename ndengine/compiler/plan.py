"""`Plan`: everything that dispatch needs for one op on one signature, worked out once."""

from __future__ import annotations

import enum
from typing import Any, NamedTuple

import numpy as np

from ndengine import settings
from ndengine._utils import hooks
from ndengine.compiler.program import Program
from ndengine.engine import ExecType, thread_budget
from ndengine.errors import ArgumentError, MXNetError, blame
from ndengine.ir.graph import Graph
from ndengine.ir.op import Attrs, Node, Op, OpReq, placeholder, remember
from ndengine.ops.array.indexing import stored
from ndengine.ops.families import Composite
from ndengine.ops.linalg.products import gemm
from ndengine.storage.device import Device, cpu
from ndengine.storage.sparse import Sparse
from ndengine.storage.spec import Spec

#: Work that takes longer than this, in nanoseconds, is worth the trip to a worker thread.
WORKER_FROM = 1_000_000
#: The same for work that uses every thread. Nothing can overlap it, and a worker that wakes while
#: every core is busy can lose half a millisecond.
PARALLEL_WORKER_FROM = 3_000_000
#: The same if it is also recorded, since `backward` soon waits for it.
RECORDED_WORKER_FROM = 30_000_000
#: For a result of this many elements, a pass over memory costs more than deferring an op.
LAZY_FROM = 1 << 19
#: A product is deferred if it takes no more nanoseconds than this for each element of its result.
_THIN = 1.5
_FEWEST_ROWS = 8


class Writes(NamedTuple):
    """Where results go: to the operands at `positions`. Only the first `arity` are inputs."""

    arity: int
    positions: tuple[int, ...]
    req: OpReq


class Call(NamedTuple):
    """An op as it was called."""

    op: Op
    attrs: Attrs
    specs: tuple[Spec, ...]
    writes: Writes | None = None


#: The attributes and the operands' specs; then the `Writes` if there are any, or a constraint if
#: that exempts the call from mixed precision.
PlanKey = tuple[Attrs, *tuple[Spec | Writes | enum.IntFlag, ...]]


def check_writable(name: str, spec: Spec) -> None:
    """Refuse to write to an array in which several elements share an address."""
    if spec.overlapping:
        raise ArgumentError(
            f"{name}: the destination is a broadcast view, which is read-only. Copy it first."
        )


def check_destinations(name: str, outputs: int, destinations: int) -> None:
    """Refuse an `out` with the wrong number of arrays."""
    if outputs != destinations:
        raise ArgumentError(
            f"{name}: it has {outputs} outputs, but got {destinations} destinations."
        )


def trace(call: Call) -> tuple[Graph, bool]:
    """The graph of a call, and whether the op has a single result."""
    op = call.op
    operands = [placeholder(spec) for spec in call.specs]
    inputs = operands[: call.writes and call.writes.arity]
    result = op.apply(inputs, call.attrs)
    results = [result] if isinstance(result, Node) else list(result)
    count = len(results) - op.hidden_outputs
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
    if call.writes:
        _, positions, req = call.writes
        check_destinations(op.name, count, len(positions))
        pairs = zip(positions, outputs, strict=True)
        writes += [(operands[k], value, req is OpReq.kAddTo) for k, value in pairs]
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

    #: The shapes of its results depend on the data.
    dynamic = False

    def __init__(
        self, call: Call, graph: Graph, single: bool, visible: int, recorded: bool = False
    ) -> None:
        op = call.op
        self.call, self.graph, self.single, self.visible = call, graph, single, visible
        self.derivatives: dict[int, Any] = {}  # of `vjp.Derivative`, by the operands that need one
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
        one_result = self.returns_one or (call.writes and len(call.writes.positions) == 1)
        self.all_loops &= plain_op and not self.is_view and bool(one_result)
        fusing = settings.current.kernels != "reference" and settings.current.engine != "sync"
        #: It may wait, to be fused with what follows.
        self.deferrable = fusing and plain_op and self._gains_by_waiting()
        #: How often in a row it has been deferred, and then run alone.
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


class DynamicPlan(Plan):
    """The plan of an op whose results' shapes depend on the data: just its reference kernel."""

    dynamic = True

    def __init__(self, call: Call) -> None:
        op, attrs, specs, _ = self.call = call
        device = op.device_of(specs, attrs)
        kernel = op.reference([spec.dense() for spec in specs], attrs, device)
        self.name, self.device, self.kernels = op.name, device or cpu(), [(False, (op.name,))]
        self.reads, self.written = set(range(len(specs))), []
        self.inline = self.plain = self.deferrable = self.all_loops = False
        self.is_view = self.elementwise = False

        def run(*buffers: Any) -> Any:
            with np.errstate(all="ignore"):
                return kernel(*(x.toarray() if isinstance(x, Sparse) else x for x in buffers))

        self._set_run(run)


def plans_of(op: Op) -> dict[PlanKey, Plan]:
    """The cache of an op's plans. It lives in the op, so that a traced graph's dies with it."""
    return op.plans


def make_plan(call: Call, key: PlanKey) -> Plan:
    """Build the plan for a call, and keep it in the op's cache under `key`."""
    op = call.op
    if not op.dynamic:
        with hooks.timed("planning", op.name):
            graph, single = trace(call)
    try:
        plan = DynamicPlan(call) if op.dynamic else Plan(call, graph, single, len(graph.outputs))
    except (MXNetError, ValueError, OverflowError, MemoryError) as error:
        raise blame(op.name, error) from error
    remember(plans_of(op), key, plan)
    return plan


def plan_for(op: Op, attrs: Attrs, specs: tuple[Spec, ...]) -> Plan:
    """The plan for a call that has no destinations."""
    key: Any = attrs, *specs
    return plans_of(op).get(key) or make_plan(Call(op, attrs, specs), key)
