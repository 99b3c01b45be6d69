"""Einstein summation, and the products that are cases of it.

`contract` lowers a sum of products onto diagonals, transposes, reductions and `gemm`, so that none
of these ops needs a kernel or a gradient of its own.
"""

from __future__ import annotations

import functools
import itertools
import math
import string
import sys
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ndengine.errors import ArgumentError, DTypeError, ShapeError
from ndengine.ir.op import Node
from ndengine.ops.array.arrangement import moveaxis
from ndengine.ops.array.diagonals import diagonal
from ndengine.ops.array.shape import stack, transpose
from ndengine.ops.families import (
    broadcast_shapes,
    common_dtype,
    composite,
    normal_axes,
    normal_axis,
    widening,
)
from ndengine.ops.linalg.products import gemm, matmul
from ndengine.ops.math.arithmetic import conjugate
from ndengine.ops.reduce.reduction import sum_
from ndengine.ops.samples import Sample, floats, integers
from ndengine.storage import dtypes
from ndengine.storage.dtypes import DType

#: A name for each axis: a letter, or a number for an axis that the caller did not name.
Labels = Sequence[Hashable]
#: How to order the products: a strategy of `numpy.einsum_path`, or the steps themselves.
Order = str | tuple[tuple[int, ...], ...]


class _Term(NamedTuple):
    """An operand with distinct labels."""

    value: Node
    labels: Labels

    def size(self, labels: Labels) -> int:
        return math.prod(self.value.shape[self.labels.index(k)] for k in labels)

    def in_memory_order(self, labels: Labels) -> list[Hashable]:
        """Axes in this order can usually be merged without a copy."""
        return sorted(labels, key=lambda k: -abs(self.value.spec.strides[self.labels.index(k)]))

    def grouped(self, groups: Sequence[Labels]) -> Node:
        """The value with one axis for each group of labels."""
        axes = tuple(self.labels.index(k) for group in groups for k in group)
        return transpose(self.value, axes).reshape([self.size(group) for group in groups])

    def spread(self, labels: Labels) -> Node:
        """The value with an axis for each label, of size one where it has none."""
        return self.grouped([[k] if k in self.labels else [] for k in labels])

    def keeping(self, wanted: Labels) -> _Term:
        """The sum over all other labels."""
        axes = tuple(axis for axis, k in enumerate(self.labels) if k not in wanted)
        total = sum_(self.value, axes, False, self.value.dtype) if axes else self.value
        return _Term(total, [k for k in self.labels if k in wanted])


def _term(x: Node, labels: Labels) -> _Term:
    """Axes of size one are dropped, which is all that it takes for them to broadcast."""
    for label in labels:
        first, *others = (n for k, n in zip(labels, x.shape, strict=True) if k == label)
        if any(n != first for n in others):
            raise ShapeError(f"the axes called {label!r} in shape {x.shape} differ in size.")
    labels = [k for k, n in zip(labels, x.shape, strict=True) if n != 1]
    x = x.reshape([n for n in x.shape if n != 1])
    while repeated := [k for k in labels if labels.count(k) > 1]:
        first, second = [axis for axis, k in enumerate(labels) if k == repeated[0]][:2]
        x = diagonal(x, 0, first, second)
        labels = [k for axis, k in enumerate(labels) if axis not in (first, second)] + repeated[:1]
    return _Term(x, labels)


def _product(a: _Term, b: _Term, wanted: Labels) -> _Term:
    """Multiply two terms, and sum over the labels that are not `wanted`."""
    a, b = a.keeping([*wanted, *b.labels]), b.keeping([*wanted, *a.labels])
    kept = [k for k in dict.fromkeys(wanted) if k in a.labels or k in b.labels]
    if kept and kept[-1] not in b.labels:  # so that the result needs no transposing
        a, b = b, a
    larger = a if a.value.size > b.value.size else b
    summed = larger.in_memory_order([k for k in a.labels if k not in wanted])
    rows = a.in_memory_order([k for k in a.labels if k not in b.labels])
    columns = b.in_memory_order([k for k in b.labels if k not in a.labels])
    if not summed or (not rows and not columns):
        labels = larger.in_memory_order(larger.labels) if summed else kept
        return _Term(a.spread(labels) * b.spread(labels), labels).keeping(wanted)
    batch = [[k] for k in kept if k in a.labels and k in b.labels]
    result = gemm(a.grouped([*batch, rows, summed]), b.grouped([*batch, summed, columns]))
    sizes = [a.size([k]) for k in rows] + [b.size([k]) for k in columns]
    labels = [*itertools.chain(*batch), *rows, *columns]
    return _Term(result.reshape((*result.shape[:-2], *sizes)), labels)


