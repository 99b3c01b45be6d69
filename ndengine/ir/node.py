"""`Node`: an array that is described, not computed. Calling ops on nodes builds a typed graph.

Gradient rules and composite ops only ever see nodes. Their graph is then compiled for raw buffers,
replayed on recorded arrays, or spliced into a larger graph, so each is written once.

A node is one value. An op with several outputs makes a hub node, and one `output` node for each.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ndengine.errors import ArgumentError, TraceError
from ndengine.storage.dtypes import DType
from ndengine.storage.spec import Shape, Spec

if TYPE_CHECKING:
    from ndengine.ir.op import Op

#: Every registered op, by name.
registry: dict[str, Op] = {}

_serials = itertools.count()


def _operator(name: str, *, swap: bool = False) -> Callable[[Node, Any], Node]:
    return lambda a, b: registry[name](b, a) if swap else registry[name](a, b)


class Node:
    """The result of `op` on `inputs`, or a placeholder if `op` is None.

    `offset` is set when the value is a view of the first input, and counts elements from that
    input's start. `serial` grows with time, so it is a topological order.
    """

    __slots__ = ("attrs", "inputs", "name", "notes", "offset", "op", "serial", "spec", "specs")

    def __init__(
        self,
        op: Op | None,
        inputs: tuple[Node, ...],
        attrs: tuple[Any, ...],
        specs: tuple[Spec, ...],
        offset: int | None = None,
    ) -> None:
        self.op, self.inputs, self.attrs, self.offset = op, inputs, attrs, offset
        self.specs, self.spec = specs, specs[0]
        self.serial = next(_serials)
        self.name: str | None = None
        self.notes: dict[str, str] | None = None

    @property
    def shape(self) -> Shape:
        """The size along each axis."""
        return self.spec.shape

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self.spec.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self.spec.ndim

    @property
    def size(self) -> int:
        """The number of elements."""
        return self.spec.size

    @property
    def mT(self) -> Node:
        """The last two axes swapped."""
        axes = range(self.ndim)
        return registry["transpose"](self, (*axes[:-2], axes[-1], axes[-2]))

    def reshape(self, shape: Sequence[int]) -> Node:
        """The same elements in another shape."""
        return self if tuple(shape) == self.shape else registry["reshape"](self, tuple(shape))

    def astype(self, dtype: DType) -> Node:
        """The same values in another dtype. The result is never weak."""
        same = dtype == self.dtype and not self.spec.weak
        return self if same else registry["cast"](self, dtype)

    def source(self) -> tuple[Node, int]:
        """The node whose memory this one is a view of (itself, if none), and the offset in it."""
        node, offset = self, 0
        while (step := node.offset) is not None:
            node, offset = node.inputs[0], offset + step
        return node, offset

    __hash__ = object.__hash__
    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swap=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", swap=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", swap=True)
    __pow__, __rpow__ = _operator("power"), _operator("power", swap=True)
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __and__, __or__ = _operator("bitwise_and"), _operator("bitwise_or")
    __matmul__ = _operator("matmul")
    __eq__ = _operator("equal")  # type: ignore[assignment]
    __ne__ = _operator("not_equal")  # type: ignore[assignment]
    __array_ufunc__ = None

    def __neg__(self) -> Node:
        return registry["negative"](self)

    def __invert__(self) -> Node:
        return registry["invert"](self)

    def __getitem__(self, key: Any) -> Node:
        return registry["index"](self, freeze_key(key))

    def __bool__(self) -> bool:
        raise TraceError("a traced value has no truth value; use `where`, or compare with `is`.")

    def __repr__(self) -> str:
        return f"<{self.op.name if self.op else 'placeholder'} {self.spec}>"


def freeze_key(key: Any) -> tuple[Any, ...]:
    """A basic index in hashable form: each slice becomes `(start, stop, step)`."""
    parts = key if isinstance(key, tuple) else (key,)
    return tuple((p.start, p.stop, p.step) if isinstance(p, slice) else p for p in parts)


def check_count(what: str, count: int, limit: int = 2**16) -> int:
    """`count`, unless it is absurd for something that tracing makes one by one.

    A few bytes of a file can ask for billions, which would take hours and all the memory.
    """
    if count > limit:
        raise ArgumentError(f"{what} can be at most {limit:,}, not {count:,}.")
    return count


def placeholder(spec: Spec) -> Node:
    """A node that stands for an input."""
    return Node(None, (), (), (spec,))


@dataclass(frozen=True, eq=False)
class Graph:
    """A function from `inputs` to `outputs` that finally writes `stores`: (input, value) pairs."""

    inputs: Sequence[Node]
    outputs: Sequence[Node]
    stores: Sequence[tuple[Node, Node]] = ()

    @property
    def results(self) -> list[Node]:
        """The outputs, then the stored values."""
        return [*self.outputs, *(value for _, value in self.stores)]

    def with_results(self, results: Sequence[Node]) -> Graph:
        """The same inputs and store targets, with other `results`."""
        count = len(self.outputs)
        stores = [(t, v) for (t, _), v in zip(self.stores, results[count:], strict=True)]
        return Graph(self.inputs, results[:count], stores)

    def __str__(self) -> str:
        names = {node: f"%{k}" for k, node in enumerate(self.inputs)}
        lines = [f"graph({', '.join(f'{names[x]}: {x.spec}' for x in self.inputs)})"]
        for node in ordered(self.results):
            if node.op is not None:
                names[node] = f"%{len(names)}"
                args = [names.get(x, "?") for x in node.inputs]
                args += [f"{k}={v}" for k, v in node.op.unpack(node.attrs).items()]
                lines.append(f"  {names[node]}: {node.spec} = {node.op.name}({', '.join(args)})")
        lines += [f"  {names[target]} <- {names[value]}" for target, value in self.stores]
        return "\n".join([*lines, f"  return {', '.join(names[x] for x in self.outputs)}"])


def ordered(results: Iterable[Node], stop: Container[Node] = frozenset()) -> list[Node]:
    """The nodes that `results` depend on, inputs first. It does not look behind those in `stop`."""
    seen = set(results)
    stack = list(seen)
    while stack:
        node = stack.pop()
        if node not in stop:
            for x in node.inputs:
                if x not in seen:
                    seen.add(x)
                    stack.append(x)
    return sorted(seen, key=lambda node: node.serial)


def rebuild(node: Node, inputs: Sequence[Node]) -> Any:
    """Apply the op of `node` to other inputs."""
    assert node.op is not None
    return node.op.apply(inputs, node.attrs)


def replay(
    results: Sequence[Node],
    given: dict[Node, Any],
    apply: Callable[[Node, list[Any]], Any] = rebuild,
    order: Iterable[Node] | None = None,
) -> list[Any]:
    """Evaluate `results` again from the `given` values, calling `apply(node, inputs)` for each op.

    `apply` returns a sequence for a hub. Placeholders that are not given stand for themselves.
    `order` replaces the order in which the nodes were made.
    """
    values = dict(given)
    for node in order or ordered(results, stop=given):
        if node in values:
            continue
        if node.op is None:
            values[node] = node
        elif node.op.name == "output":
            values[node] = values[node.inputs[0]][node.attrs[0]]
        else:
            values[node] = apply(node, [values[x] for x in node.inputs])
    return [values[node] for node in results]
