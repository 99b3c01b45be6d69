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
    chosen: Any = range(piece.shape[axis])[
        slice(*key[place]) if type(key[place]) is tuple else key[place]
    ]
    if isinstance(chosen, int):
        return axis, chosen, chosen + 1
    return (axis, chosen.start, chosen.stop) if chosen.step == 1 and chosen else None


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


class Sum:
    """The gradient of `x` so far."""

    def __init__(self, x: Node) -> None:
        self.x = x
        self._total: Node | None = None
        self._waiting: dict[Any, list[Node]] = {}

    def _kind(self, g: Node) -> tuple[Callable[[Sequence[Node]], Node | None], Any] | None:
        """How to combine `g` with others, and what those must have in common with it."""
        x, (source, offset) = self.x, g.source()
        if g.shape != x.shape:
            folds_rows = g.ndim > x.ndim or x.shape[0] == 1
            return (
                (_rows, (g.shape[1:], g.dtype))
                if folds_rows and g.spec.nbytes <= _SMALL_BYTES
                else None
            )
        if source.op is gemm and source.ndim == 2:
            read = sum(operand.spec.nbytes for operand in source.inputs)
            small = read <= max(_SMALL_BYTES, source.spec.nbytes)
            return (_products, (source.spec, g.spec, offset)) if small else None
        span = _span(g) if _is_slice_of_zeros(g) else None
        return span and (_slices, (g.dtype, span[0]))

    def _add(self, g: Node) -> None:
        g = sum_to(g, self.x.shape).astype(self.x.dtype)
        if self._total is None:
            self._total = g
        elif _is_transposed(g) and _is_transposed(self._total):
            self._total = (self._total.mT + g.mT).mT
        else:
            self._total = self._total + g

    def include(self, g: Node) -> None:
        """Count one more gradient, which may still be broadcast and of another dtype."""
        if kind := self._kind(g):
            self._waiting.setdefault(kind, []).append(g)
        else:
            self._add(g)

    def result(self) -> Node:
        """The whole gradient."""
        for (combine, _), pieces in self._waiting.items():
            # Joining costs a copy of what the pieces read, and saves passes over their sum.
            source = pieces[0].source()[0]
            thin = combine is _products and sum(x.size for x in source.inputs) <= source.size
            worthwhile = len(pieces) >= (2 if thin else _FEWEST_PIECES) or combine is _slices
            combined = combine(pieces) if worthwhile else None
            for g in pieces if combined is None else [combined]:
                self._add(g)
        self._waiting = {}
        assert self._total is not None
        return self._total