def _greedy_steps(terms: Sequence[_Term], output: Labels) -> list[tuple[int, int]]:
    """Each time, the pair with a shared label whose product frees the most memory.

    This is NumPy's rule, but it only compares sizes, so they may be symbolic.
    """
    sizes = {k: term.size([k]) for term in terms for k in term.labels}
    groups, steps = [list(term.labels) for term in terms], []

    def size(labels: Labels) -> int:
        return math.prod(sizes[k] for k in dict.fromkeys(labels))

    def kept(pair: tuple[int, int]) -> list[Hashable]:
        wanted = {*output, *(k for n, group in enumerate(groups) if n not in pair for k in group)}
        return [k for k in dict.fromkeys(groups[pair[0]] + groups[pair[1]]) if k in wanted]

    def cost(pair: tuple[int, int]) -> tuple[int, int]:
        a, b = (groups[n] for n in pair)
        return size(kept(pair)) - size(a) - size(b), size(a + b)

    while len(groups) > 1:
        pairs = list(itertools.combinations(range(len(groups)), 2))
        linked = [(m, n) for m, n in pairs if not set(groups[m]).isdisjoint(groups[n])]
        steps.append(best := min(linked or pairs, key=cost))
        groups = [*(group for n, group in enumerate(groups) if n not in best), kept(best)]
    return steps


def _steps(terms: Sequence[_Term], output: Labels, order: Order) -> Sequence[Sequence[int]]:
    """Which terms to multiply in turn. Each product goes to the end of the list."""
    if not isinstance(order, str):
        return order
    if len(terms) < 3:
        return [range(len(terms))]
    if order == "greedy":
        return _greedy_steps(terms, output)
    numbers = {k: n for n, k in enumerate(dict.fromkeys(k for t in terms for k in t.labels))}
    listed = [x for t in terms for x in (t.value.spec.phantom(), [numbers[k] for k in t.labels])]
    kept = [numbers[k] for k in output if k in numbers]
    # NumPy's usual bound on the size of an intermediate assumes a kernel for many operands.
    return np.einsum_path(*listed, kept, optimize=(order, sys.maxsize))[0][1:]


def contract(
    operands: Sequence[Node], labels: Sequence[Labels], output: Labels, order: Order = "greedy"
) -> Node:
    """The product of the operands, summed over every label that is not in `output`."""
    sizes: dict[Hashable, int] = {}
    for x, names in zip(operands, labels, strict=True):
        for label, size in zip(names, x.shape, strict=True):
            if sizes.setdefault(label, size) == 1:
                sizes[label] = size
            elif size not in (1, sizes[label]):
                what = f"called {label!r}" if isinstance(label, str) else "that broadcast"
                shapes = " and ".join(str(x.shape) for x in operands)
                raise ShapeError(
                    f"the axes {what} have sizes {sizes[label]} and {size} in {shapes}."
                )
    dtype = common_dtype(operands)
    wide = dtypes.widened(dtype) if len(operands) > 1 else dtype
    terms = [_term(x.astype(dtype).astype(wide), k) for x, k in zip(operands, labels, strict=True)]
    for step in _steps(terms, output, order):
        if not step or len(set(step)) < len(step) or not set(step) <= set(range(len(terms))):
            raise ArgumentError(f"the path {order} does not fit {len(operands)} operands.")
        result, *others = (terms[k] for k in step)
        terms = [term for k, term in enumerate(terms) if k not in step]
        while others:
            other = others.pop(0)
            result = _product(
                result, other, [*output, *(k for t in terms + others for k in t.labels)]
            )
        terms.append(result)
    if len(terms) > 1:
        raise ArgumentError(f"the path {order} leaves {len(terms)} operands.")
    return terms[0].keeping(output).spread(output).astype(dtype)


def _labels(text: str, ndim: int | None, unnamed: int = 0) -> list[Hashable]:
    """The labels of one operand. Those of an ellipsis count from its end, as in broadcasting."""
    before, ellipsis, after = text.partition("...")
    if strays := set(before + after) - set(string.ascii_letters):
        raise ArgumentError(
            f"subscripts are letters and one '...', not {min(strays)!r} in {text!r}."
        )
    if ndim is not None:
        unnamed = ndim - len(before + after)
    if unnamed < 0 or (unnamed and not ellipsis):
        axes = len(before + after) + unnamed
        raise ShapeError(f"the subscripts {text!r} do not fit an array with {axes} axes.")
    return [*before, *range(-unnamed, 0), *after]


