"""Say a call whose attributes or operands hold `Dim`s in MXNet's operators.

The symbols of these Dims stand for any size. So nothing here may compare one, which would only tell
of the example: `_same` compares expressions.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from ndengine.graph.json.spelling import Speller, Unspellable, require
from ndengine.graph.vertex import Entry, Vertex
from ndengine.ir.op import Node
from ndengine.ops.array import creation, indexing, shape
from ndengine.ops.classic import TABLE
from ndengine.ops.classic.shapes import CLASSIC_CODES, NUMPY_CODES, reshaped_view
from ndengine.ops.families import Elementwise
from ndengine.storage import dtypes
from ndengine.storage.dims import Dim
from ndengine.storage.dtypes import FLOAT32, FLOAT64, DType

Sizes = Sequence[Any]
_CODES = {meaning: code for code, meaning in NUMPY_CODES.items()}
_UFUNCS = {"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "true_divide"}
_WHOLE = None, None, None


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) is int and a == b)


def _is_symbol(x: Any) -> bool:
    return type(x) is Dim and x.op == "symbol"


def _is_positive(x: Any) -> bool:
    return type(x) is int and x > 0


def _codes(old: Sizes, new: Sizes, spare: bool) -> Iterator[tuple[int, ...]]:
    """Ways to write `new` for `npx.reshape`. With `spare`, any one size may be left to a -1."""
    if not new:
        yield ()
        return
    size = new[0]
    # (the codes, how many old sizes they use, how many new ones they give)
    moves: list[tuple[tuple[int, ...], int, int]] = []
    if type(size) is int and size:
        moves.append(((size,), 1, 1))
    elif old and _same(old[0], size):
        moves.append(((_CODES["keep"],), 1, 1))
    elif len(old) > 1 and _same(old[0] * old[1], size):
        moves.append(((_CODES["merge"],), 2, 1))
    if old and type(old[0]) is Dim and len(new) > 1:
        if _is_positive(size) and _same(old[0] // size, new[1]):
            moves.append(((_CODES["split"], size, -1), 1, 2))
        if _is_positive(new[1]) and _same(old[0] // new[1], size):
            moves.append(((_CODES["split"], -1, new[1]), 1, 2))
    elif len(new) > 1 and old and all(map(_is_positive, new[:2])):
        moves += [((_CODES["split"], *new[:2]), 1, 2)] * _same(old[0], size * new[1])
    if old and _same(old[0], 1):
        moves.append(((_CODES["drop"],), 1, 0))
    for codes, used, given in moves:
        yield from ((*codes, *rest) for rest in _codes(old[used:], new[given:], spare))
    if spare and type(size) is Dim:
        yield from ((-1, *rest) for rest in _codes(old[1:], new[1:], False))


def _chosen(size: int, part: Any) -> Any:
    with contextlib.suppress(IndexError):
        return range(size)[slice(*part) if type(part) is tuple else part]
    return None


def _from_the_end(size: Any, part: Any) -> Any:
    """A part of an index, with its bounds that follow the axis's own size made negative or open."""
    bounds = part if type(part) is tuple else (part,)
    gaps = {k: x - size for k, x in enumerate(bounds[:2]) if type(x) is Dim}
    require(all(type(gap) is int and -1024 < gap <= 0 for gap in gaps.values()))
    require(all(gap or k == 1 for k, gap in gaps.items()))
    require(all(step is None or _is_positive(step) for step in bounds[2:]))

    def with_bounds(bound: Callable[[int], Any]) -> Any:
        new = tuple(bound(gaps[k]) if k in gaps else x for k, x in enumerate(bounds))
        return new if type(part) is tuple else new[0]

    result = with_bounds(lambda gap: gap or None)
    for n in range(1, -min(gaps.values())):  # where the original bound is negative itself
        require(_chosen(n, result) in (None, _chosen(n, with_bounds(n.__add__))))
    return result


