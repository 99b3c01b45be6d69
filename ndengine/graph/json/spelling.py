"""Say a core op in MXNet's operators, so that MXNet can open what is saved.

A rule takes a `Speller`, then the op's inputs and attributes by name, and returns the entries that
replace the op's outputs. It raises `Unspellable` for a call that MXNet has no exact words for.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from ndengine.compiler.rewrite import inline
from ndengine.errors import MXNetError
from ndengine.graph.from_nodes import Converter
from ndengine.graph.infer.probing import REFUSALS, Form
from ndengine.graph.infer.provenance import trials, whole_numbers
from ndengine.graph.size_ops import check_sizes
from ndengine.graph.vertex import Entry, Vertex, rewritten, walk
from ndengine.ir.graph import Graph, ordered, replay
from ndengine.ir.op import Function, Node, call_by_name, constant, placeholder
from ndengine.ops.classic import TABLE, Bound, Classic, output_count, parse_attrs
from ndengine.ops.families import Composite, Elementwise
from ndengine.storage.spec import Spec


class Unspellable(Exception):
    """MXNet has no operators for this call."""


def is_mxnets(vertex: Vertex) -> bool:
    """Whether MXNet could have written this call as it is."""
    return isinstance(vertex.op, Classic | Bound) and len(vertex.entries) == len(vertex.inputs)


def require(condition: Any) -> None:
    """Give up on a spelling, unless a condition holds."""
    if not condition:
        raise Unspellable


def _only(value: Any, allowed: Any) -> Any:
    require(value == allowed)
    return value


def _number(value: Any) -> Any:
    require(type(value) is float or (type(value) is int and abs(value) <= 2**53))
    return value


class Speller:
    """Makes the vertices that stand for one vertex."""

    def __init__(self, original: Vertex) -> None:
        self.original, self.steps = original, 0

    def all(self, name: str, /, *inputs: Any, **attrs: Any) -> list[Entry]:
        """The outputs of one of MXNet's operators. Inputs that are None are left out."""
        inputs = tuple(x for x in inputs if x is not None)
        require(name in TABLE and not TABLE[name].bind and all(type(x) is Entry for x in inputs))
        op, original = TABLE[name], self.original
        try:
            packed = parse_attrs(op, attrs)
        except MXNetError:
            raise Unspellable from None
        self.steps += 1
        step = f"{original.name}_step{self.steps}"
        count = output_count(op, packed)
        return Vertex(op, step, inputs, packed, count, dict(original.notes), original.after).outputs

    def __call__(self, name: str, /, *inputs: Any, **attrs: Any) -> Entry:
        return self.all(name, *inputs, **attrs)[0]

    def ufunc(self, name: str, *inputs: Any) -> Entry:
        """NumPy's function of this name, on entries and numbers."""
        return _ufunc(self, name, inputs)


#: Ops whose inputs and attributes are MXNet's already.
_SAME = {
    "adaptive_avg_pooling": "_contrib_AdaptiveAvgPooling2D", "activation": "Activation",
    "batch_norm": "BatchNorm", "broadcast_to": "_npi_broadcast_to", "copy": "_copy",
    "group_norm": "GroupNorm", "instance_norm": "InstanceNorm",
    "l2_normalization": "L2Normalization", "layer_norm": "LayerNorm", "leaky_relu": "LeakyReLU",
    "log_softmax": "log_softmax", "lrn": "LRN", "one_hot": "one_hot",
    "pooling": "Pooling", "softmax": "softmax", "stack": "stack", "stop_gradient": "BlockGrad",
    "gemm": "_npi_matmul", "reshaped_view": "Reshape", "tile": "tile", "round": "_npi_around",
    **{
        name: f"_npi_{name}"
        for name in (
            "all any arange argmax argmin diag diagonal dot flip matmul max mean min moveaxis"
            " prod roll squeeze sum transpose tril triu"
        ).split()
    },
}  # fmt: skip
_UFUNCS = {"divide": "true_divide", "remainder": "mod", "invert": "bitwise_not"}
#: For `number op array`: the operator that takes the array first, where that is not "r" + name.
_SWAPPED = {
    "less": "greater", "greater": "less", "less_equal": "greater_equal",
    "greater_equal": "less_equal",
    **{name: name for name in "add mul multiply maximum minimum equal not_equal hypot".split()},
}  # fmt: skip


