"""The ops that only passes and tracing put in a graph. No front end calls them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ndengine.codegen.cpu import tiling
from ndengine.compiler.autodiff import gradients
from ndengine.compiler.rewrite import inline
from ndengine.graph.size_ops import CALLERS, check_sizes
from ndengine.graph.vertex import Entry, Vertex
from ndengine.ir.graph import Graph, replay
from ndengine.ir.op import Attrs, Node, Op, placeholder
from ndengine.ops.array.creation import zeros_like
from ndengine.ops.families import composite
from ndengine.storage.device import Device
from ndengine.storage.dtypes import DType
from ndengine.storage.pool import Array
from ndengine.storage.spec import Shape, Spec


def _constant_kernel(
    xp: Any, *, data: bytes, shape: Shape, dtype: DType, device: Device | None = None, out: Any
) -> None:
    out[...] = xp.frombuffer(data, dtype).reshape(shape)


constant = Op(
    "constant",
    doc="An array whose elements are part of the graph.",
    kernel=_constant_kernel,
    infer=lambda shape, dtype: Spec(shape, dtype),
    registered=False,
)


def constant_attrs(values: Array) -> Attrs:
    """The attributes with which `constant` gives `values`."""
    return constant.pack(values.tobytes(), values.shape, values.dtype)


def constant_entry(name: str, values: Array) -> Entry:
    """A vertex that holds `values`."""
    return Entry(Vertex(constant, name, attrs=constant_attrs(values)))


barrier = Op(
    "barrier",
    doc="A copy of x that is made only once `signal` exists, so work on it is never done earlier.",
    kernel=lambda xp, x, signal, *, out: np.copyto(out, x),
    infer=lambda x: x,
    grad={"x": lambda g: g, "signal": None},
    native=lambda x, out: tiling.copy(x, out),
    exact=True,
    registered=False,
)


@composite(mutates=("target",), registered=False)
def assign(target: Node, value: Node) -> list[Node]:
    """Write a value to a variable, and return it."""
    return [value, value]


@composite(registered=False)
def vjp(
    *operands: Node,
    op: Op,
    attrs: Attrs,
    seeded: Sequence[int],
    wanted: Sequence[int],
    train: bool | None = None,
) -> Any:
    """The gradients of the inputs of `op` numbered `wanted`.

    The operands are those inputs, then the gradients of its outputs numbered `seeded`. It computes
    `op` again, which costs nothing: the compiler merges that with the forward pass.
    """
    inputs, seeds = operands[: -len(seeded)], operands[-len(seeded) :]
    named = op.unpack(attrs)
    if named.get("train", False) is None:
        named["train"] = train
    stand_ins = [placeholder(x.spec) for x in inputs]
    result = op.apply(stand_ins, tuple(named.values()))
    results = [result] if isinstance(result, Node) else result
    outputs = inline(Graph(stand_ins, [results[k] for k in seeded])).outputs
    sources = [stand_ins[k + op.random] for k in wanted]
    pairs = zip(sources, gradients(outputs, seeds, sources), strict=True)
    given = dict(zip([*stand_ins, *seeds], operands, strict=True))
    found = replay([zeros_like(x) if g is None else g for x, g in pairs], given)
    return found if len(found) > 1 else found[0]


@composite(registered=False)
def random_vjp(
    seed: Node,
    *operands: Node,
    op: Op,
    attrs: Attrs,
    seeded: Sequence[int],
    wanted: Sequence[int],
    train: bool | None = None,
) -> Any:
    """`vjp` for an op that draws random numbers, given the key that it drew them from."""
    return vjp.body(seed, *operands, op=op, attrs=attrs, seeded=seeded, wanted=wanted, train=train)


#: These ops by name. The registry has all the others.
OWN_OPS = {
    op.name: op for op in (constant, barrier, assign, vjp, random_vjp, check_sizes, *CALLERS)
}