class SizeSpeller(Speller):
    """`source(symbol)` gives an entry, and which of its axes has that size."""

    def __init__(self, original: Vertex, source: Callable[[Dim], tuple[Entry, int]]) -> None:
        super().__init__(original)
        self.source = source

    def spelled(self, node: Node, shape_of: Callable[[Node], Sizes]) -> Vertex:
        """The last of the vertices that stand for the call, whose traced form is `node`."""
        vertex = self.original
        op, attrs, inputs = vertex.op, vertex.named_attrs, vertex.inputs
        require(attrs.get("device") is None and vertex.count == 1)
        old = shape_of(node.inputs[0]) if inputs and type(inputs[0]) is Entry else None
        sizes: Any = attrs.get("shape", attrs.get("newshape"))
        if any(type(x) is Dim for x in inputs):
            result = self._on_numbers(node)
        elif old is not None and op is shape.reshape:
            result = self._reshape(inputs[0], old, sizes)
        elif old is not None and op in (reshaped_view, TABLE["Reshape"], TABLE["_npx_reshape"]):
            result = self._reshape(inputs[0], old, self._decoded(old, sizes))
        elif old is not None and op is creation.broadcast_to:
            result = self._broadcast(inputs[0], old, sizes)
        elif old is not None and op is indexing.index:
            result = self._index(inputs[0], old, vertex.attrs[0])
        elif old is None and op is creation.full:
            result = self._filled(inputs[0], sizes, node.dtype)
        elif op is creation.arange:
            result = self._arange(attrs["start"], attrs["stop"], attrs["step"], node.dtype)
        else:
            raise Unspellable
        result = self("_copy", result) if result in vertex.entries else result
        result.vertex.name = vertex.name
        return result.vertex

    def _core(self, op: Any, inputs: Sequence[Any], attrs: Any) -> Entry:
        """A call of a core op, which is spelled when the graph is saved."""
        self.steps += 1
        name, notes = f"{self.original.name}_step{self.steps}", dict(self.original.notes)
        return Entry(
            replace(self.original, op=op, name=name, inputs=(*inputs,), attrs=attrs, notes=notes)
        )

    def _decoded(self, old: Sizes, new: Any) -> Sizes:
        """A shape whose only codes are -1 and "keep", without the latter."""
        attrs = self.original.named_attrs
        require(type(new) is tuple and not attrs["reverse"])
        codes = NUMPY_CODES if "newshape" in attrs else CLASSIC_CODES
        meanings = [codes.get(n) if type(n) is int else None for n in new]
        require(set(meanings) <= {None, "keep"})
        return [old[k] if meanings[k] else n for k, n in enumerate(new)]

    def _reshape(self, x: Entry, old: Sizes, new: Sizes) -> Entry:
        require(isinstance(new, Sequence) and len(old) + len(new) <= 16)
        # A -1 would also take arrays that the original size refuses, unless there are none.
        spare = _same(math.prod(old), math.prod(new))
        for may_spare in (False, spare):
            if codes := next(_codes(old, new, may_spare), None):
                return self("_npx_reshape", x, newshape=codes)
        for k in range(len(new) - 1):
            if all(map(_is_positive, pair := new[k : k + 2])):  # one code splits a size only once
                x = self._reshape(x, old, [*new[:k], math.prod(pair), *new[k + 2 :]])
                codes = *[_CODES["keep"]] * k, _CODES["split"], *pair, _CODES["rest"]
                return self("_npx_reshape", x, newshape=codes[: None if new[k + 2 :] else -1])
        if any(_same(n, -1) for n in new):
            known = -math.prod(new)
            require(_same((rest := math.prod(old) // known) * known, math.prod(old)))
            return self._reshape(x, old, [rest if _same(n, -1) else n for n in new])
        return self("reshape_like", x, self._filled(0, new, FLOAT32))

    def _stretched(self, x: Entry, old: Sizes, new: Sizes) -> Entry:
        """An array of the same rank, with axes of size one repeated."""
        axes = [k for k, n in enumerate(new) if not _same(old[k], n)]
        require(all(_same(old[k], 1) for k in axes))
        require(all(_is_positive(new[k]) or _is_symbol(new[k]) for k in axes))
        if fixed := [k for k in axes if type(new[k]) is int]:
            x = self("broadcast_axis", x, axis=(*fixed,), size=tuple(new[k] for k in fixed))
        like: dict[Entry, dict[int, int]] = {}
        for k in axes:
            if k not in fixed:
                source, axis = self.source(new[k])
                like.setdefault(source, {})[k] = axis
        for source, pairs in like.items():
            x = self("broadcast_like", x, source, lhs_axes=(*pairs,), rhs_axes=(*pairs.values(),))
        return x

    def _broadcast(self, x: Entry, old: Sizes, new: Sizes) -> Entry:
        require(type(new) is tuple)
        for _ in range(len(new) - len(old)):
            x, old = self("expand_dims", x, axis=0), (1, *old)
        return self._stretched(x, old, new)

    def _filled(self, value: Any, sizes: Sizes, dtype: DType) -> Entry:
        require(isinstance(sizes, Sequence))
        factors: list[Any] = []
        codes = []
        for size in sizes:
            terms = size.products() if type(size) is Dim and size.terms else [[size]]
            require(len(terms) == 1 and len(terms[0]) <= 2)
            factors += terms[0]
            codes.append(_CODES["keep" if len(terms[0]) == 1 else "merge"])
        small = tuple(1 if type(n) is Dim else n for n in factors)
        require(all(map(_is_positive, small)))
        x = self._core(creation.full, [value], creation.full.pack(small, dtype))
        x = self._stretched(x, small, factors)
        return x if len(factors) == len(sizes) else self("_npx_reshape", x, newshape=(*codes,))

    def _arange(self, start: Any, stop: Any, step: Any, dtype: DType) -> Entry:
        require(type(start) is int and _same(step, 1) and _is_symbol(stop - start))
        exact = dtype if dtype in (FLOAT32, FLOAT64) else FLOAT64
        x = self("_npx_arange_like", self._filled(0, [stop - start], exact), start=start)
        return x if exact == dtype else self("Cast", x, dtype=dtype)

    def _index(self, x: Entry, old: Sizes, key: Sizes) -> Entry:
        parts = list(key)
        for k, part in enumerate(key):
            if part is Ellipsis:
                used = sum(p is not None for p in key) - 1
                parts[k : k + 1] = [_WHOLE] * (len(old) - used)
        places = [k for k, part in enumerate(parts) if part is not None]
        for axis, k in enumerate(places):
            part = parts[k]
            if Dim not in map(type, part if type(part) is tuple else (part,)):
                continue
            try:
                parts[k] = _from_the_end(old[axis], part)
            except Unspellable:
                require(type(part) is tuple and _is_symbol(part[1]) and part[2] is None)
                require(part[0] is None or _same(part[0], 0))
                # Unlike a slice, this refuses to reach past the end. So the axis is a table's.
                require(type(old[axis]) is int and part[1].value <= old[axis])
                sizes = [part[1] if n == axis else 1 for n in range(len(old))]
                x = self("slice_like", x, self._filled(0, sizes, FLOAT32), axes=(axis,))
                parts[k] = _WHOLE
        if all(part == _WHOLE for part in parts):
            return x
        return self._core(indexing.index, [x], (tuple(parts),))

    def _number(self, x: Any) -> Any:
        """A Dim as a 0-d array of float64."""
        if type(x) is not Dim:
            return x
        if x.op == "symbol":
            source, axis = self.source(x)
            sizes = self("Cast", self("shape_array", source), dtype=FLOAT64)
            return self("_npi_sum", self("slice", sizes, begin=(axis,), end=(axis + 1,)))
        if x.op == "sum":
            product = functools.partial(functools.reduce, functools.partial(self.ufunc, "multiply"))
            terms = [product(map(self._number, factors)) for factors in x.products()]
            return functools.reduce(functools.partial(self.ufunc, "add"), terms)
        require(x.op in _UFUNCS or (x.op == "floordiv" and x.terms))
        result = self.ufunc(_UFUNCS.get(x.op, "true_divide"), *map(self._number, x.args))
        return result if x.op in _UFUNCS else self("_npi_floor", result)

    def _on_numbers(self, node: Node) -> Entry:
        """An elementwise op, some of whose operands are sizes."""
        op, inputs = self.original.op, self.original.inputs
        if not isinstance(op, Elementwise) or op.attrs:
            raise Unspellable
        wanted = op.dtypes([x.spec for x in node.inputs])[0]
        arrays = [x.dtype for x in node.inputs if not x.spec.weak]
        # MXNet promotes little, and a size may not fit in a narrow dtype.
        require(len({*wanted, *arrays}) == 1 and wanted[0] in (FLOAT32, FLOAT64, dtypes.INT64))
        operands = [
            self("Cast", self._number(x), dtype=wanted[0]) if type(x) is Dim else x for x in inputs
        ]
        return self._core(op, operands, ())
