"""The ops with which a graph computes from sizes, and checks them, where MXNet has no operator.

Sizes are computed by `steps`, which are data. Each is one of these, and gives a number:

  ("size", k, axis)      a size of the op's kth source: an operand whose values it does not read
  ("int", value), ("float", value)
  (operation, a, b)      one of `dims.OPERATIONS`, on the results of two earlier steps
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from ndengine.errors import ArgumentError, ShapeError
from ndengine.ir.op import Attrs, Node, Op
from ndengine.ops.families import composite
from ndengine.storage import dims

Steps = Sequence[tuple[Any, ...]]
_RELATIONS = {
    "==": (operator.eq, ""),
    "!=": (operator.ne, "other than "),
    ">=": (operator.ge, "at least "),
    "<=": (operator.le, "at most "),
}


def _results(steps: Steps, sources: Sequence[Node]) -> list[Any]:
    results: list[Any] = []
    result: Any
    for step in steps:
        match step:
            case ("size", int(k), int(axis)) if 0 <= k < len(sources):
                if not 0 <= axis < sources[k].ndim:
                    raise ShapeError(f"it needs axis {axis} of shape {sources[k].shape}.")
                result = sources[k].shape[axis]
            case ("int", int(result)):
                pass
            case ("float", float(number) | int(number)):
                result = float(number)
            case (str(name), int(a), int(b)) if name in dims.OPERATIONS and (
                0 <= min(a, b) <= max(a, b) < len(results)
            ):
                try:
                    result = dims.OPERATIONS[name](results[a], results[b])
                except ZeroDivisionError:
                    raise ShapeError("it divides by a size, which comes to zero.") from None
            case _:
                raise ArgumentError(f"{step!r:.60} is not a step that computes a size.")
        # A few steps that each square a number would take all the memory.
        if type(dims.hint(result)) is int and abs(dims.hint(result)) >= 2**127:
            raise ArgumentError(f"step {len(results)} gives a number that is too large.")
        results.append(result)
    return results


def _replaced(thing: Any, path: Sequence[int], value: Any) -> Any:
    if not path:
        return value
    parts = list(thing)
    parts[path[0]] = _replaced(parts[path[0]], path[1:], value)
    return tuple(parts)


@composite(registered=False)
def with_sizes(
    *operands: Node,
    op: Op,
    attrs: Attrs,
    sources: int,
    steps: Steps,
    in_attrs: Sequence[tuple[Sequence[int], int]] = (),
    in_operands: Sequence[tuple[int, int]] = (),
    train: bool | None = None,
) -> Any:
    """A call of `op` in which some numbers are computed from the sizes of the last operands.

    `in_attrs` has (the path to a number in `attrs`, its step), and `in_operands` has (the position
    at which a number joins the operands, its step).
    """
    if op.dynamic or op.hidden_outputs or not 0 < sources <= len(operands):
        raise ArgumentError(f"it cannot call {op.name} with {sources} sources of sizes.")
    inputs, results = list(operands[:-sources]), _results(steps, operands[-sources:])
    for path, step in in_attrs:
        attrs = _replaced(attrs, path, results[step])
    for position, step in in_operands:
        inputs.insert(position, results[step])
    named = op.unpack(attrs)
    if named.get("train", False) is None:
        named["train"] = train
    return op.apply(inputs, tuple(named.values()))


@composite(registered=False)
def random_with_sizes(
    seed: Node,
    *operands: Node,
    op: Op,
    attrs: Attrs,
    sources: int,
    steps: Steps,
    in_attrs: Sequence[tuple[Sequence[int], int]] = (),
    in_operands: Sequence[tuple[int, int]] = (),
    train: bool | None = None,
) -> Any:
    """`with_sizes` for an op that draws random numbers."""
    call = {"op": op, "attrs": attrs, "sources": sources, "steps": steps, "train": train}
    return with_sizes.body(seed, *operands, **call, in_attrs=in_attrs, in_operands=in_operands)


@composite(registered=False, aliases=True)
def check_sizes(*sources: Node, steps: Steps, checks: Sequence[tuple[int, str, Any, str]]) -> Node:
    """The first source, if each check holds: (a step, a relation, a number, the step's name)."""
    results = _results(steps, sources)
    for step, relation, number, name in checks:
        if relation not in _RELATIONS:
            raise ArgumentError(f"{relation!r:.60} is not one of {list(_RELATIONS)}.")
        holds, words = _RELATIONS[relation]
        if not holds(results[step], number):
            raise ShapeError(
                f"this graph needs {name} to be {words}{number}, but it is"
                f" {dims.hint(results[step])}. The code that it was traced from depends on that"
                " size. Export or trace it again, with inputs of the new shape."
            )
    return sources[0]


#: The ops that make the call in their attributes `op` and `attrs`.
CALLERS = with_sizes, random_with_sizes
