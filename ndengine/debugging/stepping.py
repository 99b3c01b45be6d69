"""Run a hybridized call op by op, each as if from the line that was traced.

The function is traced as usual, so what it freezes, mixed precision and `export` are as they are
without the checks. Only the compiling of the whole graph is left out.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ndengine._utils.hooks import Line, traced_line, user_line
from ndengine.core import inplace
from ndengine.core.operands import Completed
from ndengine.ir.node import Node, placeholder, replay
from ndengine.ir.op import literal, output
from ndengine.ndarray import NDArray
from ndengine.ops.elementwise import copy
from ndengine.ops.families import Composite
from ndengine.tracing.trace import Recorder


class _AttrsWithLine(tuple[Any, ...]):
    """A node's attributes are the one thing that a pass hands on as it is when it rebuilds it."""

    line: Line | None


def apply_with_line(apply: Callable[..., Any], recorder: Recorder, *call: Any) -> Any:
    """Trace one op, and leave the user's line on its node."""
    result = apply(recorder, *call)
    first = next(iter(result), None) if isinstance(result, list) else result
    if not recorder.makes_symbol and isinstance(first, NDArray) and first._dc is not None:
        node = first._dc.node
        node = node.inputs[0] if node.op is output else node
        node.attrs = attrs = _AttrsWithLine(node.attrs)
        attrs.line = user_line()
    return result


def invoke_op_by_op(invoke: Callable[..., Any], op: Composite, operands: Sequence[NDArray]) -> Any:
    """What `invoke(op, operands)` gives, for an op that is a traced graph."""

    def with_own(values: Sequence[Any], positions: Sequence[int]) -> list[Any]:
        """In a graph, a write makes a new value, and the old one may still be needed."""
        return [invoke(copy, (x,)) if k in positions else x for k, x in enumerate(values)]

    def step(node: Node, values: list[Any]) -> Any:
        assert node.op is not None
        if node.op is literal and node.spec.weak:
            return node.attrs[0].value
        token = traced_line.set(getattr(node.attrs, "line", None))
        try:
            values = with_own(values, node.op.mutated)
            result = invoke(node.op, Completed(values), tuple(node.attrs))
        finally:
            traced_line.reset(token)
        if not node.op.mutated and not node.op.create_state:
            return result
        results = [result] if isinstance(result, NDArray) else result
        return [*results, *(values[k] for k in node.op.mutated)]

    inputs = [placeholder(x._spec) for x in operands]
    result = op.body(*inputs)
    given = dict(zip(inputs, with_own(operands, op.mutated), strict=True))
    values = replay([result] if isinstance(result, Node) else result, given, step)
    count = len(values) - len(op.mutated)
    outputs = with_own(values[:count], range(count))  # results share memory with nothing
    for k, value in zip(op.mutated, values[count:], strict=True):
        inplace.write(copy, (value,), (), (operands[k],), False)
    return outputs[0] if op.has_one_output(result) else outputs
