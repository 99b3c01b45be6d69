"""Run a function of arrays on stand-ins, and get its graph and the arrays that it captured."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ndengine.compiler.autodiff import inner_gradients
from ndengine.core import modes
from ndengine.core.modes import thread
from ndengine.errors import NotTraceable, TraceError
from ndengine.ir.graph import Graph, ordered
from ndengine.ir.op import Node, Op, constant, placeholder
from ndengine.ndarray import DCInfo, NDArray, Storage, ready
from ndengine.ops.elementwise import stop_gradient
from ndengine.storage import dtypes, random
from ndengine.storage.device import Device
from ndengine.storage.dims import Dim
from ndengine.storage.spec import Spec
from ndengine.tracing.sizes import SizeReads
from ndengine.tracing.tracer import Tracer, deferred_array

_PLAIN = (type(None), bool, int, float, str)


def flatten(value: Any, arrays: list[Any]) -> Any:
    """Move the arrays in nested lists, tuples and dicts to `arrays`; return the rest, hashable."""
    if isinstance(value, NDArray):
        arrays.append(value)
        return NDArray, type(value)
    if type(value) in (list, tuple):
        return type(value), tuple(flatten(item, arrays) for item in value)
    if type(value) is dict:
        return dict, tuple((key, flatten(item, arrays)) for key, item in value.items())
    if type(value) is Dim:
        value = value.pinned()
    if type(value) in _PLAIN:
        return repr(value), value  # the text tells 1 from 1.0, and 0.0 from -0.0
    raise NotTraceable(f"a {type(value).__name__} cannot go into or out of a graph.")


def unflatten(layout: Any, arrays: Iterator[Any]) -> Any:
    """Undo `flatten`."""
    kind, content = layout
    if kind is NDArray:
        array = next(arrays)
        array.__class__ = content
        return array
    if kind is dict:
        return {key: unflatten(item, arrays) for key, item in content}
    return kind(unflatten(item, arrays) for item in content) if kind in (list, tuple) else content


class Recorder(Tracer):
    """Traces one call. Its arrays stand for any values, so they can never be read."""

    reads: SizeReads | None = None

    def __init__(self, reads: SizeReads | None = None) -> None:
        self.recording, self.reads = thread.modes.recording, reads
        self.makes_symbol = reads is not None
        self.captured: dict[int, tuple[NDArray, NDArray, Node]] = {}
        self.keys: list[tuple[Device | None, Node]] = []
        #: The values for which the function has taken gradients.
        self.differentiated: set[Node] = set()
        self._tied: set[Storage] = set()

    def variable(self, cls: type[NDArray], spec: Spec) -> tuple[NDArray, Node]:
        """A new input of the graph."""
        node = placeholder(spec)
        return deferred_array(cls, DCInfo(self, node)), node

    def operand(self, x: NDArray) -> NDArray:
        if x._dc is not None and x._dc.tracer is self:
            return x
        if id(x) not in self.captured:
            if x._data is None:
                ready(x)
            self.captured[id(x)] = x, *self.variable(type(x), x._spec)
        return self.captured[id(x)][1]

    def new_key(self, device: Any) -> NDArray:
        key, node = self.variable(NDArray, random.KEY)
        self.keys.append((device, node))
        return key

    def node_of(self, op: Op, x: Any) -> Any:
        if not isinstance(x, DCInfo):
            return constant(x)
        paused = self.recording and not thread.modes.recording and x.node.spec is not random.KEY
        return stop_gradient(x.node) if paused else x.node

    def note_tied(self, *arrays: NDArray) -> None:
        """Hear that these arrays would share memory if the code ran eagerly, but do not here."""
        self._tied.update(self.operand(x)._var for x in arrays)

    def assign(self, name: str, target: NDArray, value: NDArray) -> None:
        if self.operand(target)._var in self._tied:
            raise NotTraceable(f"{name}: it writes to a complex array or to a view of its parts.")
        super().assign(name, target, value)

    def apply_dynamic(self, op: Op, *_: Any) -> Any:
        raise NotTraceable(f"{op.name}: the shape of its result depends on the data.")

    def gradients(
        self,
        heads: Sequence[NDArray],
        seeds: Sequence[NDArray | None],
        variables: Sequence[NDArray],
        create_graph: bool,
    ) -> list[NDArray]:
        wanted, ends = [*map(self.result, variables)], [*map(self.result, heads)]
        # A stateful op would run twice, once for the result and once for the gradient.
        stateful = any(x.op is not None and x.op.create_state for x in ordered(ends))
        floats = all(dtypes.rank(x.dtype) >= 2 for x in variables)
        if self.makes_symbol or not self.recording or stateful or not floats:
            return super().gradients(heads, seeds, variables, create_graph)
        self.differentiated.update(wanted)
        found = inner_gradients(ends, [x if x is None else self.result(x) for x in seeds], wanted)
        return [
            deferred_array(type(x), DCInfo(self, g if create_graph else stop_gradient(g)))
            for x, g in zip(variables, found, strict=True)
        ]

    def compute(self, array: NDArray) -> None:
        raise TraceError(
            f"the values of a traced array ({array._spec}) cannot be read in Python, because the"
            " graph has to work for any values. Use `np.where` in place of `if`, or do not"
            " hybridize this block."
        )

    def result(self, x: NDArray) -> Node:
        """The node that an array stands for now."""
        return self.info_of(self.operand(x)).node


@dataclass(frozen=True)
class Trace:
    """A traced call. The graph's inputs are the arguments, `captured`, and the random keys."""

    graph: Graph
    captured: tuple[NDArray, ...]
    key_devices: tuple[Device | None, ...]
    layout: Any
    #: The captured arrays that the graph writes.
    changed: tuple[NDArray, ...] = ()
    #: The others.
    invariants: tuple[NDArray, ...] = ()
    #: The positions of the inputs for which it takes gradients itself.
    differentiated: tuple[int, ...] = ()