def _parse(subscripts: str, ranks: Sequence[int]) -> tuple[list[list[Hashable]], list[Hashable]]:
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    texts = left.split(",")
    if len(texts) != len(ranks):
        raise ArgumentError(f"{subscripts!r} names {len(texts)} operands, but it got {len(ranks)}.")
    inputs = [_labels(text, ndim) for text, ndim in zip(texts, ranks, strict=True)]
    counts = Counter(itertools.chain(*inputs))
    if not arrow:
        right = "..." + "".join(sorted(k for k in counts if isinstance(k, str) and counts[k] == 1))
    output = _labels(right, None, sum(isinstance(k, int) for k in counts))
    for label in output:
        if label not in counts or output.count(label) > 1:
            raise ArgumentError(
                f"the output's {label!r} is repeated, or in no input, in {subscripts!r}."
            )
    return inputs, output


def _einsum_sample(subscripts: str, *inputs: Any) -> Sample:
    return Sample(*inputs, subscripts=subscripts, expect=functools.partial(np.einsum, subscripts))


@composite(
    aliases=True,
    samples=[
        _einsum_sample("bqd,bkd->bkq", floats(2, 3, 4), floats(2, 5, 4)),
        _einsum_sample("iij,...j,j", floats(2, 2, 3), floats(4, 3), floats(3)),
        Sample(floats(2, 3), floats(4), subscripts="ij,j", raises=ValueError),
    ],
)
def einsum(
    *operands: Node, subscripts: str, order: Order = "greedy", dtype: DType | None = None
) -> Node:
    """A sum of products, in NumPy's notation. Rearranging one operand gives a view."""
    inputs, output = _parse(subscripts, [x.ndim for x in operands])
    return contract(
        [x if dtype is None else x.astype(dtype) for x in operands], inputs, output, order
    )


def _paired(a: Node, b: Node, a_axes: Sequence[int], b_axes: Sequence[int]) -> Node:
    """Sum the product over pairs of axes. The other axes of `a` come before those of `b`."""
    if [a.shape[k] for k in a_axes] != [b.shape[k] for k in b_axes]:
        raise ShapeError(
            f"axes {tuple(a_axes)} of {a.shape} do not match axes {tuple(b_axes)} of {b.shape}."
        )
    partners = dict(zip(b_axes, a_axes, strict=True))
    right = [partners.get(k, a.ndim + k) for k in range(b.ndim)]
    output = [k for k in (*range(a.ndim), *right) if k not in a_axes]
    return contract([a, b], [range(a.ndim), right], output)


@composite(
    samples=[
        Sample(floats(2, 3, 4), floats(3, 4, 2), expect=np.tensordot),
        Sample(floats(2, 3), floats(2, 3), axes=1, raises=ValueError),
    ]
)
def tensordot(a: Node, b: Node, *, axes: Any = 2) -> Node:
    """Sum the product over the last n axes of a and the first n of b, or over two lists of axes."""
    if not isinstance(axes, Sequence):
        if not 0 <= axes <= min(a.ndim, b.ndim):
            raise ShapeError(f"cannot sum over {axes} axes of {a.shape} and {b.shape}.")
        axes = range(-axes, 0), range(axes)
    if len(axes) != 2:
        raise ArgumentError(f"axes must be a number, or the axes of each operand; got {axes}.")
    return _paired(a, b, normal_axes(axes[0], a.ndim), normal_axes(axes[1], b.ndim))


@composite(samples=[Sample(floats(2, 3), floats(4, 3), expect=np.inner)])
def inner(a: Node, b: Node) -> Node:
    """Sum the product over the last axis of each. A number just multiplies."""
    return _paired(a, b, [a.ndim - 1], [b.ndim - 1]) if a.ndim and b.ndim else a * b


@composite(samples=[Sample(floats(2, 2), floats(3), expect=np.outer)])
def outer(a: Node, b: Node) -> Node:
    """The matrix of each element of a times each element of b."""
    return a.reshape((a.size, 1)) * b.reshape((b.size,))


def conjugated(x: Node) -> Node:
    """The complex conjugate, at no cost for other dtypes."""
    return conjugate(x) if x.dtype.kind == "c" else x


@composite(samples=[Sample(floats(2, 3), floats(6), expect=np.vdot)])
def vdot(a: Node, b: Node) -> Node:
    """The dot product of the flattened arrays, with a conjugated."""
    return matmul.body(conjugated(a).reshape((a.size,)), b.reshape((b.size,)))