def _ufunc(mx: Speller, name: str, inputs: Sequence[Any]) -> Entry:
    name = _UFUNCS.get(name, name)
    arrays = [x for x in inputs if type(x) is Entry]
    if len(arrays) == len(inputs):
        return mx(f"_npx_{name}" if f"_npx_{name}" in TABLE else f"_npi_{name}", *inputs)
    require(len(inputs) == 2 and arrays)
    if type(inputs[0]) is not Entry:
        name, inputs = _SWAPPED.get(name, f"r{name}"), inputs[::-1]
    number = _number(inputs[1])
    return mx(f"_npi_{name}_scalar", inputs[0], scalar=number, is_int=type(number) is int)


def _with_number(mx: Speller, name: str, inputs: Sequence[Any]) -> Entry:
    """A classic broadcasting operator, one of whose two operands is a number."""
    require(name.startswith("broadcast_") and len(inputs) == 2)
    name = name.removeprefix("broadcast_").replace("lesser", "less")
    if type(inputs[0]) is not Entry:
        name, inputs = _SWAPPED.get(name, f"r{name}"), inputs[::-1]
    name = name.replace("less", "lesser").replace("add", "plus").replace("sub", "minus")
    return mx(f"_{name}_scalar", inputs[0], scalar=_number(inputs[1]))


def _floating(mx: Speller, x: Any, wanted: bool) -> Any:
    """`x`, promoted if `wanted`. Some operators would keep integers integers beside a float."""
    return mx("_npi_multiply_scalar", x, scalar=1.0, is_int=False) if wanted else x


def _where(mx: Speller, condition: Any, x: Any, y: Any) -> Entry:
    if type(x) is type(y) is Entry:
        return mx("_npi_where", condition, x, y)
    side, array, number = ("r", x, y) if type(x) is Entry else ("l", y, x)
    array = _floating(mx, array, type(number) is float)
    return mx(f"_npi_where_{side}scalar", condition, array, scalar=_number(number))


def _clip(mx: Speller, x: Any, low: Any, high: Any) -> Entry:
    x = _floating(mx, x, float in (type(low), type(high)))
    return mx("clip", x, a_min=_number(low), a_max=_number(high))


def _pick(mx: Speller, x: Any, index: Any, axis: int, keepdims: bool, mode: str) -> Entry:
    # Left to drop the axis itself, MXNet's would never give a 0-d result.
    picked = mx("pick", x, index, axis=axis, keepdims=True, mode=mode)
    return picked if keepdims else mx("_npi_squeeze", picked, axis=axis)


def _index(mx: Speller, x: Entry, key: Sequence[Any]) -> Entry:
    key = key[:-1] if key[-1:] == (Ellipsis,) else key
    require(Ellipsis not in key)
    parts = [p for p in key if p is not None]
    bounds = [p if type(p) is tuple else (p, p + 1 or None, None) for p in parts]
    if bounds:
        x = mx("slice", x, **dict(zip(("begin", "end", "step"), zip(*bounds), strict=True)))  # noqa: B905
    if any(type(p) is int for p in parts):
        x = mx("_npx_reshape", x, newshape=(*(-3 if type(p) is int else -2 for p in parts), -4))
    for axis, part in enumerate(p for p in key if type(p) is not int):
        x = mx("expand_dims", x, axis=axis) if part is None else x
    return x if key else mx("_copy", x)


def _expand_dims(mx: Speller, x: Any, axis: Any) -> Entry:
    axes = axis if isinstance(axis, tuple) else (axis,)
    require(axes and (min(axes) >= 0 or max(axes) < 0))
    for k in sorted(axes, key=abs):
        x = mx("expand_dims", x, axis=k)
    return x


def _repeat(mx: Speller, x: Any, inputs: Sequence[Any], attrs: dict[str, Any]) -> Entry:
    require(len(inputs) == 1 and type(attrs["repeats"]) is int and attrs["repeats"] > 0)
    return mx("repeat", x, **attrs)


