"""`SubgraphOperator`: an operator that stands for a piece of a graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ndengine.core import conversion
from ndengine.engine import ExecType
from ndengine.errors import ArgumentError
from ndengine.extension.operators import Context, Operator
from ndengine.graph.infer.shapes import Shapes, is_whole
from ndengine.graph.infer.types import Types
from ndengine.graph.interpreter import Replay
from ndengine.graph.vertex import Entry
from ndengine.nd import NDArray as ClassicArray
from ndengine.ndarray import NDArray, class_for, expose, wrap
from ndengine.storage import gpu
from ndengine.storage.device import Device, cpu
from ndengine.storage.sparse import Sparse
from ndengine.storage.spec import Spec
from ndengine.symbol import load_json


def as_array(buffer: Any, device: Device | None, cls: type[NDArray] = ClassicArray) -> Any:
    """A kernel's input or output as an array that shares its memory, to call array ops on."""
    if gpu.owner(buffer):
        expose(array := wrap(cls, buffer, Spec.of(buffer, device)))
        return array
    if not isinstance(buffer, Sparse):
        return conversion.borrow(cls, buffer, device or cpu())
    spec = Spec(buffer.shape, buffer.dtype, device or cpu(), stype=buffer.stype)
    return wrap(class_for(cls, spec), buffer, spec)


def finish(array: NDArray, buffer: Any) -> None:
    """Wait for the writes to an array from `as_array`, and see that they are in its `buffer`."""
    array.wait_to_read()
    if array._data is not buffer and (isinstance(buffer, Sparse) or not array._var.exposed):
        buffer[...] = array._data


class SubgraphOperator(Operator):
    """What a partitioner puts in place of a subgraph. Its inference follows from that `body`.

    `attrs` has `__ext_shape__`, `__ext_dtype__` and whatever the review added, as text.
    """

    def __init__(self, subgraph_sym_json: str | None = None, **attrs: str) -> None:
        if subgraph_sym_json is None:
            raise ArgumentError("it is a subgraph op, which only a partitioner can put in a graph.")
        self.body, self.attrs = load_json(subgraph_sym_json), attrs
        self._replay = Replay(self.body.entries)
        self.inputs, self.outputs = self.body.list_inputs(), len(self.body)
        self.mutates = self.body.list_auxiliary_states()
        ops = [x.op for x in self._replay.order if x.op is not None]
        self.reads_mode = any("train" in op.attrs for op in ops)
        self.pure = not any(op.random or op.create_state for op in ops)
        if not self.pure:  # its draws have to come in the order of the calls
            self.exec_type = ExecType.kLocal

    def _found(self, facts: Any, known: list[Any]) -> list[Any]:
        known[:] = [facts[Entry(x)] for x in facts.variables.values()]
        return [facts[x] for x in self.body.entries]

    def infer_shape(self, shapes: list[Any]) -> Sequence[Any]:
        given = dict(zip(self._replay.variables, shapes, strict=True))
        results = self._found(Shapes(self._replay.order, given), shapes)
        shapes[:] = [x if is_whole(x) else None for x in shapes]
        return [x if is_whole(x) else None for x in results]

    def infer_type(self, dtypes: list[Any]) -> Sequence[Any]:
        given = dict(zip(self._replay.variables, dtypes, strict=True))
        return self._found(Types(self._replay.order, given), dtypes)

    def forward(self, ctx: Context, inputs: list[Any], outputs: list[Any]) -> Any:
        """Run the body as it is, op by op."""
        buffers = dict(zip(self._replay.variables, inputs, strict=False))
        arrays = {name: as_array(x, ctx.device) for name, x in buffers.items()}
        for output, result in zip(outputs, self._replay(arrays), strict=True):
            output[...] = result.asnumpy()
        for name in self.mutates:
            finish(arrays[name], buffers[name])
