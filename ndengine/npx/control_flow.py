"""Loops and branches over arrays.

`foreach` is unrolled, so it traces. `while_loop` and `cond` read a value in Python, so a hybridized
block that uses them runs eagerly.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ndengine.core.modes import thread
from ndengine.errors import ArgumentError, NotTraceable, ShapeError, UnsupportedError
from ndengine.imperative import invoke
from ndengine.ndarray import NDArray
from ndengine.ops.array import creation, shape
from ndengine.ops.classic import TABLE


def _leaves(nested: Any) -> list[Any]:
    if not isinstance(nested, list | tuple):
        return [] if nested is None else [nested]
    return [leaf for part in nested for leaf in _leaves(part)]


def _arranged(like: Any, leaves: Iterator[Any]) -> Any:
    """`leaves` in lists that are nested as `like` is."""
    if isinstance(like, list | tuple):
        return [_arranged(part, leaves) for part in like]
    return [] if like is None else next(leaves)


def _stacked(name: str, steps: Sequence[Any], length: int) -> Any:
    """Each output of the steps along a new first axis, followed by zeros up to `length`."""
    rows = list(map(_leaves, steps))
    if len({tuple(x.shape for x in row) for row in rows}) > 1:
        shapes = dict.fromkeys(str([x.shape for x in row]) for row in rows)
        raise ShapeError(
            f"{name}: every step must give the same shapes, not {' and '.join(shapes)}."
        )

    def stack(column: Sequence[Any]) -> Any:
        result = invoke(shape.stack, column, (0,))
        if len(column) == length:
            return result
        attrs = (length - len(column), *result.shape[1:]), result.dtype, result.device
        return invoke(shape.concatenate, (result, invoke(creation.full, (0,), attrs)), (0,))

    return _arranged(steps[0] if steps else None, map(stack, zip(*rows, strict=True)))


def _rows(x: Any) -> Sequence[Any]:
    """One op, whose gradient is one join. The rows of a vector keep their front end's shape."""
    return invoke(TABLE["split"], (x,), (len(x), 0, True)) if x.ndim > 1 and len(x) > 1 else list(x)


def _holds(name: str, condition: Any) -> bool:
    if thread.modes.interceptors and not isinstance(condition, bool):
        raise NotTraceable(f"{name}: its course depends on the data, so it cannot be in a graph.")
    return bool(condition)


def foreach(body: Callable[[Any, Any], Any], data: Any, init_states: Any) -> tuple[Any, Any]:
    """Run `outputs, states = body(row, states)` along the first axis of data.

    Data, outputs and states may each be an array or nested lists of arrays. Returns the outputs of
    all steps, stacked, and the last states.

    >>> from ndengine import np
    >>> foreach(lambda x, total: (total + x, total + x), np.arange(4), np.zeros(()))
    (array([0., 1., 3., 6.]), array(6.))
    """
    arrays = _leaves(data)
    if not all(isinstance(x, NDArray) for x in arrays):
        raise UnsupportedError("foreach: it is unrolled, so data must be arrays of known length.")
    if len({x.shape[:1] for x in arrays}) != 1 or not arrays[0].ndim:
        raise ShapeError(f"foreach: data needs one length, not shapes {[x.shape for x in arrays]}.")
    steps, states = [], init_states
    for rows in zip(*map(_rows, arrays), strict=True):
        outputs, states = body(_arranged(data, iter(rows)), states)
        steps.append(outputs)
    return _stacked("foreach", steps, len(steps)), states


def while_loop(
    cond: Callable[..., Any],
    func: Callable[..., Any],
    loop_vars: Any,
    max_iterations: int | None = None,
) -> tuple[Any, Any]:
    """Run `outputs, loop_vars = func(*loop_vars)` while `cond(*loop_vars)` holds, up to a limit.

    Returns the outputs of all steps, stacked and filled with zeros up to max_iterations, and the
    last loop_vars. If no step runs, the outputs are an empty list.
    """
    if max_iterations is None:
        raise ArgumentError("while_loop: it needs max_iterations.")
    limit, count = int(max_iterations), len(_leaves(loop_vars))
    steps: list[Any] = []

    def arguments() -> Sequence[Any]:
        return loop_vars if isinstance(loop_vars, list | tuple) else (loop_vars,)

    while len(steps) < limit and _holds("while_loop", cond(*arguments())):
        outputs, new = func(*arguments())
        if len(leaves := _leaves(new)) != count:
            raise ArgumentError(f"while_loop: func got {count} loop_vars, but gave {len(leaves)}.")
        loop_vars = _arranged(new, iter(leaves))
        steps.append(outputs)
    return _stacked("while_loop", steps, limit), loop_vars


def cond(
    pred: Any,
    then_func: Callable[..., Any],
    else_func: Callable[..., Any],
    inputs: Any = (),
    name: str = "cond",
) -> Any:
    """`then_func(*inputs)` if pred, a value or a function of the inputs, holds; or else_func's."""
    arguments = inputs if isinstance(inputs, list | tuple) else (inputs,)
    condition = pred(*arguments) if callable(pred) else pred
    return (then_func if _holds(name, condition) else else_func)(*arguments)