def _tensordot(mx: Speller, a: Any, b: Any, axes: Any) -> Entry:
    if type(axes) is int:
        return mx("_npi_tensordot_int_axes", a, b, axes=axes)
    return mx("_npi_tensordot", a, b, a_axes_summed=axes[0], b_axes_summed=axes[1])


def _pad(mx: Speller, x: Any, pad_width: Any, mode: str, values: Any) -> Entry:
    require(type(pad_width) is tuple and all(type(p) is tuple and len(p) == 2 for p in pad_width))
    require(len(pad_width) > 1)  # one pair stands for every axis
    if mode in ("edge", "reflect") and len(pad_width) in (4, 5) and pad_width[:2] == ((0, 0),) * 2:
        return mx("Pad", x, mode=mode, pad_width=sum(pad_width, ()))
    require(mode == "constant")
    return mx("_npi_pad", x, pad_width=pad_width, constant_values=_number(values or 0))


def _full(mx: Speller, value: Any, shape: Any, dtype: Any) -> Entry:
    if repr(value) in ("0", "0.0", "1", "1.0"):
        return mx("_npi_ones" if value else "_npi_zeros", shape=shape, dtype=dtype)
    require(shape and all(shape))
    return mx("_full", shape=shape, dtype=dtype, value=_number(value))


def _dense(mx: Speller, x: Any, weight: Any, bias: Any, flatten: bool, units: Any) -> Entry:
    if units is None:  # MXNet insists on being told
        notes = weight.vertex.notes if type(weight) is Entry and weight.vertex.op is None else {}
        units = notes.get("__shape__", "").strip("([ ").split(",")[0]
        require(units.isdecimal() and int(units))
    attrs = {"num_hidden": units, "no_bias": bias is None, "flatten": flatten}
    return mx("FullyConnected", x, weight, bias, **attrs)


def _weighted(name: str) -> Function:
    def rule(mx: Speller, x: Any, weight: Any, bias: Any, attrs: dict[str, Any]) -> Entry:
        require(attrs["kernel"] and attrs["num_filter"])
        return mx(name, x, weight, bias, no_bias=bias is None, **attrs)

    return rule


def _dropout(mx: Speller, x: Any, p: float, axes: Any, train: bool | None) -> Entry:
    return mx("Dropout", x, p=0 if train is False else p, axes=axes, mode=_MODES[bool(train)])


def _embedding(mx: Speller, indices: Any, weight: Any, attrs: dict[str, Any]) -> Entry:
    require(None not in attrs.values())
    return mx("Embedding", indices, weight, **attrs)


def _rnn(mx: Speller, inputs: Sequence[Any], attrs: dict[str, Any]) -> list[Entry]:
    require(attrs.pop("train") is None)
    lengths = len(inputs) > 3 + (attrs["mode"] == "lstm")
    return mx.all("RNN", *inputs, use_sequence_length=lengths, **attrs)


def _concatenate(mx: Speller, parts: Sequence[Any], axis: int | None) -> Entry:
    flat = parts if axis is not None else [mx("_np_reshape", x, newshape=-1) for x in parts]
    return mx("Concat", *flat, dim=axis or 0)


def _take(mx: Speller, x: Any, indices: Any, axis: int | None, mode: str) -> Entry:
    x = x if axis is not None else mx("_np_reshape", x, newshape=-1)
    return mx("take", x, indices, axis=axis or 0, mode=mode)


def _split(mx: Speller, x: Any, sections: Any, axis: int | None, even: bool) -> list[Entry]:
    require(axis is not None)
    if isinstance(sections, tuple):
        require(min(sections, default=0) >= 0)
        return mx.all("_split_v2", x, indices=(0, *sections), axis=axis)
    return mx.all(
        "_split_v2" if even else "_npi_array_split", x, indices=(), sections=sections, axis=axis
    )


def _spread(name: str) -> Function:
    def rule(mx: Speller, x: Any, attrs: dict[str, Any]) -> Entry:
        require(not attrs.pop("skip_nan"))
        return mx(name, x, ddof=attrs.pop("correction"), **attrs)

    return rule


