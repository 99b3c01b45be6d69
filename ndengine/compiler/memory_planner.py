"""Pack temporaries into one arena, so that those whose lives do not overlap share bytes."""

from __future__ import annotations

import bisect
import math
import operator
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from ndengine.storage.dims import hint, most, rounded_up, surely_at_most

Key = TypeVar("Key", bound=Hashable)
_ALIGNMENT = 64
#: A smaller temporary is not worth looking for a result to lodge in.
_LODGED_FROM = 256 << 10


@dataclass
class _Block:
    """Bytes of a `host`, or of the arena. `size` is about the present value of `nbytes`."""

    host: Any
    nbytes: int
    size: int
    offset: int = 0

    def takes(self, nbytes: int) -> bool:
        return self.host is None or surely_at_most(nbytes, self.nbytes)


_size_of = operator.attrgetter("size")


def pack(
    uses: Sequence[Iterable[Key]],
    sizes: Mapping[Key, int],
    spare: Mapping[Key, int] | None = None,
    apart_from: float = math.inf,
    results: Mapping[Key, int] | None = None,
) -> tuple[dict[Key, tuple[Key | None, int]], int]:
    """Place each key of `sizes`, and return those places and the size of the arena.

    `uses` lists what each step touches. A key of `spare` has that many bytes of its own, which
    others may have after its last use. So has a key of `apart_from` bytes that finds no free block.
    A key of `results` has its own bytes too, which others may have before its first use.
    A place is such a key, or None for the arena, and an offset.

    A key takes the smallest free block that fits it without wasting more than three quarters; among
    equals, the last one freed, which is still in cache. Sizes may be Dims: their present values
    decide who shares a block of the arena, which is then as large as its largest tenant.
    """
    results = results or {}
    blocks = {key: _Block(key, size, hint(size)) for key, size in (spare or {}).items()}
    steps = [[key for key in dict.fromkeys(keys) if key in sizes or key in blocks] for keys in uses]
    last_step = {key: number for number, keys in enumerate(steps) for key in keys}
    # For each result: its first step, and the step from which its bytes are free until then.
    early = {key: [n, 0] for n in reversed(range(len(uses))) for key in uses[n] if key in results}
    lodgers: set[Key] = set()
    free: list[_Block] = []  # in order of size, and the last one freed first
    arena: list[_Block] = []
    for number, keys in enumerate(steps):
        for key in keys:
            if key in blocks:
                continue
            nbytes, size = sizes[key], rounded_up(hint(sizes[key]), _ALIGNMENT)
            start = bisect.bisect_left(free, size, key=_size_of)
            fitting = range(start, bisect.bisect_right(free, 4 * size, key=_size_of))
            if (index := next((k for k in fitting if free[k].takes(nbytes)), None)) is not None:
                blocks[key] = block = free.pop(index)
                block.nbytes = most(block.nbytes, nbytes)
            elif size >= _LODGED_FROM and (
                hosts := [
                    host
                    for host, (first, free_from) in early.items()
                    if free_from <= number
                    and last_step[key] < first
                    and surely_at_most(nbytes, results[host])
                ]
            ):
                host = min(hosts, key=lambda host: hint(results[host]))
                blocks[key], early[host][1] = _Block(host, nbytes, size), last_step[key] + 1
                lodgers.add(key)
            else:
                blocks[key] = block = _Block(key if size >= apart_from else None, nbytes, size)
                arena += [block] if block.host is None else []
        for key in keys:
            if last_step[key] == number and key not in lodgers:
                bisect.insort_left(free, blocks[key], key=_size_of)
    total = 0
    for block in arena:
        # Blocks a whole number of pages apart would compete for the same cache sets.
        gap = _ALIGNMENT if block.size and block.size % 4096 == 0 else 0
        block.offset, total = total, total + rounded_up(block.nbytes, _ALIGNMENT) + gap
    return {key: (block.host, block.offset) for key, block in blocks.items() if key in sizes}, total
