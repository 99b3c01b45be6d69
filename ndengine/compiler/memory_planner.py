"""Pack temporaries into one arena, so that those whose lives do not overlap share bytes."""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

Key = TypeVar("Key", bound=Hashable)
_ALIGNMENT = 64
#: A smaller temporary is not worth looking for a result to lodge in.
_LODGED_FROM = 256 << 10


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
    equals, the last one freed, which is still in cache.
    """
    blocks: dict[Key, tuple[tuple[Key | None, int], int]] = {
        key: ((key, 0), size) for key, size in (spare or {}).items()
    }
    steps = [[key for key in dict.fromkeys(keys) if key in sizes or key in blocks] for keys in uses]
    last_step = {key: number for number, keys in enumerate(steps) for key in keys}
    # For each result: its first step, and the step from which its bytes are free until then.
    results = results or {}
    early = {key: [n, 0] for n in reversed(range(len(uses))) for key in uses[n] if key in results}
    lodgers: set[Key] = set()
    free: dict[int, list[tuple[Key | None, int]]] = defaultdict(list)
    free_sizes: list[int] = []
    total = 0
    for number, keys in enumerate(steps):
        for key in keys:
            if key in blocks:
                continue
            size = -(-sizes[key] // _ALIGNMENT) * _ALIGNMENT
            index = bisect.bisect_left(free_sizes, size)
            if index < len(free_sizes) and free_sizes[index] <= 4 * size:
                size = free_sizes[index]
                blocks[key] = free[size].pop(), size
                if not free[size]:
                    del free_sizes[index]
            elif size >= _LODGED_FROM and (
                hosts := [
                    host
                    for host, (first, free_from) in early.items()
                    if free_from <= number and last_step[key] < first and size <= results[host]
                ]
            ):
                host = min(hosts, key=results.__getitem__)
                blocks[key], early[host][1] = ((host, 0), size), last_step[key] + 1
                lodgers.add(key)
            elif size >= apart_from:
                blocks[key] = (key, 0), size
            else:
                blocks[key] = (None, total), size
                # Blocks a whole number of pages apart would compete for the same cache sets.
                total += size + _ALIGNMENT * (size > 0 and size % 4096 == 0)
        for key in keys:
            if last_step[key] == number and key not in lodgers:
                place, size = blocks[key]
                if not free[size]:
                    bisect.insort(free_sizes, size)
                free[size].append(place)
    return {key: blocks[key][0] for key in blocks if key in sizes}, total