def _cumsum(mx: Speller, x: Any, attrs: dict[str, Any]) -> Entry:
    require(not attrs.pop("include_initial"))
    return mx("_npi_cumsum", x, **attrs)


_MODES = ("training", "always")
# fmt: off
_RULES: dict[str, Function] = {
    "cast": lambda mx, x, dtype: mx("Cast", x, dtype=dtype),
    "clip": _clip,
    "concatenate": _concatenate,
    "convolution": _weighted("Convolution"),
    "cumsum": _cumsum,
    "deconvolution": _weighted("Deconvolution"),
    "dense": lambda mx, x, weight, bias, flatten, act_type: mx(
        "Activation", _dense(mx, x, weight, bias, flatten, None), act_type=act_type),
    "dropout": _dropout,
    "embedding": _embedding,
    "expand_dims": _expand_dims,
    "fold_max": lambda mx, x, axes: mx("_npi_max", x, axis=axes, keepdims=True),
    "fold_min": lambda mx, x, axes: mx("_npi_min", x, axis=axes, keepdims=True),
    "fold_sum": lambda mx, x, axes: mx("_npi_sum", x, axis=axes, keepdims=True),
    "full": _full,
    "full_like": lambda mx, x, value, dtype: mx(
        "_npi_full_like", x, fill_value=_number(value), dtype=dtype),
    "fully_connected": lambda mx, x, weight, bias, flatten, num_hidden: _dense(
        mx, x, weight, bias, flatten, num_hidden),
    "gelu": lambda mx, x: mx("LeakyReLU", x, act_type="gelu"),
    "index": _index,
    "join": _concatenate,
    "pad": _pad,
    "pick": _pick,
    "prelu": lambda mx, x, gamma: mx("LeakyReLU", x, gamma, act_type="prelu"),
    "ravel": lambda mx, x, order: mx("_np_reshape", x, newshape=-1, order=_only(order, "C")),
    "repeat": _repeat,
    "reshape": lambda mx, x, shape: mx("_np_reshape", x, newshape=shape),
    "rnn": _rnn,
    "small_power": lambda mx, x, exponent, floating: mx(
        "_npi_power_scalar", x, scalar=exponent, is_int=not floating),
    "softplus": lambda mx, x: mx("Activation", x, act_type="softrelu"),
    "swapaxes": lambda mx, x, axis1, axis2: mx("SwapAxis", x, dim1=axis1, dim2=axis2),
    "split": _split,
    "std": _spread("_npi_std"),
    "take": _take,
    "tensordot": _tensordot,
    "var": _spread("_npi_var"),
    "where": _where,
}
# fmt: on


def _spelled(vertex: Vertex) -> list[Entry]:
    op, mx, attrs = vertex.op, Speller(vertex), vertex.named_attrs
    assert op is not None
    require(attrs.pop("device", None) is None)
    if op.name in _RULES:
        scope = op.scope([*([None] if op.random else []), *vertex.inputs], vertex.attrs)
        scope |= {"mx": mx, "inputs": vertex.inputs, "attrs": attrs}
        result = call_by_name(_RULES[op.name], scope)
    elif op.name in _SAME:
        require(attrs.pop("train", None) is None)
        result = mx.all(_SAME[op.name], *vertex.inputs, **attrs)
    elif isinstance(op, Classic):
        result = _with_number(mx, vertex.kind, vertex.inputs)
    else:
        require(isinstance(op, Elementwise) and not attrs)
        result = _ufunc(mx, op.name, vertex.inputs)
    entries = [result] if type(result) is Entry else result
    entries[0].vertex.name = vertex.name
    return entries


def mxnet_calls(vertex: Vertex) -> list[Vertex]:
    """The calls of MXNet's operators that one vertex comes to; none, if it cannot be spelled."""
    try:
        entries = vertex.outputs if is_mxnets(vertex) else _spelled(vertex)
    except Unspellable:
        return []
    return walk(entries, stop={*vertex.after, *(x.vertex for x in vertex.entries)})


