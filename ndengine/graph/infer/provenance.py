"""Find which sizes in a traced graph are constant, and which are always equal to an earlier one.

Ops only infer from whole shapes, so each call is tried at other sizes. Whatever the trials leave in
doubt stays a size of its own, which the graph then reads when it runs. That is always right; it
just takes more operators to say.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from ndengine.graph.infer.probing import REFUSALS
from ndengine.ir.op import Node, output
from ndengine.ops.array import creation, shape
from ndengine.storage import dims
from ndengine.storage.dims import Dim
from ndengine.storage.spec import Shape, Spec
from ndengine.tracing.sizes import Axis, SizeReads, dims_in, sized_call

#: A constant, or the first axis that has this size.
Size = int | Axis
Key = TypeVar("Key", bound=Hashable)
#: The ops whose first attribute is the shape of their result.
TAKE_THEIR_SHAPE = shape.reshape, creation.full, creation.broadcast_to


def symbols_in(thing: Any, *, pinned_too: bool = False) -> list[Dim]:
    """The symbols that the Dims in nested tuples are computed from."""
    stack, seen = dims_in(thing), dict[int, Dim]()
    while stack:
        dim = stack.pop()
        if id(dim) not in seen and (pinned_too or dims.varies(dim)):
            seen[id(dim)] = dim
            stack += [x for x in dim.args if type(x) is Dim]
            stack += [dim.tracker.dims[k] for factors in dim.terms or () for k in factors]
    return [dim for dim in seen.values() if dim.op == "symbol"]


def evaluated(thing: Any, size_of: Callable[[Dim], Any], *, pinned_too: bool = False) -> Any:
    """Nested tuples with each Dim computed again, from what `size_of` gives for its symbols."""
    known: dict[int, Any] = {}

    def value_of(x: Any) -> Any:
        if type(x) is not Dim or not (pinned_too or dims.varies(x)):
            return dims.hint(x)
        if id(x) not in known:
            known[id(x)] = size_of(x) if x.op == "symbol" else x.computed(value_of)
        return known[id(x)]

    return dims.mapped(thing, value_of)


def whole_numbers(thing: Any) -> Iterator[int]:
    """The magnitudes of the integers in nested tuples."""
    if isinstance(thing, tuple):
        yield from itertools.chain.from_iterable(map(whole_numbers, thing))
    elif type(thing) is int:
        yield abs(thing)


def trials(
    sizes: Mapping[Key, int], places: Mapping[Any, int], beyond: int
) -> Iterator[dict[Key, int]]:
    """Changes to try: to each size, and to sets of equal ones, which an op may need to stay equal.

    `places` has the axis of each. One of the values tried is larger than `beyond`.
    """
    equal: dict[int, list[Key]] = defaultdict(list)
    for key, size in sizes.items():
        equal[size].append(key)
    for size, keys in equal.items():
        groups = [*itertools.combinations(keys, 1), tuple(keys)]
        groups += [tuple(x for x in keys if places[x] == k) for k in {places[x] for x in keys}]
        for count in (2, 3) if len(keys) <= 6 else ():
            groups += itertools.combinations(keys, count)
        step = max(size, 1)
        values = {1, 2, size + 1, 2 * step, 3 * step, (beyond // step + 2) * step} - {size}
        for group, value in itertools.product(dict.fromkeys(groups), sorted(values)):
            yield dict.fromkeys(group, value)


class Provenance:
    """The sizes of the nodes in `order`. `is_input` says which placeholders may take any shape."""

    def __init__(self, order: Sequence[Node], is_input: Callable[[Node], bool]) -> None:
        self._shapes: dict[Node, tuple[Size, ...]] = {}
        self._hubs: dict[Node, list[list[Size | None]]] = {}
        #: The axes for which some op refuses any other size.
        self._fixed: set[Axis] = set()
        #: For a node whose rank depends on whether some sizes are 1, those sizes.
        self.rank_depends_on: dict[Node, list[Axis]] = {}
        for node in order:
            found: Sequence[Size | None]
            if node.op is None:
                found = [None] * node.ndim if is_input(node) else node.shape
            elif node.op is output:
                hub = self._hubs[node.inputs[0]]
                found = hub[node.attrs[0]]
            else:
                self._hubs[node] = self._results(node)
                found = self._hubs[node][0]
            self._shapes[node] = tuple(
                Axis(node, k) if size is None else size for k, size in enumerate(found)
            )

    def shape(self, node: Node) -> tuple[Size, ...]:
        """Where each size of a node comes from."""
        return tuple(
            x.size if isinstance(x, Axis) and x in self._fixed else x for x in self._shapes[node]
        )

    def size(self, reads: SizeReads, symbol: Dim) -> Size:
        """Where the size that a symbol stands for comes from."""
        axis = reads.axes[symbol.serial]
        return self.shape(axis.node)[axis.number] if axis.node in self._shapes else symbol.value

    def _results(self, node: Node) -> list[list[Size | None]]:
        op, call = node.op, sized_call(node)
        assert op is not None
        shapes = [self.shape(x) for x in node.inputs]
        read = {id(x): self.size(call.reads, x) for x in symbols_in(call.attrs)} if call else {}
        places = {x: k for s in ([*read.values()], *shapes) for k, x in enumerate(s)}
        sizes = {x: x.size for x in places if isinstance(x, Axis)}
        if op.dynamic or (sizes and (op.foreign or op.create_state)):
            return [[None] * spec.ndim for spec in node.specs]
        if not sizes:
            return [list(spec.shape) for spec in node.specs]
        attrs = call.attrs if call else node.attrs

        def attempt(change: Mapping[Any, int]) -> list[Shape] | None:
            now: dict[Any, Any] = {**sizes, **change}
            with contextlib.suppress(*REFUSALS, MemoryError):
                specs = tuple(
                    Spec(
                        tuple(now.get(n, n) for n in s), x.dtype, x.spec.device, None, x.spec.stype
                    )
                    if any(n in change for n in s)
                    else x.spec
                    for x, s in zip(node.inputs, shapes, strict=True)
                )
                given = evaluated(attrs, lambda x: now.get(read[id(x)], x.value))
                return [spec.shape for spec in op.inferred(specs, given).specs]
            return None

        # A slice stops growing at its bound. In a layer, large numbers only size the weights.
        constants = [n for s in shapes for n in s if type(n) is int]
        beyond = 0 if op.fill else max(*whole_numbers(node.attrs), *sizes.values(), *constants, 0)
        tried = ((change, attempt(change)) for change in trials(sizes, places, beyond))
        accepted = [(change, found) for change, found in tried if found is not None]
        ranks = [spec.ndim for spec in node.specs]
        odd = [change for change, found in accepted if [*map(len, found)] != ranks]
        if odd:
            if len(node.specs) == 1:
                self.rank_depends_on[node] = [x for x in sizes if any([*c] == [x] for c in odd)]
            return [[None] * rank for rank in ranks]
        moved = {x for change, _ in accepted for x in change}
        stuck = [x for x in sizes if x not in moved]
        # Several may be tied to each other, as by a product.
        if len(stuck) == 1 and not any(isinstance(x, Axis) for x in read.values()):
            self._fixed.add(stuck.pop())

        def origin(k: int, axis: int, size: int) -> Size | None:
            seen = [(change, found[k][axis]) for change, found in accepted]
            if op in TAKE_THEIR_SHAPE and type(attrs[0]) is tuple:
                given = attrs[0][axis]
                if id(given) in read or (not dims.varies(given) and dims.hint(given) >= 0):
                    return read.get(id(given), size)
            if all(n == size for _, n in seen):
                return size if not stuck or (op.fill and size in constants) else None
            same = (x for x in sizes if all(c.get(x, sizes[x]) == n for c, n in seen))
            return next((x for x in same if sizes[x] == size), None)

        return [
            [origin(k, axis, size) for axis, size in enumerate(spec.shape)]
            for k, spec in enumerate(node.specs)
        ]
