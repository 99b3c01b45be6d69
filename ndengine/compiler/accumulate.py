"""Add up the gradients that reach one value, doing many small pieces of the same kind at once.

A weight used at thirty time steps gets thirty thin products, which are one thick product over the
joined operands. An array that is read slice by slice gets a full-size array of zeros for each
slice, where one concatenation of the slices' gradients will do.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ndengine.ir.graph import replay
from ndengine.ir.op import Node
from ndengine.ops.array.creation import broadcast_to, filled
from ndengine.ops.array.indexing import index_update
from ndengine.ops.array.shape import join
from ndengine.ops.elementwise import is_literal
from ndengine.ops.linalg.products import gemm
from ndengine.ops.reduce.reduction import sum_to
from ndengine.storage import dims, views

#: A piece that reads more than this is efficient alone, and not worth keeping until the end.
_SMALL_BYTES = 512 << 10
_FEWEST_PIECES = 6


def _is_transposed(x: Node) -> bool:
    return x.ndim == 2 and x.spec.stype == "default" and x.spec.strides[0] == 1 < x.spec.strides[1]


def _joined(parts: Sequence[Node], axis: int) -> Node:
    """Join matrices in the layout that they have, so that each is copied in order."""
    if _is_transposed(parts[0]):
        return join(*(part.mT for part in parts), axis=1 - axis).mT
    return join(*parts, axis=axis)


def _can_interleave(parts: Sequence[Node]) -> bool:
    shape = parts[0].shape
    alike = all(x.shape == shape and x.spec.contiguous for x in parts)
    return alike and len(shape) == 2 and 0 not in shape


def _interleaved(parts: Sequence[Node]) -> Node:
    """Every part's first row, then every second row, and so on.

    Threads share a recurrent loop by rows, so this leaves what each has computed in one block.
    """
    rows, cols = parts[0].shape
    return join(*parts, axis=1).reshape((rows * len(parts), cols))


def _products(pieces: Sequence[Node]) -> Node | None:
    sources = [piece.source()[0] for piece in pieces]
    left, right = ([x.inputs[k] for x in sources] for k in (0, 1))
    turned = [x.mT for x in left]
    if _can_interleave(turned) and _can_interleave(right):
        whole = gemm(_interleaved(turned).mT, _interleaved(right))
    else:
        whole = gemm(_joined(left, 1), _joined(right, 0))
    return replay(pieces[:1], {sources[0]: whole})[0]


def _rows(pieces: Sequence[Node]) -> Node | None:
    """Gradients whose first axis is about to be summed away, as for a bias."""
    return _interleaved(pieces) if _can_interleave(pieces) else join(*pieces, axis=0)


def _span(piece: Node) -> tuple[int, int, int] | None:
    """The axis, start and stop that an `index_update` covers, if that is one block of one axis."""
    key = piece.attrs[0]
    if None in key or sum(part != (None, None, None) and part is not Ellipsis for part in key) != 1:
        return None
    place = next(
        k for k, part in enumerate(key) if part != (None, None, None) and part is not Ellipsis
    )
    axis = place - len(key) + piece.ndim if Ellipsis in key[:place] else place
    if type(part := key[place]) is not tuple:
        start = part + piece.shape[axis] if part < 0 else part
        return axis, start, start + 1
    start, count, step = views.sliced(piece.shape[axis], *part)
    return (axis, start, start + count) if step == 1 and count else None


def _slices(pieces: Sequence[Node]) -> Node | None:
    shape, dtype = pieces[0].shape, pieces[0].dtype
    spans = [span for piece in pieces if (span := _span(piece))]
    axis, parts, end = spans[0][0], [], 0

    def block(size: int) -> tuple[int, ...]:
        return (*shape[:axis], size, *shape[axis + 1 :])

    for (_, start, stop), k in sorted(zip(spans, range(len(pieces)), strict=True)):
        if start < end:
            return None
        if start > end:
            parts.append(filled(0, block(start - end), dtype))
        parts.append(pieces[k].inputs[1].reshape(block(stop - start)))
        end = stop
    if end < shape[axis]:
        parts.append(filled(0, block(shape[axis] - end), dtype))
    return join(*parts, axis=axis)


def _is_slice_of_zeros(g: Node) -> bool:
    if g.op is not index_update or g.inputs[0].op is not broadcast_to or not (span := _span(g)):
        return False
    value, (axis, start, stop) = g.inputs[1], span
    whole = value.size * g.shape[axis] == g.size * (stop - start) and value.dtype == g.dtype
    return whole and is_literal(g.inputs[0].inputs[0], 0)


def _is_small(combine: Any, g: Node) -> bool:
    source = g.source()[0]
    if combine is _products:
        read = sum(operand.spec.nbytes for operand in source.inputs)
        return read <= _SMALL_BYTES or read <= source.spec.nbytes
    return combine is _slices or g.spec.nbytes <= _SMALL_BYTES


class Sum:
    """The gradient of `x` so far."""

    def __init__(self, x: Node) -> None:
        self.x = x
        self._total: Node | None = None
        self._waiting: dict[Any, list[tuple[Node, Node]]] = {}

    def _kind(self, g: Node) -> tuple[Callable[[Sequence[Node]], Node | None], Any] | None:
        """How to combine `g` with others, and what those must have in common with it."""
        x, (source, offset) = self.x, g.source()
        if not dims.are_equal(g.shape, x.shape):
            folds_rows = g.ndim > x.ndim or x.shape[0] == 1
            return (_rows, (g.shape[1:], g.dtype)) if folds_rows else None
        if source.op is gemm and source.ndim == 2:
            return _products, (source.spec, g.spec, offset)
        span = _span(g) if _is_slice_of_zeros(g) else None
        return span and (_slices, (g.dtype, span[0]))

    def _fitted(self, g: Node) -> Node:
        return sum_to(g, self.x.shape).astype(self.x.dtype)

    def _add(self, g: Node) -> None:
        if self._total is None:
            self._total = g
        elif _is_transposed(g) and _is_transposed(self._total):
            self._total = (self._total.mT + g.mT).mT
        else:
            self._total = self._total + g

    def include(self, g: Node) -> None:
        """Count one more gradient, which may still be broadcast and of another dtype."""
        if kind := self._kind(g):
            pieces = self._waiting.setdefault(dims.as_key(kind), [])
            pieces.append((g, self._fitted(g)))  # made now, or g would be kept until the end
            # A single piece gives the same sum either way, so its size needs no guard.
            if len(pieces) > 1 and not all(_is_small(kind[0], x) for x, _ in pieces[-2:]):
                for _, piece in self._waiting.pop(dims.as_key(kind)):
                    self._add(piece)
        else:
            self._add(self._fitted(g))

    def result(self) -> Node:
        """The whole gradient."""
        for (combine, _), pairs in self._waiting.items():
            pieces = [g for g, _ in pairs]
            # Joining costs a copy of what the pieces read, and saves passes over their sum.
            source = pieces[0].source()[0]
            thin = (
                len(pieces) > 1
                and combine is _products
                and sum(x.size for x in source.inputs) <= source.size
            )
            worthwhile = len(pieces) >= (2 if thin else _FEWEST_PIECES) or combine is _slices
            combined = combine(pieces) if worthwhile else None
            for g in [x for _, x in pairs] if combined is None else [self._fitted(combined)]:
                self._add(g)
        self._waiting = {}
        assert self._total is not None
        return self._total