def _body(vertex: Vertex, specs: Sequence[Spec]) -> Graph:
    """A composite as the ops that it comes to, for arrays of these specs."""
    arrays = list(map(placeholder, specs))
    supply = iter(arrays)
    inputs = [next(supply) if type(x) is Entry else constant(x) for x in vertex.inputs]
    result = Form.of(vertex).op.apply(inputs, vertex.attrs)
    outputs = inline(Graph(inputs, [result] if isinstance(result, Node) else result)).outputs
    return Graph(arrays, outputs)


def _calls(body: Graph) -> list[Any]:
    """What a graph does, whatever its shapes."""
    order = [*body.inputs, *(x for x in ordered(body.outputs) if x.op)]
    place = {node: k for k, node in enumerate(order)}
    calls = [(x.op, x.attrs, [place[y] for y in x.inputs]) for x in order]
    return [*calls, [place[x] for x in body.outputs]]


def _body_for_any_shape(vertex: Vertex, specs: Sequence[Spec]) -> Graph:
    """The `_body` of a composite, if that is the same at whatever other sizes it is tried."""
    sizes = {(k, axis): n for k, spec in enumerate(specs) for axis, n in enumerate(spec.shape)}
    places = {(k, axis): axis - specs[k].ndim for k, axis in sizes}
    beyond = max(whole_numbers(vertex.attrs), default=0)

    def attempt(change: Mapping[tuple[int, int], int]) -> Graph | None:
        now = {**sizes, **change}
        shapes = [tuple(now[k, axis] for axis in range(x.ndim)) for k, x in enumerate(specs)]
        with contextlib.suppress(*REFUSALS):
            return _body(vertex, [Spec(s, x.dtype) for s, x in zip(shapes, specs, strict=True)])
        return None

    def serves(other: Graph | None) -> bool:
        if other is None:
            return True
        with contextlib.suppress(*REFUSALS):
            results = replay(body.outputs, dict(zip(body.inputs, other.inputs, strict=True)))
            return [x.shape for x in results] == [x.shape for x in other.outputs]
        return False

    # Work on an axis of size one is often left out, so the body is taken where there are none.
    example = body = _body(vertex, specs)
    for change in trials({key: n for key, n in sizes.items() if n == 1}, places, 0):
        if all(sizes[key] == 1 for key in change) and (other := attempt(change)):
            body, sizes = other, sizes | change
    calls = _calls(body)
    require(serves(example))
    for change in trials(sizes, places, beyond):
        other = attempt(change)
        require(serves(other) if 1 in change.values() else not other or _calls(other) == calls)
    return body


def _opened(vertex: Vertex, specs: Sequence[Spec], any_shape: bool) -> list[Entry]:
    """The `_body` of a composite, in MXNet's operators."""
    op = vertex.op
    require(isinstance(op, Composite) and vertex.is_pure and "train" not in op.attrs)
    require(op is not check_sizes)
    body = (_body_for_any_shape if any_shape else _body)(vertex, specs)
    given = dict(zip(body.inputs, vertex.entries, strict=True))
    names = (f"{vertex.name}_part{k}" for k in range(1 << 30))
    entries = Converter(given.__getitem__, names.__next__).convert(body.outputs)
    results: dict[Vertex, Sequence[Entry]] = {x.vertex: x.vertex.outputs for x in given.values()}
    for part in walk(entries, stop=results):
        part.inputs = tuple(
            results[x.vertex][x.number] if type(x) is Entry else x for x in part.inputs
        )
        part.notes, part.after = dict(vertex.notes), vertex.after
        results[part] = _spelled(part)
    return [results[x.vertex][x.number] for x in entries]


def in_mxnet_ops(
    outputs: Sequence[Entry], specs: Mapping[Entry, Spec], any_shape: bool = False
) -> list[Entry]:
    """The graph in MXNet's operators, as far as they go.

    A composite that has no rule is opened if `specs` has its inputs. It then suits those alone;
    with `any_shape`, it is opened only if it suits all.
    """

    def change(vertex: Vertex, original: Vertex) -> list[Entry] | None:
        if vertex.op is None or is_mxnets(vertex):
            return None
        try:
            return _spelled(vertex)
        except Unspellable:
            pass
        try:
            require(specs and all(x in specs for x in original.entries))
            return _opened(vertex, [specs[x] for x in original.entries], any_shape)
        except Unspellable:
            return None

    return rewritten(outputs, change)