def trace(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    reads: SizeReads | None = None,
    specs: Sequence[Spec] | None = None,
) -> Trace:
    """Call `function` on stand-ins for the arrays among its arguments, or with other `specs`.

    With `reads`, the trace is for a symbol.
    """
    arrays: list[NDArray] = []
    layout = flatten((tuple(args), kwargs), arrays)
    recorder = Recorder(reads)
    variables = [*map(recorder.variable, map(type, arrays), specs or (x._spec for x in arrays))]
    traced_args, traced_kwargs = unflatten(layout, (array for array, _ in variables))
    results: list[NDArray] = []
    with modes.intercepting(recorder):
        layout = flatten(function(*traced_args, **traced_kwargs), results)
        outputs = [recorder.result(x) for x in results]
    if not outputs or any(recorder.result(array) is not node for array, node in variables):
        raise NotTraceable("it changes an argument in place, or returns no array.")
    captured = list(recorder.captured.values())
    stores, changed = [], []
    for real, stand_in, node in captured:
        if (value := recorder.result(stand_in)) is not node:
            if real._var.shared and sum(other._var is real._var for other, _, _ in captured) > 1:
                raise NotTraceable("it changes an array of which it also holds a view.")
            stores.append((node, value))
            changed.append(real)
    # An array that does not reach a result must get no gradient, as in eager code.
    used = {*ordered([*outputs, *(value for _, value in stores)]), *(node for node, _ in stores)}
    used |= recorder.differentiated
    if reads is not None:  # a symbol may need an array for the shape of something made from it
        used.update(ordered(reads.shapes))
    captured = [entry for entry in captured if entry[2] in used]
    inputs = [*(node for _, node in variables), *(node for *_, node in captured)]
    inputs += [node for _, node in recorder.keys]
    recorder.captured.clear()  # its stand-ins refer back to it
    devices = tuple(device for device, _ in recorder.keys)
    return Trace(
        Graph(inputs, outputs, stores),
        tuple(x for x, _, _ in captured),
        devices,
        layout,
        tuple(changed),
        tuple(x for x, _, _ in captured if all(x is not y for y in changed)),
        tuple(k for k, x in enumerate(inputs) if x in recorder.differentiated),
    )