@composite(
    samples=[
        Sample(floats(2, 1, 3), floats(4, 3), expect=np.vecdot),
        Sample(floats(2, 1), floats(3), raises=ValueError),
    ]
)
def vecdot(a: Node, b: Node, *, axis: int = -1) -> Node:
    """The dot products of the vectors along an axis, with a conjugated. Other axes broadcast."""
    left, right = moveaxis(conjugated(a), axis, -1), moveaxis(b, axis, -1)
    if left.shape[-1] != right.shape[-1]:
        raise ShapeError(f"axis {axis} of {a.shape} and of {b.shape} differ in size.")
    labels = [range(-x.ndim, 0) for x in (a, b)]
    return contract([left, right], labels, range(-max(a.ndim, b.ndim), -1))


@composite(samples=[Sample(floats(2, 3), integers(0, 5, 2), expect=np.kron)])
def kron(a: Node, b: Node) -> Node:
    """The Kronecker product: a copy of b for each element of a, scaled by it."""
    ndim = max(a.ndim, b.ndim)
    blocks, block = ((1,) * (ndim - x.ndim) + x.shape for x in (a, b))
    left = a.reshape([n for size in blocks for n in (size, 1)])
    right = b.reshape([n for size in block for n in (1, size)])
    return (left * right).reshape([m * n for m, n in zip(blocks, block, strict=True)])


@composite(
    samples=[
        Sample(floats(4, 3), floats(3), expect=np.cross),
        Sample(floats(2), floats(2), expect=lambda a, b: a[0] * b[1] - a[1] * b[0]),
        Sample(floats(4), floats(4), raises=ValueError),
    ]
)
@widening
def cross(a: Node, b: Node, *, axisa: int = -1, axisb: int = -1, axisc: int = -1) -> Node:
    """The cross product. A vector may lack its z; two of those give only a z."""
    if dtypes.rank(common_dtype([a, b])) == 0:
        raise DTypeError("it is not defined for bool.")
    left, right = moveaxis(a, axisa, -1), moveaxis(b, axisb, -1)
    sizes = left.shape[-1], right.shape[-1]
    if any(size not in (2, 3) for size in sizes):
        raise ShapeError(f"it needs vectors of 3 or 2 elements, got {sizes[0]} and {sizes[1]}.")
    broadcast_shapes(left.shape[:-1], right.shape[:-1])

    def term(i: int, j: int) -> Node | int:
        return left[..., i] * right[..., j] if i < sizes[0] and j < sizes[1] else 0

    if sizes == (2, 2):
        return term(0, 1) - term(1, 0)  # type: ignore[return-value]
    parts = [term(i, j) - term(j, i) for i, j in ((1, 2), (2, 0), (0, 1))]
    return stack(*parts, axis=normal_axis(axisc, max(a.ndim, b.ndim)))


@composite(
    samples=[
        Sample(floats(2), floats(2, 5), floats(5, 3), expect=lambda *xs: np.linalg.multi_dot(xs)),
        Sample(floats(2, 2), raises=ValueError),
    ]
)
@widening
def multi_dot(*arrays: Node) -> Node:
    """The product of a chain of matrices, in the cheapest order. The ends may be vectors."""
    count, shapes = len(arrays), [x.shape for x in arrays]
    if (
        count < 2
        or any(x.ndim != 2 for x in arrays[1:-1])
        or not {len(shapes[0]), len(shapes[-1])} <= {1, 2}
    ):
        raise ShapeError(
            f"it needs two or more matrices, with vectors only at the ends; got {shapes}."
        )
    sizes = [math.prod(shapes[0][:-1]), *(s[0] for s in shapes[1:]), math.prod(shapes[-1][1:])]
    # For each stretch of the chain: its least cost, and where to split it for that.
    best = {(k, k + 1): (0, k) for k in range(count)}
    for length in range(2, count + 1):
        for i, j in enumerate(range(length, count + 1)):
            best[i, j] = min(
                (best[i, k][0] + best[k, j][0] + sizes[i] * sizes[k] * sizes[j], k)
                for k in range(i + 1, j)
            )
    stretches = [(0, count)]
    for i, j in stretches:
        stretches += [(i, best[i, j][1]), (best[i, j][1], j)] if j - i > 1 else []
    products = {(k, k + 1): x for k, x in enumerate(arrays)}
    for i, j in reversed(stretches):
        if j - i > 1:
            products[i, j] = matmul.body(products[i, best[i, j][1]], products[best[i, j][1], j])
    return products[0, count]
